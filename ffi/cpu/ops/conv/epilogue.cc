// Applies a convolution's bias, residual and activation to a block of sums.
#include "ffi/cpu/ops/conv/epilogue.h"

#include "ffi/cpu/vector/fast_activations.h"

namespace jaxops::cpu {

template <typename T>
void Epilogue<T>::apply(const PixelRange& span, const T* sums, int64_t pitch) const {
  if (span.target.converts() || residual.converts()) return apply_converting(span, sums, pitch);
  const T* const biases = bias ? bias + span.channels.begin : nullptr;
  const T* const addends = residual.wide();
  T* const target = span.target.wide();
  int64_t count = span.count, size = span.channels.size();
  // Without a bias, contiguous pixels can be treated as one long row.
  if (!bias && pitch == size && span.step * span.width == size) size *= std::exchange(count, 1);
  with_activation<T>(activation, [=](auto function) {
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      const int64_t at = (span.first + pixel * span.step) * span.width + span.channels.begin;
      const T* row = sums + pixel * pitch;
      for_vectors<T>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        auto value = load(row + i, lanes);
        if (biases) value += load(biases + i, lanes);
        if (addends) value += load(addends + at + i, lanes);
        store(target + at + i, fast_value(function, value), lanes);
      });
    }
  });
}

// Through a block in L1, so that no activation is compiled for each type.
template <typename T>
void Epilogue<T>::apply_converting(const PixelRange& span, const T* sums, int64_t pitch) const {
  constexpr int64_t kBlock = 1024;
  const int64_t size = span.channels.size(), step = span.step * span.width;
  const int64_t first = span.first * span.width + span.channels.begin;
  if (empty()) return (span.target + first).write(sums, {size, span.count, step, pitch});
  T block[kBlock];
  for (int64_t c = 0; c < size; c += kBlock) {
    const int64_t width = std::min(kBlock, size - c), most = kBlock / width;
    const Epilogue wide{bias ? bias + span.channels.begin + c : nullptr, residual ? block : nullptr,
                        activation};
    for (int64_t pixel = 0; pixel < span.count; pixel += most) {
      const StoredRows rows{width, std::min(most, span.count - pixel), step, width};
      const int64_t at = first + pixel * step + c;
      if (residual) (residual + at).read(block, rows);
      wide.apply({block, width, 0, rows.count, 1, {0, width}}, sums + pixel * pitch + c, pitch);
      (span.target + at).write(block, rows);
    }
  }
}

template struct Epilogue<float>;
template struct Epilogue<double>;

}  // namespace jaxops::cpu

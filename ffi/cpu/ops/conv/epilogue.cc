// Applies a convolution's bias, residual and activation to a block of sums.
#include "ffi/cpu/ops/conv/epilogue.h"

#include "ffi/cpu/vector/fast_activations.h"

namespace jaxops::cpu {

template <typename T>
void Epilogue<T>::apply(const PixelRange& span, const Wide<T>* sums, int64_t pitch) const {
  const T* const biases = bias ? bias + span.channels.begin : nullptr;
  const T* const addends = residual;
  int64_t count = span.count, size = span.channels.size();
  // Without a bias, contiguous pixels can be treated as one long row.
  if (!bias && pitch == size && span.step * span.width == size) size *= std::exchange(count, 1);
  with_activation<Wide<T>>(activation, [=](auto function) {
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      const int64_t at = (span.first + pixel * span.step) * span.width + span.channels.begin;
      const Wide<T>* row = sums + pixel * pitch;
      for_vectors<Wide<T>>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        auto value = load(row + i, lanes);
        if (biases) value += read(biases + i, lanes);
        if (addends) value += read(addends + at + i, lanes);
        write(span.target + at + i, fast_value(function, value), lanes);
      });
    }
  });
}

template struct Epilogue<float>;
template struct Epilogue<double>;
template void Epilogue<BFloat16>::apply(const PixelRange&, const float*, int64_t) const;

}  // namespace jaxops::cpu

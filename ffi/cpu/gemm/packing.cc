// Copies a block of a matrix into the order and the type in which the microkernels read it.
#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/vector/transpose.h"

namespace jaxops::cpu {
namespace {

// A reader gives the `count` lanes of a line that start at lane `at`, and zeros after them.
template <typename S>
struct Widening {
  const S* from;
  int64_t pitch;

  JAXOPS_INLINE Vec<Wide<S>> operator()(int64_t line, int64_t at, int64_t count) const {
    return read(from + line * pitch + at, count);
  }
};

// Each lane has two neighbours in a line of `size` values.
template <typename S>
struct PairingAlong {
  const S* from;
  int64_t pitch, size;

  JAXOPS_INLINE Vec<float> operator()(int64_t line, int64_t at, int64_t) const {
    const S* const first = from + line * pitch + 2 * at;
    const int64_t left = size - 2 * at;
    if constexpr (sizeof(S) == 2) {
      if (left >= 2 * kLanes<float>) return load(reinterpret_cast<const float*>(first));
    }
    const auto values = [&](int64_t i) JAXOPS_LAMBDA {
      return i < left ? read(first + i, left - i) : Vec<float>{};
    };
    return round_to_pairs(values(0), values(kLanes<float>));
  }
};

// Each lane has a value from two neighbours among `size` lines.
template <typename S>
struct PairingAcross {
  const S* from;
  int64_t pitch, size;

  JAXOPS_INLINE Vec<float> operator()(int64_t line, int64_t at, int64_t count) const {
    const auto bits = [&](int64_t i) JAXOPS_LAMBDA {
      return bit_cast<Vec<uint32_t>>(i < size ? read(from + i * pitch + at, count) : Vec<float>{});
    };
    return bit_cast<Vec<float>>(bits(2 * line) >> 16 | bits(2 * line + 1));
  }
};

template <typename T, typename Reader>
JAXOPS_INLINE void pack_square(T* to, int64_t to_pitch, const Reader& reader, int64_t n, int64_t k,
                               int64_t depth, int64_t columns) {
  Vec<T> rows[kLanes<T>];
  unroll<kLanes<T>>(
      [&](auto i) JAXOPS_LAMBDA { rows[i] = i < columns ? reader(n + i, k, depth) : Vec<T>{}; });
  transpose<T>(rows);
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
    if (i < depth) store(to + i * to_pitch, rows[i]);
  });
}

// The sizes count lanes.
template <typename T, typename Reader>
void pack(T* to, const RightMatrix<T>& layout, const Reader reader, int64_t depth, int64_t columns,
          bool transposed) {
  const int64_t panel_step = layout.panel_step, step = layout.depth_step;
  const auto column = [=](uint64_t n) { return to + n / kPanel<T> * panel_step + n % kPanel<T>; };
  if (!transposed) {
    for (int64_t k = 0; k < depth; ++k) {
      for_vectors<T>(columns, [=](int64_t n, auto lanes) JAXOPS_LAMBDA {
        store(column(n) + k * step, reader(k, n, lanes));
      });
    }
    return;
  }
  const auto at_edge = [&](int64_t line, int64_t at, int64_t count)
                           __attribute__((noinline)) { return reader(line, at, count); };
  for (int64_t n = 0; n < columns; n += kLanes<T>) {
    for (int64_t k = 0; k < depth; k += kLanes<T>) {
      if (n + kLanes<T> <= columns && k + kLanes<T> <= depth) {
        pack_square(column(n) + k * step, step, reader, n, k, kLanes<T>, kLanes<T>);
      } else {
        pack_square(column(n) + k * step, step, at_edge, n, k, depth - k, columns - n);
      }
    }
  }
}

enum class Paired { kNeither, kDepth, kColumns };

template <typename T>
void pack_stored(T* to, const RightMatrix<T>& layout, Stored<T> from, int64_t pitch, int64_t depth,
                 int64_t columns, bool transposed, Paired paired) {
  const auto pack_with = [&](auto reader) {
    pack(to, layout, reader, count_steps(depth, paired == Paired::kDepth),
         count_steps(columns, paired == Paired::kColumns), transposed);
  };
  if (paired == Paired::kNeither) {
    return from.visit([&](auto* data) {
      pack_with(Widening<std::remove_pointer_t<decltype(data)>>{data, pitch});
    });
  }
  if constexpr (std::is_same_v<T, float>) {
    const int64_t size = paired == Paired::kDepth ? depth : columns;
    const bool along = (paired == Paired::kDepth) == transposed;
    if (from.storage() == Storage::kBFloat16) {
      const auto* const data = static_cast<const BFloat16*>(from.data());
      return along ? pack_with(PairingAlong<BFloat16>{data, pitch, size})
                   : pack_with(PairingAcross<BFloat16>{data, pitch, size});
    }
    const auto* const data = static_cast<const RoundedTo<BFloat16>*>(from.data());
    along ? pack_with(PairingAlong<float>{from.wide(), pitch, size})
          : pack_with(PairingAcross<RoundedTo<BFloat16>>{data, pitch, size});
  }
}

}  // namespace

template <typename T>
void pack_panels(T* to, const RightMatrix<T>& layout, Stored<T> from, int64_t pitch, int64_t depth,
                 int64_t columns, bool transposed) {
  pack_stored(to, layout, from, pitch, depth, columns, transposed,
              layout.paired ? Paired::kDepth : Paired::kNeither);
}

template <typename T>
LeftMatrix<T> pack_rows(T* to, int64_t to_pitch, Stored<T> from, int64_t pitch, int64_t rows,
                        int64_t depth, bool transposed, bool paired) {
  pack_stored(to, RightMatrix<T>::row_major(to, to_pitch), from, pitch, rows, depth, transposed,
              paired ? Paired::kColumns : Paired::kNeither);
  return {to, to_pitch, 1};
}

#define JAXOPS_INSTANTIATE(T)                                                                \
  template void pack_panels(T*, const RightMatrix<T>&, Stored<T>, int64_t, int64_t, int64_t, \
                            bool);                                                           \
  template LeftMatrix<T> pack_rows(T*, int64_t, Stored<T>, int64_t, int64_t, int64_t, bool, bool);
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)

}  // namespace jaxops::cpu

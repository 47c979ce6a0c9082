// Copies a block of a matrix into the order and the type in which the microkernels read it.
#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/vector/transpose.h"

namespace jaxops::cpu {
namespace {

template <typename T, typename S>
JAXOPS_INLINE void pack_square(T* to, int64_t to_pitch, const S* from, int64_t pitch, int64_t depth,
                               int64_t columns) {
  Vec<T> rows[kLanes<T>];
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
    rows[i] = i < columns ? read(from + i * pitch, depth) : Vec<T>{};
  });
  transpose<T>(rows);
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
    if (i < depth) store(to + i * to_pitch, rows[i]);
  });
}

}  // namespace

template <typename T, typename S>
void pack_panels(T* to, const RightMatrix<T>& layout, const S* from, int64_t pitch, int64_t depth,
                 int64_t columns, bool transposed) {
  const int64_t panel_step = layout.panel_step, step = layout.depth_step;
  const auto column = [=](uint64_t n) { return to + n / kPanel<T> * panel_step + n % kPanel<T>; };
  if (!transposed) {
    for (int64_t k = 0; k < depth; ++k) {
      for_vectors<T>(columns, [=](int64_t n, auto lanes) JAXOPS_LAMBDA {
        store(column(n) + k * step, read(from + k * pitch + n, lanes));
      });
    }
    return;
  }
  for (int64_t n = 0; n < columns; n += kLanes<T>) {
    for (int64_t k = 0; k < depth; k += kLanes<T>) {
      const S* square = from + n * pitch + k;
      if (n + kLanes<T> <= columns && k + kLanes<T> <= depth) {
        pack_square(column(n) + k * step, step, square, pitch, kLanes<T>, kLanes<T>);
      } else {
        pack_square(column(n) + k * step, step, square, pitch, depth - k, columns - n);
      }
    }
  }
}

#define JAXOPS_INSTANTIATE(S)                                                                  \
  template void pack_panels(Wide<S>*, const RightMatrix<Wide<S>>&, const S*, int64_t, int64_t, \
                            int64_t, bool);
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)
JAXOPS_INSTANTIATE(BFloat16)
JAXOPS_INSTANTIATE(Float16)

}  // namespace jaxops::cpu

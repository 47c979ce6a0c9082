// Local response normalisation, and its Jacobian J or J^T times a vector v. With
// s = k + scale * window(x^2), f = s^-beta and u = 2 * scale * beta * x * f / s:
//
//   y = x f        J v = v f - u window(v x)        J^T v = v f - x mirrored_window(v u)
//
// Each window is summed afresh: a running sum would carry one large value's rounding onwards.
#include <numeric>

#include "ffi/common/calls/lrn.h"
#include "ffi/cuda/device/kernel.cuh"

namespace jaxops::cuda {
namespace {

constexpr int64_t kTileBytes = 16384;  // of each of a tile's three arrays
constexpr int kPartTerms = 64;         // one long sum would round its small terms away

using Mode = LrnCall::Mode;

// Out of line, since it is long and float32 rarely needs it.
template <typename W>
__device__ __attribute__((noinline)) W exact_power(W base, W exponent) {
  return std::pow(base, exponent);
}

template <typename W, typename Index>
struct Formulas {
  Index length, below, above;
  W scale, beta, k;
  Mode mode;

  Formulas(const Lrn& lrn, int64_t length, Mode mode)
      : length(length),
        below(lrn.below),
        above(lrn.above),
        scale(lrn.scale),
        beta(lrn.beta),
        k(lrn.k),
        mode(mode) {}

  // Sums `term(offset)` over the window of position `c`, whose neighbours lie `pitch` apart.
  template <typename Term>
  JAXOPS_DEVICE W window(Index c, Index pitch, bool mirrored, Term term) const {
    const Index last = smaller(mirrored ? below : above, length - 1 - c);
    W sum = 0;
#pragma unroll 1
    for (Index j = -smaller(mirrored ? above : below, c); j <= last;) {
      const Index end = smaller<Index>(j + kPartTerms, last + 1);
      W part = 0;
#pragma unroll 1
      for (; j < end; ++j) part += term(j * pitch);
      sum += part;
    }
    return sum;
  }

  struct Step {
    W result, direct;  // for J^T, v u and v f
  };

  // `x` and `v` point to position `c`.
  template <typename T>
  JAXOPS_DEVICE Step first_step(const T* x, const T* v, Index c, Index pitch) const {
    const W s = k + scale * window(c, pitch, false, [x](Index j) { return W(x[j]) * W(x[j]); });
    const bool ordinary = sizeof(W) == 4 && s > W(1e-30) && s < W(1e30);
    const W f = ordinary ? W(fast_power(float(s), float(-beta))) : exact_power(s, -beta);
    if (mode == Mode::kValue) return {W(*x) * f, 0};
    const W u = 2 * scale * beta * W(*x) * f / s, direct = W(*v) * f;
    if (mode == Mode::kTransposed) return {W(*v) * u, direct};
    return {direct - u * window(c, pitch, false, [x, v](Index j) { return W(v[j]) * W(x[j]); }), 0};
  }

  JAXOPS_DEVICE W second_step(W direct, W x, const W* vu, Index c, Index pitch) const {
    return direct - x * window(c, pitch, true, [vu](Index j) { return vu[j]; });
  }
};

// A tile holds the whole axis, for `rows` outer positions and `width` inner ones. If it is
// narrower than the tensor, it has one row.
struct LrnTiling {
  int64_t outer, inner, across;
  int rows, size;
  Divisor length, width;
  bool packed;
};

// Calls `move(place in the tile, place in the tensor)` for every N-th value of a tile.
template <int N, typename Move>
JAXOPS_DEVICE void for_tile(const LrnTiling& tiling, int count, int columns, Move move) {
#pragma unroll 2
  for (int at = threadIdx.x * N; at < count; at += kThreads * N) {
    const int line = tiling.width.quotient(at), column = at - line * tiling.width.value;
    if (column < columns) move(at, line * tiling.inner + column);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    in_tiles(const T* x, const T* v, T* result, LrnTiling tiling, Formulas<Wide<T>, int> lrn) {
  using W = Wide<T>;
  W *xs = shared_memory<W>(), *firsts = xs + tiling.size, *vs = v ? firsts + tiling.size : xs;
  const int width = tiling.width.value;
  int64_t tile = blockIdx.x;
  const int64_t left = peel(tile, tiling.across) * width, top = tile * tiling.rows;
  const int64_t base = top * lrn.length * tiling.inner + left;
  const int columns = int(smaller<int64_t>(width, tiling.inner - left));
  const int count = int(smaller<int64_t>(tiling.rows, tiling.outer - top)) * lrn.length * width;
  for_tile<N>(tiling, count, columns, [&](int at, int64_t from) {
    store_shared(xs + at, load<N>(x + base + from));
    if (v) store_shared(vs + at, load<N>(v + base + from));
  });
  __syncthreads();
  for_tile<1>(tiling, count, columns, [&](int at, int64_t) {
    const int c = tiling.length.remainder(tiling.width.quotient(at));
    const auto step = lrn.first_step(xs + at, vs + at, c, width);
    firsts[at] = step.result;
    if (lrn.mode == Mode::kTransposed) vs[at] = step.direct;
  });
  __syncthreads();
  if (lrn.mode == Mode::kTransposed) {
    for_tile<1>(tiling, count, columns, [&](int at, int64_t) {
      const int c = tiling.length.remainder(tiling.width.quotient(at));
      vs[at] = lrn.second_step(vs[at], xs[at], firsts + at, c, width);
    });
    __syncthreads();
  }
  const W* results = lrn.mode == Mode::kTransposed ? vs : firsts;
  for_tile<N>(tiling, count, columns,
              [&](int at, int64_t to) { store(result + base + to, load<N>(results + at)); });
}

// For an axis too long for a tile. J^T takes two launches, the first of which only fills `vu`.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    along_long_axis(const T* x, const T* v, T* result, Wide<T>* vu, int64_t size, int64_t inner,
                    Formulas<Wide<T>, int64_t> lrn) {
  const int64_t at = global_thread();
  if (at >= size) return;
  const int64_t c = at / inner % lrn.length;
  const auto step = lrn.first_step(x + at, (v ? v : x) + at, c, inner);
  if (!result) {
    vu[at] = step.result;
  } else {
    result[at] =
        T(vu ? lrn.second_step(step.direct, Wide<T>(x[at]), vu + at, c, inner) : step.result);
  }
}

LrnTiling make_tiling(const AxisView& axis, int64_t capacity, bool pointers_aligned) {
  const int64_t lanes = pack_size(axis.type), slab = axis.length * axis.inner;
  int64_t rows = 1, width = axis.inner;
  bool packed;
  if (slab <= capacity) {
    // Half-full tiles let more blocks share a multiprocessor. Whole packs need `step` rows.
    const int64_t step = lanes / std::gcd(slab, lanes);
    packed = step * slab <= capacity && axis.outer % step == 0;
    rows = round_up(ceil_div(capacity / 2, slab), packed ? step : 1);
    if (rows * slab > capacity) rows -= packed ? step : 1;
  } else {
    width = capacity / axis.length;
    packed = width >= lanes && axis.inner % lanes == 0;
    if (packed) width -= width % lanes;
  }
  return {axis.outer,
          axis.inner,
          ceil_div(axis.inner, width),
          int(rows),
          int(rows * axis.length * width),
          Divisor(axis.length),
          Divisor(width),
          packed && pointers_aligned};
}

template <bool kGradient>
Plan plan(const Call& raw, const Settings&) {
  const LrnCall call(raw, kGradient);
  const int64_t size = call.size(), wide = sum_size_of(call.type);
  if (size == 0) return nothing_to_do();
  const void *x = call.x->data, *v = kGradient ? call.v->data : nullptr;
  void* result = call.result->data;
  if (call.length <= kTileBytes / wide) {
    const LrnTiling tiling = make_tiling(call, kTileBytes / wide, aligned(x, v, result));
    const Grid grid{ceil_div(call.outer, tiling.rows) * tiling.across, kThreads,
                    size_t((2 + kGradient) * tiling.size * wide)};
    const auto run = [=](const Device& device) {
      with_packs(call.type, tiling.packed, [&](auto zero, auto lanes) {
        using T = decltype(zero);
        launch(device, in_tiles<T, decltype(lanes)::value>, grid, x, v, result, tiling,
               Formulas<Wide<T>, int>(call.lrn, call.length, call.mode));
      });
    };
    return {"tiles", run, "", 0, grid.blocks};
  }
  const int64_t bytes = call.mode == Mode::kTransposed ? checked_product(size, wide) : 0;
  const auto run = [=](const Device& device) {
    void* vu = device.allocate(bytes);
    with_float_type(call.type, [&](auto zero) {
      using T = decltype(zero);
      const auto step = [&](void* to) {
        launch(device, along_long_axis<T>, thread_for_each(size), x, v, to, vu, size, call.inner,
               Formulas<Wide<T>, int64_t>(call.lrn, call.length, call.mode));
      };
      if (vu) step(nullptr);
      step(result);
    });
  };
  return {"long_axis", run, "", bytes};
}

const RegisterOp kForward("lrn", plan<false>, Scratch::kNone), kBackward("lrn_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cuda

// Max and average pooling and their derivatives, on dense and ragged batches.
#include "ffi/common/calls/pool.h"

#include <cmath>

#include "ffi/cpu/batch/boxes.h"
#include "ffi/cpu/ops/pool/separable_pool.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {
namespace {

using Kind = PoolKind;

ImageList images_of(const PoolCall& pool) {
  if (pool.ragged) return {*pool.ragged, {0, pool.ragged->input.members}};
  return {pool.dense.images, pool.dense.input, pool.dense.output, pool.low_padding};
}

// The input positions under the window of output position i.
auto window_of(const PoolCall& pool, const ImageSlice& slice, const Spatial& input) {
  return [window = pool.window, strides = pool.strides, low = slice.low_padding, input](
             int axis, int64_t i) JAXOPS_LAMBDA {
    const int64_t first = i * strides[axis] - low[axis];
    return clip(first, first + window[axis], input[axis]);
  };
}

// The output positions whose windows cover input position i.
auto windows_over(const PoolCall& pool, const ImageSlice& slice, const Spatial& output) {
  return [window = pool.window, strides = pool.strides, low = slice.low_padding, output](
             int axis, int64_t i) JAXOPS_LAMBDA {
    const int64_t padded = i + low[axis];
    return clip(floor_div(padded - window[axis], strides[axis]) + 1,
                floor_div(padded, strides[axis]) + 1, output[axis]);
  };
}

// Calls `store(channel, chosen, lanes)` with the value of `payload(tap, channel, lanes)` at the
// box's first maximum. The comparison is that of XLA's select-and-scatter, on NaN too.
template <typename S, typename Chosen, typename Payload, typename Store>
JAXOPS_INLINE void select_at_argmax(const S* x, int64_t pitch, const Spatial& size, const Box& box,
                                    Range channels, Payload payload, Store store) {
  using T = Wide<S>;
  for_blocks<S>(channels, [&](int64_t first, auto vectors, auto lanes) JAXOPS_LAMBDA {
    Vec<T> best[vectors];
    Chosen chosen[vectors] = {};
    for (Vec<T>& value : best) value = splat(std::numeric_limits<T>::quiet_NaN());
    for_taps(size, box, [&](int64_t tap, auto...) JAXOPS_LAMBDA {
      unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
        const int64_t channel = first + v * kLanes<T>;
        const Vec<T> value = read(x + tap * pitch + channel, lanes);
        chosen[v] = best[v] >= value ? chosen[v] : payload(tap, channel, lanes);
        best[v] = max(best[v], value);
      });
    });
    unroll<vectors>([&](auto v) JAXOPS_LAMBDA { store(first + v * kLanes<T>, chosen[v], lanes); });
  });
}

template <typename S>
void max_tangent(const PoolCall& pool, const ImageSlice slice) {
  const BoxOperands<S> data(pool, slice);
  const int64_t pitch = data.channels;
  const S* x = pool.compared->as<S>() + slice.source.start * pitch;
  const Boxes windows(slice.target.size, slice.axis, window_of(pool, slice, slice.source.size));
  windows.for_rows(slice.rows, [&](int64_t pixel, const Box& box) JAXOPS_LAMBDA {
    select_at_argmax<S, Vec<Wide<S>>>(
        x, pitch, slice.source.size, box, slice.channels,
        [&](int64_t tap, int64_t channel, auto lanes)
            JAXOPS_LAMBDA { return read(data.source + tap * pitch + channel, lanes); },
        [&](int64_t channel, auto chosen, auto lanes)
            JAXOPS_LAMBDA { write(data.target + pixel * pitch + channel, chosen, lanes); });
  });
}

// Finds each window's argmax just before the input rows under it need that, and keeps the last few
// rows of them in a ring buffer. Each input pixel then sums dy over the windows whose argmax it is.
template <typename S>
void max_gradient(const PoolCall& pool, const ImageSlice slice) {
  using T = Wide<S>;
  using Index = Lane<Mask<Vec<T>>>;
  const BoxOperands<S> data(pool, slice);
  const Spatial input = slice.target.size, output = slice.source.size;
  const int axis = slice.axis;
  const int64_t pitch = data.channels, row_pixels = slice.source.pitch(axis);
  const S* x = pool.compared->as<S>() + slice.target.start * pitch;
  const auto covering = windows_over(pool, slice, output);
  const Boxes windows(output, axis, window_of(pool, slice, input));
  const Boxes covers(input, axis, covering);

  int64_t ring_rows = 1;
  while (ring_rows < std::min(ceil_div(pool.window[axis], pool.strides[axis]), output[axis]))
    ring_rows *= 2;
  const int64_t ring_pitch = round_up(slice.channels.size(), kLanes<T>);
  const ScratchBuffer<Index> ring(ring_rows, row_pixels, ring_pitch);
  const auto argmax = [&, first = ring.data()](int64_t row, int64_t pixel, int64_t channel)
                          JAXOPS_LAMBDA {
                            const int64_t slot = pixel - (row & -ring_rows) * row_pixels;
                            return first + (slot * ring_pitch + channel - slice.channels.begin);
                          };

  for (int64_t row = slice.rows.begin, found = 0; row < slice.rows.end; ++row) {
    const Range needed = covering(axis, row);
    for (found = std::max(found, needed.begin); found < needed.end; ++found) {
      windows.for_rows({found, found + 1}, [&](int64_t pixel, const Box& box) JAXOPS_LAMBDA {
        select_at_argmax<S, Vec<Index>>(
            x, pitch, input, box, slice.channels,
            [&](int64_t tap, auto...) JAXOPS_LAMBDA { return splat(Index(tap)); },
            [&](int64_t channel, Vec<Index> chosen, auto)
                JAXOPS_LAMBDA { store(argmax(found, pixel, channel), chosen); });
      });
    }
    covers.for_rows({row, row + 1}, [&](int64_t pixel, const Box& box) JAXOPS_LAMBDA {
      const Vec<Index> self = splat(Index(pixel));
      for_blocks<S>(slice.channels, [&](int64_t channel, auto vectors, auto lanes) JAXOPS_LAMBDA {
        Vec<T> sum[vectors] = {};
        for_taps(output, box, [&](int64_t window, int64_t i, int64_t j, int64_t k) JAXOPS_LAMBDA {
          const Index* best_index = argmax(axis == 1 ? j : axis == 0 ? i : k, window, channel);
          unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
            const Vec<T> dy = read(data.source + window * pitch + channel + v * kLanes<T>, lanes);
            sum[v] += load(best_index + v * kLanes<T>) == self ? dy : Vec<T>{};
          });
        });
        unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
          write(data.target + pixel * pitch + channel + v * kLanes<T>, sum[v], lanes);
        });
      });
    });
  }
}

template <typename S>
void average(const PoolCall& pool, const ImageSlice& slice) {
  using T = Wide<S>;
  const bool counts_padding = pool.counts_padding;
  const T whole = T(1 / pool.divisor());
  const auto share = [=](const Box& box) JAXOPS_LAMBDA {
    return counts_padding ? whole : 1 / T(box[0].size() * box[1].size() * box[2].size());
  };
  if (!pool.transposed) {
    return sum_of_boxes<S>(pool, slice, window_of(pool, slice, slice.source.size), kOne, share);
  }
  const auto window = window_of(pool, slice, slice.target.size);
  const auto weight = [=](int64_t i, int64_t j, int64_t k) JAXOPS_LAMBDA {
    return counts_padding ? whole : share({window(0, i), window(1, j), window(2, k)});
  };
  sum_of_boxes<S>(pool, slice, windows_over(pool, slice, slice.source.size), weight, kOne);
}

template <Kind kKind>
Plan plan(const Call& call, const Context& context) {
  const PoolCall pool(call, kKind);
  const double channels = double(std::max<int64_t>(pool.channels, 1));
  const double read = double(pool.source().shape.elements()) / channels;
  const double written = double(pool.target().shape.elements()) / channels;
  const double inputs = pool.transposed ? written : read,
               outputs = pool.transposed ? read : written;
  const double vectors =
      std::ceil(channels / (pool.type == DataType::kFloat64 ? kLanes<double> : kLanes<float>));
  const int passes = kKind == Kind::kMaxGrad ? 2 : 1;
  const double by_boxes =
      passes * (outputs * pool.taps() * (1.5 + vectors) + written * (8 + vectors));
  const double separably = separable_cycles(pool, inputs, outputs);
  const bool forced = context.forced_kernel == "separable" && std::isfinite(separably);
  const bool separates = forced || (context.forced_kernel != "vector" && separably < by_boxes);
  const Workers workers = context.workers.for_cost(0.3 * channels * (read + written) +
                                                   (separates ? separably : by_boxes));
  const auto of_boxes = [pool](const ImageSlice& slice) {
    with_storage_type(pool.type, [&](auto type) {
      using S = decltype(type);
      if constexpr (kKind == Kind::kMax) {
        max_of_boxes<S>(pool, slice, window_of(pool, slice, slice.source.size));
      } else if constexpr (kKind == Kind::kMaxTangent) {
        max_tangent<S>(pool, slice);
      } else if constexpr (kKind == Kind::kMaxGrad) {
        max_gradient<S>(pool, slice);
      } else {
        average<S>(pool, slice);
      }
    });
  };
  return {separates ? "separable" : "vector", [=] {
            const auto fill = [&](const ImageSlice& slice) {
              separates ? pool_separably(pool, slice, of_boxes) : of_boxes(slice);
            };
            const RowPartition partition{pool.rank, pool.transposed, /*whole_pixels=*/separates};
            partition.write(images_of(pool), pool.target(), workers, fill);
          }};
}

const RegisterOp kOps[] = {{"max_pool", plan<Kind::kMax>},
                           {"max_pool_tangent", plan<Kind::kMaxTangent>},
                           {"max_pool_grad", plan<Kind::kMaxGrad>},
                           {"avg_pool", plan<Kind::kAverage>},
                           {"avg_pool_grad", plan<Kind::kAverageGrad>}};

}  // namespace
}  // namespace jaxops::cpu

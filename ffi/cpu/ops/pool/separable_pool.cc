// Separable max and average pooling and their gradients, a cache-sized tile of rows at a time.
#include "ffi/cpu/ops/pool/separable_pool.h"

#include <cmath>

#include "ffi/cpu/ops/pool/sliding.h"
#include "ffi/cpu/vector/math.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kTileValues = 4096;  // so that a tile's few arrays stay in the nearest caches

// Some rows of a result, and the rows of the array that they reduce.
struct PoolTile {
  std::array<SlidingAxis, 3> axes;
  Range rows, source_rows;
  int64_t channels;
  int row_axis;

  PoolTile(const PoolCall& pool, const Spatial& low_padding, const Spatial& source,
           const Spatial& result, bool transposed, Range rows)
      : rows(rows), channels(pool.channels), row_axis(first_axis(pool.rank)) {
    for (int i = 0; i < 3; ++i) {
      const int64_t taps = pool.window[i], stride = pool.strides[i], low = low_padding[i];
      axes[i] = transposed ? SlidingAxis{source[i], result[i], taps, 1, stride, taps - 1 - low}
                           : SlidingAxis{source[i], result[i], taps, stride, 1, low};
    }
    SlidingAxis& first = axes[row_axis];
    first.low -= rows.begin * first.stride;
    first.outputs = rows.size();
    source_rows = first.inputs_on(0, first.line());
    first.low += source_rows.begin * first.base_dilation;
    first.inputs = source_rows.size();
  }

  int64_t row_size(int64_t SlidingAxis::* side) const {
    int64_t size = channels;
    for (int i = row_axis + 1; i < 3; ++i) size *= axes[i].*side;
    return size;
  }
  int64_t source_row() const { return row_size(&SlidingAxis::inputs); }
  int64_t result_row() const { return row_size(&SlidingAxis::outputs); }
  int64_t source_size() const { return source_rows.size() * source_row(); }
  int64_t result_size() const { return rows.size() * result_row(); }
  // The size of a buffer that holds any of its intermediate arrays, with a vector to spare.
  int64_t capacity() const {
    const auto most = [&](int i) { return std::max(axes[i].inputs, axes[i].outputs); };
    return checked_product(most(0), most(1), most(2), channels) + 16;
  }
};

// Holds a tile's arrays between its axes.
template <typename T, typename Reduction>
class StageBuffers {
 public:
  using Arrays = typename AxisReducer<T, Reduction>::Arrays;

  explicit StageBuffers(const PoolTile& tile)
      : tile_(tile), capacity_(tile.capacity()), data_(4, capacity_) {}

  // Where a copy of the source may go.
  T* spare(int array) const { return &data_[(2 + array) * capacity_]; }

  Arrays reduce(Arrays from) const {
    int64_t outer = 1, stage = 0;
    for (int i = 0; i < 3; outer *= tile_.axes[i++].outputs) {
      if (tile_.axes[i].changes_nothing()) continue;
      int64_t inner = tile_.channels;
      for (int later = i + 1; later < 3; ++later) inner *= tile_.axes[later].inputs;
      Arrays to;
      for (size_t a = 0; a < to.size(); ++a) to[a] = &data_[(2 * stage + a) * capacity_];
      AxisReducer<T, Reduction>::slide(tile_.axes[i], outer, inner, std::exchange(from, to), to);
      stage ^= 1;
    }
    return from;
  }

 private:
  const PoolTile& tile_;
  int64_t capacity_;
  ScratchBuffer<T> data_;
};

template <typename S>
Wide<S>* widened(const S* from, int64_t size, Wide<S>* capacity, bool always_copy = false) {
  if constexpr (sizeof(S) > 2) {
    if (!always_copy) return const_cast<S*>(from);
  }
  for_vectors<Wide<S>>(size, [=](int64_t i, auto lanes)
                                 JAXOPS_LAMBDA { store(capacity + i, read(from + i, lanes)); });
  return capacity;
}

// Adding -0 changes nothing. Adding 0 makes a sum of -0s what it would be had it started from 0.
template <typename S>
void write_scaled(S* to, const Wide<S>* from, int64_t size, Wide<S> scale = 1,
                  Wide<S> zero = -0.0) {
  for_vectors<Wide<S>>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
    write(to + i, load(from + i, lanes) * scale + zero, lanes);
  });
}

// Divides rows of y by the number of x's pixels under each window.
template <typename T>
void divide_by_counts(const PoolCall& pool, const Spatial& low_padding, const Spatial& x,
                      const Spatial& y, Range rows, T* values) {
  const auto window = [&](int axis, int64_t i) {
    const int64_t first = i * pool.strides[axis] - low_padding[axis];
    return clip(first, first + pool.window[axis], x[axis]);
  };
  Boxes(y, first_axis(pool.rank), window)
      .for_rows(rows, [&](int64_t, const Box& box) JAXOPS_LAMBDA {
        const T share = 1 / T(box[0].size() * box[1].size() * box[2].size());
        for (int64_t c = 0; c < pool.channels; ++c) *values++ *= share;
      });
}

template <typename S>
void maximum(const PoolTile& tile, const BoxOperands<S>& data) {
  const StageBuffers<Wide<S>, MaxReduction<Wide<S>>> stages(tile);
  const S* x = data.source + tile.source_rows.begin * tile.source_row();
  const auto found = stages.reduce({widened(x, tile.source_size(), stages.spare(0))});
  write_scaled(data.target + tile.rows.begin * tile.result_row(), found[0], tile.result_size());
}

template <typename S>
void average(const PoolCall& pool, const ImageSlice& slice, const PoolTile& tile) {
  using T = Wide<S>;
  const BoxOperands<S> data(pool, slice);
  const StageBuffers<T, SumReduction<T>> stages(tile);
  const bool counts = !pool.counts_padding;
  const S* source = data.source + tile.source_rows.begin * tile.source_row();
  T* values = widened(source, tile.source_size(), stages.spare(0), counts);
  if (counts && pool.transposed) {
    divide_by_counts(pool, slice.low_padding, slice.target.size, slice.source.size,
                     tile.source_rows, values);
  }
  values = stages.reduce({values})[0];
  if (counts && !pool.transposed) {
    divide_by_counts(pool, slice.low_padding, slice.source.size, slice.target.size, tile.rows,
                     values);
  }
  write_scaled(data.target + tile.rows.begin * tile.result_row(), values, tile.result_size(),
               T(counts ? 1 : 1 / pool.divisor()), T(0));
}

// Finds the argmax of every window over these rows of x, and adds dy to those that lie in them.
// Returns false, with nothing written, if there is a NaN or an index would overflow.
template <typename S>
bool max_gradient(const PoolCall& pool, const ImageSlice& slice, Range rows) {
  using T = Wide<S>;
  using Indices = Mask<Vec<T>>;
  const Spatial &input = slice.target.size, &output = slice.source.size;
  const Range windows = PoolTile(pool, slice.low_padding, output, input, true, rows).source_rows;
  const PoolTile tile(pool, slice.low_padding, input, output, false, windows);
  const BoxOperands<S> data(pool, slice);
  const int64_t row = tile.source_row(), size = rows.size() * row;
  if (windows.size() == 0 || tile.result_row() == 0) {
    std::fill_n(data.target + rows.begin * row, size, S{});
    return true;
  }
  if (tile.capacity() + size > kMaxExtent) return false;
  const StageBuffers<T, ArgMaxReduction<T>> stages(tile);
  const S* first =
      pool.compared->as<S>() + slice.target.start * pool.channels + tile.source_rows.begin * row;
  T *x = widened(first, tile.source_size(), stages.spare(0)), *places = stages.spare(1);
  const int64_t origin = (tile.source_rows.begin - rows.begin) * row;
  Indices ordered = ~Indices{};
  for_vectors<T>(tile.source_size(), [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    const Vec<T> value = load(x + i, lanes);
    ordered &= value == value;
    store(places + i, bit_cast<Vec<T>>(lane_numbers<T>() + Lane<Indices>(origin + i)));
  });
  if (!all_lanes(ordered)) return false;
  const T* argmax = stages.reduce({x, places})[1];
  const ScratchBuffer<T> sums(size), capacity(sizeof(S) == 2 ? tile.capacity() : 0);
  const T* dy =
      widened(data.source + windows.begin * tile.result_row(), tile.result_size(), capacity.data());
  zero(sums.data(), size);
  for (int64_t i = 0, count = tile.result_size(); i < count; ++i) {
    const int64_t place = bit_cast<Lane<Indices>>(argmax[i]);
    if (uint64_t(place) < uint64_t(size)) sums[place] += dy[i];
  }
  write_scaled(data.target + rows.begin * row, sums.data(), size);
  return true;
}

}  // namespace

double separable_cycles(const PoolCall& pool, double inputs, double outputs) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  if (pool.kind == PoolKind::kMaxTangent) return kNever;
  const double lanes = pool.type == DataType::kFloat64 ? kLanes<double> : kLanes<float>;
  const double images = pool.ragged
                            ? double(pool.ragged->input.members) * double(pool.ragged->images)
                            : double(pool.dense.images);
  const double channels = double(pool.channels), area = inputs / std::max(images, 1.0);
  double values = inputs * channels, steps = values / lanes, lines = images * 10, pixels = 0;
  for (int axis = first_axis(pool.rank); axis < 3; ++axis) {
    const double taps = double(pool.window[axis]), stride = double(pool.strides[axis]);
    const double size =
        pool.ragged ? std::pow(area, 1.0 / double(pool.rank)) : double(pool.dense.input[axis]);
    // A line holds its padding, so that must not dwarf the image.
    const double reach =
        pool.ragged ? taps + stride : double(pool.dense.output[axis] - 1) * stride + taps;
    if (reach > 4 * size + 1024) return kNever;
    if (taps == 1 && stride == 1) continue;
    steps += values / lanes * std::min(taps / stride + 0.5, std::log2(taps) + 3) *
             std::max(1.0, 1 + (taps - stride) / std::max(size, 1.0));
    if (axis == 2 && pool.rank > 1) lines += values / channels / std::max(size, 1.0);
    // Skipping pixels of a few channels takes a copy for each.
    if (stride > 1 && (axis == 2 || pool.dense.input[2] == 1) &&
        (channels > 1 || pool.kind == PoolKind::kAverageGrad))
      pixels += outputs;
    values /= stride;
  }
  const bool finds = pool.kind == PoolKind::kMaxGrad;
  return steps * (finds ? 7 : 3) + 100 * lines + 4 * pixels + finds * 3 * outputs * channels;
}

void pool_separably(const PoolCall& pool, const ImageSlice& slice,
                    const std::function<void(const ImageSlice&)>& fallback) {
  const bool transposed = pool.transposed;
  const ImageView& x = transposed ? slice.target : slice.source;
  // In rows of x. A tile is several windows tall, since its neighbours repeat what they share.
  const int64_t height =
      std::max(kTileValues / std::max<int64_t>(x.pitch(slice.axis) * pool.channels, 1),
               4 * (pool.window[slice.axis] - pool.strides[slice.axis]));
  const int64_t stride = pool.strides[slice.axis];
  const int64_t step = std::max<int64_t>(height / stride, 1) * (transposed ? stride : 1);
  for (int64_t row = slice.rows.begin; row < slice.rows.end; row += step) {
    ImageSlice part = slice;
    part.rows = {row, std::min(row + step, slice.rows.end)};
    with_storage_type(pool.type, [&](auto type) {
      using S = decltype(type);
      if (pool.kind == PoolKind::kMaxGrad) {
        if (!max_gradient<S>(pool, slice, part.rows)) fallback(part);
        return;
      }
      const PoolTile tile(pool, slice.low_padding, slice.source.size, slice.target.size, transposed,
                          part.rows);
      pool.kind == PoolKind::kMax ? maximum(tile, BoxOperands<S>(pool, slice))
                                  : average<S>(pool, slice, tile);
    });
  }
}

}  // namespace jaxops::cpu

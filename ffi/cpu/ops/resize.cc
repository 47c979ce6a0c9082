// Nearest and linear image resizing and their transposes, on dense and ragged batches. All four are
// written as gathers.
#include "ffi/common/calls/resize.h"

#include "ffi/common/resize_axis.h"
#include "ffi/cpu/batch/boxes.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {
namespace {

ResizeAxis axis_of(const ResizeCall& call, const ImageSlice& slice, int axis) {
  return {call.method, call.alignment, call.transposed, slice.source.size[axis],
          slice.target.size[axis]};
}

// Nearest's gradient has no weights to tabulate, and its box may be a whole image.
template <typename S>
void nearest_gradient(const ResizeCall& call, const ImageSlice& slice) {
  const ResizeAxis axes[] = {axis_of(call, slice, 0), axis_of(call, slice, 1),
                             axis_of(call, slice, 2)};
  const auto span = [&](int axis, int64_t at) {
    const auto [begin, end] = axes[axis].span(at);
    return Range{begin, end};
  };
  sum_of_boxes<S>(call, slice, span, kOne, kOne);
}

template <typename T>
struct ResizeTap {
  int64_t offset;  // in values
  T weight;
};

// The source offsets and weights of some target positions along one axis.
template <typename T>
class AxisTaps {
 public:
  AxisTaps(const ResizeAxis& axis, Range positions, int64_t pitch) : first_(positions.begin) {
    starts_.reserve(positions.size() + 1);
    taps_.reserve(2 * positions.size());
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      starts_.push_back(taps_.size());
      const ResizeAxis::SourceRange span = axis.span(at);
      for (int64_t i = span.begin; i < span.end; ++i) {
        taps_.push_back({i * pitch, T(axis.weight<double>(i, at))});
      }
    }
    starts_.push_back(taps_.size());
  }

  const ResizeTap<T>* begin(int64_t at) const { return taps_.data() + starts_[at - first_]; }
  const ResizeTap<T>* end(int64_t at) const { return begin(at + 1); }

 private:
  int64_t first_;
  std::vector<size_t> starts_;
  std::vector<ResizeTap<T>> taps_;
};

// to[i] = the sum of weight * from[offset + i], for i below `size`.
template <typename From, typename To, typename T>
JAXOPS_INLINE void weighted_sum(const From* from, const ResizeTap<T>* first,
                                const ResizeTap<T>* last, To* to, int64_t size) {
  // Forward sums have one term or two.
  if (last - first == 1) {
    const ResizeTap<T> a = *first;
    return for_vectors<T>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      write(to + i, read(from + a.offset + i, lanes) * a.weight, lanes);
    });
  }
  if (last - first == 2) {
    const ResizeTap<T> a = first[0], b = first[1];
    return for_vectors<T>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      const Vec<T> part = read(from + a.offset + i, lanes) * a.weight;
      write(to + i, read(from + b.offset + i, lanes) * b.weight + part, lanes);
    });
  }
  for_blocks<From>({0, size}, [=](int64_t i, auto vectors, auto lanes) JAXOPS_LAMBDA {
    Vec<T> total[vectors] = {};
    for (const ResizeTap<T>* tap = first; tap < last;) {
      Vec<T> run[vectors] = {};
      for (const ResizeTap<T>* end = tap + std::min<int64_t>(last - tap, kTapsPerPartialSum);
           tap < end; ++tap) {
        unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
          run[v] += read(from + tap->offset + i + v * kLanes<T>, lanes) * tap->weight;
        });
      }
      unroll<vectors>([&](auto v) JAXOPS_LAMBDA { total[v] += run[v]; });
    }
    unroll<vectors>([&](auto v) JAXOPS_LAMBDA { write(to + i + v * kLanes<T>, total[v], lanes); });
  });
}

// For each line of the target, interpolates between source lines, and then along the result.
template <typename S>
void resize_rows(const ResizeCall& call, const ImageSlice& slice, Range rows) {
  using T = Wide<S>;
  const BoxOperands<S> data(call, slice);
  const int64_t channels = data.channels;
  const Box box = box_of_rows(slice.target.size, slice.axis, rows);
  const int64_t row_size = slice.target.pitch(slice.axis) * channels;
  S* to = data.target + rows.begin * row_size;
  if (slice.source.pixels() == 0) return void(std::fill_n(to, rows.size() * row_size, S{}));
  const auto along = [&](int axis) {
    return AxisTaps<T>(axis_of(call, slice, axis), box[axis], slice.source.pitch(axis) * channels);
  };
  const AxisTaps<T> deep = along(0), down = along(1), across = along(2);
  const auto write_line = [&](const auto* line) {
    S* pixel = std::exchange(to, to + box[2].size() * channels);
    for (int64_t k = box[2].begin, end = box[2].end, size = channels; k < end; ++k, pixel += size) {
      weighted_sum(line, across.begin(k), across.end(k), pixel, size);
    }
  };
  if (call.rank == 1) return write_line(data.source);
  const int64_t length = slice.source.size[2] * channels;
  const ScratchBuffer<T> line(length);
  std::vector<ResizeTap<T>> lines;
  for (int64_t i = box[0].begin; i < box[0].end; ++i) {
    for (int64_t j = box[1].begin; j < box[1].end; ++j) {
      lines.clear();
      for (const ResizeTap<T>* a = deep.begin(i); a < deep.end(i); ++a) {
        for (const ResizeTap<T>* b = down.begin(j); b < down.end(j); ++b) {
          lines.push_back({a->offset + b->offset, a->weight * b->weight});
        }
      }
      if (lines.size() == 1 && lines[0].weight == 1) {
        write_line(data.source + lines[0].offset);
        continue;
      }
      weighted_sum(data.source, lines.data(), lines.data() + lines.size(), line.data(), length);
      write_line(static_cast<const T*>(line.data()));
    }
  }
}

ImageList images_of(const ResizeCall& call) {
  if (!call.ragged) return {call.dense.images, call.dense.input, call.dense.output};
  const ResizeCall::Ragged& batch = *call.ragged;
  const auto describe = [&](int64_t i) {
    return Image{checked_size(batch.input_sizes, i), checked_size(batch.output_sizes, i)};
  };
  return {batch.input, batch.output, batch.input_sizes.images, {0, batch.input.members}, describe};
}

void run(const ResizeCall& call, const Workers& workers) {
  constexpr int64_t kRowsAtOnce = 4096;  // keeps the taps of a long signal in cache
  const bool sums = call.transposed && call.method == ResizeMethod::kNearest;
  const RowPartition partition{call.rank, call.transposed, /*whole_pixels=*/!sums};
  partition.write(images_of(call), call.target(), workers, [&](const ImageSlice& slice) {
    with_storage_type(call.type, [&](auto type) {
      using S = decltype(type);
      if (sums) return nearest_gradient<S>(call, slice);
      for (int64_t row = slice.rows.begin; row < slice.rows.end; row += kRowsAtOnce) {
        resize_rows<S>(call, slice, {row, std::min(row + kRowsAtOnce, slice.rows.end)});
      }
    });
  });
}

template <bool kTransposed>
Plan plan(const Call& raw, const Context& context) {
  const ResizeCall call(raw, kTransposed);
  const double values = double(call.x->shape.elements()) + double(call.y->shape.elements());
  const Workers workers = context.workers.for_cost(0.6 * values);
  return {"vector", [=] { run(call, workers); }};
}

const RegisterOp kForward("resize", plan<false>), kGradient("resize_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cpu

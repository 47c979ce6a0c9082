// Window reductions for pooling, resizing and their transposes: each target pixel is the maximum or
// the weighted sum of a box of source pixels. Written as gathers, they store each result once, in
// memory order.
#pragma once

#include <array>
#include <limits>
#include <utility>

#include "ffi/common/image_map.h"
#include "ffi/cpu/batch/row_partition.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/exact.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {

using Box = std::array<Range, 3>;

inline Range clip(int64_t begin, int64_t end, int64_t size) {
  begin = std::clamp<int64_t>(begin, 0, size);
  return {begin, std::clamp(end, begin, size)};
}

// Some positions along one axis of an image, and the whole of the other axes.
inline Box box_of_rows(const Spatial& size, int axis, Range rows) {
  const auto along = [&](int i) { return i == axis ? rows : Range{0, size[i]}; };
  return {along(0), along(1), along(2)};
}

// Walks an image's pixels. `span(axis, i)` gives the box's range at position i of that axis.
template <typename Span>
class Boxes {
 public:
  // Rows are positions along `axis`. Every row has the same columns, unless each is one column.
  Boxes(const Spatial& size, int axis, Span span)
      : size_(size), axis_(axis), span_(span), columns_(axis < 2 ? size[2] : 0) {
    for (int64_t i = 0; axis < 2 && i < size[2]; ++i) columns_[i] = span(2, i);
  }

  // Runs `body(pixel, box)`, with pixels counted from the image's first.
  template <typename Body>
  JAXOPS_INLINE void for_rows(Range rows, Body&& body) const {
    const Range* columns = axis_ < 2 ? columns_.data() : nullptr;
    const auto [deep, down, across] = box_of_rows(size_, axis_, rows);
    int64_t pixel = (deep.begin * size_[1] + down.begin) * size_[2] + across.begin;
    for (int64_t i = deep.begin; i < deep.end; ++i) {
      const Range first = axis_ > 0 ? Range{0, 1} : span_(0, i);
      for (int64_t j = down.begin; j < down.end; ++j) {
        const Range second = axis_ > 1 ? Range{0, 1} : span_(1, j);
        for (int64_t k = across.begin; k < across.end; ++k) {
          body(pixel++, Box{first, second, columns ? columns[k] : span_(2, k)});
        }
      }
    }
  }

 private:
  Spatial size_;
  int axis_;
  Span span_;
  ScratchBuffer<Range> columns_;
};

// Runs `body(pixel, i, j, k)` over a box of an image, in memory order.
template <typename Body>
JAXOPS_INLINE void for_taps(const Spatial& size, const Box& box, Body&& body) {
  for (int64_t i = box[0].begin; i < box[0].end; ++i) {
    for (int64_t j = box[1].begin; j < box[1].end; ++j) {
      const int64_t line = (i * size[1] + j) * size[2];
      for (int64_t k = box[2].begin; k < box[2].end; ++k) body(line + k, i, j, k);
    }
  }
}

// Runs `body(channel, vectors, lanes)` on blocks of a compile-time number of vectors, which
// share the cost of walking a box. The wide ones are slow to compile, so the rarer types lack them.
template <typename S, typename Body>
JAXOPS_INLINE void for_blocks(Range channels, Body&& body) {
  using T = Wide<S>;
  constexpr int kVectors = 4;
  int64_t channel = channels.begin;
  if constexpr (std::is_same_v<S, float> || std::is_same_v<S, BFloat16>) {
    for (; channel + kVectors * kLanes<T> <= channels.end; channel += kVectors * kLanes<T>) {
      body(channel, std::integral_constant<int, kVectors>(),
           std::integral_constant<int64_t, kLanes<T>>());
    }
  }
  for_vectors<T>(channels.end - channel, [&](int64_t offset, auto lanes) JAXOPS_LAMBDA {
    body(channel + offset, std::integral_constant<int, 1>(), lanes);
  });
}

// Where a slice's image starts in the source and in the target.
template <typename S>
struct BoxOperands {
  const S* source;
  S* target;
  int64_t channels;

  BoxOperands(const ImageMapCall& call, const ImageSlice& slice) : channels(call.x->shape.dim(-1)) {
    source = call.source().as<S>() + slice.source.start * channels;
    target = call.target().as<S>() + slice.target.start * channels;
  }
};

// The largest value in each box: NaN if it holds one, and -inf if it is empty. It is negative only
// if all are, which puts -0 below 0.
template <typename S, typename Span>
void max_of_boxes(const ImageMapCall& call, const ImageSlice slice, Span span) {
  using T = Wide<S>;
  using V = Vec<T>;
  const BoxOperands<S> data(call, slice);
  const Boxes boxes(slice.target.size, slice.axis, span);
  boxes.for_rows(slice.rows, [&](int64_t pixel, const Box& box) JAXOPS_LAMBDA {
    for_blocks<S>(slice.channels, [&](int64_t channel, auto vectors, auto lanes) JAXOPS_LAMBDA {
      V best[vectors];
      Mask<V> nan[vectors] = {}, signs[vectors];
      for (Mask<V>& all : signs) all = ~Mask<V>{};
      for (V& value : best) value = splat(-std::numeric_limits<T>::infinity());
      for_taps(slice.source.size, box, [&](int64_t tap, auto...) JAXOPS_LAMBDA {
        unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
          const V x = read(data.source + tap * data.channels + channel + v * kLanes<T>, lanes);
          best[v] = max(x, best[v]);
          nan[v] |= x != x;
          signs[v] &= bits_of(x);
        });
      });
      unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
        write(data.target + pixel * data.channels + channel + v * kLanes<T>,
              bit_cast<V>((bits_of(best[v]) & (signs[v] | kMagnitudeBits<V>)) | nan[v]), lanes);
      });
    });
  });
}

// Blocked summation keeps the rounding error of a whole image's sum small.
inline constexpr int64_t kTapsPerPartialSum = 256;

// `scale(box)` times the sum over each box of `weight(i, j, k)` times the source there.
template <typename S, typename Span, typename Weight, typename Scale>
void sum_of_boxes(const ImageMapCall& call, const ImageSlice slice, Span span, Weight weight,
                  Scale scale) {
  using T = Wide<S>;
  using V = Vec<T>;
  const BoxOperands<S> data(call, slice);
  const Boxes boxes(slice.target.size, slice.axis, span);
  boxes.for_rows(slice.rows, [&](int64_t pixel, const Box& box) JAXOPS_LAMBDA {
    const T factor = T(scale(box));
    for_blocks<S>(slice.channels, [&](int64_t channel, auto vectors, auto lanes) JAXOPS_LAMBDA {
      V partial[vectors] = {}, total[vectors] = {};
      int64_t taps = 0;
      for_taps(slice.source.size, box, [&](int64_t tap, auto... position) JAXOPS_LAMBDA {
        const T share = T(weight(position...));
        unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
          partial[v] +=
              read(data.source + tap * data.channels + channel + v * kLanes<T>, lanes) * share;
        });
        if (__builtin_expect(++taps % kTapsPerPartialSum == 0, false)) {
          unroll<vectors>([&](auto v) JAXOPS_LAMBDA { kahan_add(partial[v], total[v]); });
        }
      });
      unroll<vectors>([&](auto v) JAXOPS_LAMBDA {
        write(data.target + pixel * data.channels + channel + v * kLanes<T>,
              (total[v] + partial[v]) * factor, lanes);
      });
    });
  });
}

// A `weight` or `scale` that changes nothing.
inline constexpr auto kOne = [](const auto&...) { return 1; };

}  // namespace jaxops::cpu

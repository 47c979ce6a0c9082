// FFI arguments of max and average pooling, channels last. A ragged call ends with x's sizes.
//
//   max_pool, avg_pool   (x) -> y
//   max_pool_tangent     (dx, x) -> dy
//   max_pool_grad        (dy, x) -> dx
//   avg_pool_grad        (dy) -> dx
#pragma once

#include <optional>

#include "ffi/common/image_map.h"
#include "ffi/common/ragged.h"

namespace jaxops {

enum class PoolKind { kMax, kMaxTangent, kMaxGrad, kAverage, kAverageGrad };

struct PoolCall : ImageMapCall {
  PoolKind kind;
  const Tensor* compared = nullptr;  // the x whose maxima a derivative follows
  bool counts_padding = false;       // in an average
  bool sums = false;                 // an "average" that is not divided at all
  int64_t rank, channels;
  Spatial window{1, 1, 1}, strides{1, 1, 1};
  DenseSizes dense;
  Spatial low_padding{0, 0, 0};  // if dense
  std::optional<RaggedWindow> ragged;

  PoolCall(const Call& call, PoolKind kind)
      : ImageMapCall(call, 1 + compares(kind) + count_sizes(call),
                     kind == PoolKind::kMaxGrad || kind == PoolKind::kAverageGrad),
        kind(kind),
        channels(x->shape.dim(-1)) {
    if (compares(kind)) compared = &call.operands[1].expect("x", type, x->shape);
    if (kind == PoolKind::kAverage || kind == PoolKind::kAverageGrad) {
      sums = call.attributes.has("sums") && call.attributes.flag("sums");
      counts_padding = sums || call.attributes.flag("count_include_pad");
    }
    call.attributes.flag("ragged") ? decode_ragged(call) : decode_dense(call.attributes);
  }

  double taps() const { return double(window[0]) * double(window[1]) * double(window[2]); }
  // Of an average that counts padding.
  double divisor() const { return sums ? 1 : taps(); }

 private:
  static bool compares(PoolKind kind) {
    return kind == PoolKind::kMaxTangent || kind == PoolKind::kMaxGrad;
  }

  static int64_t count_sizes(const Call& call) {
    return call.attributes.flag("ragged") ? RaggedSizes::rank_of(call) : 0;
  }

  void decode_ragged(const Call& call) {
    rank = RaggedSizes::rank_of(call);
    ragged = RaggedWindow::decode(call, 1 + compares(kind), *x, *y);
    require(ragged->output.channels == channels, "x has ", channels, " channels and y ",
            ragged->output.channels);
    require(ragged->each(&WindowAxis::dilation) == Spatial{1, 1, 1}, "pooling takes no dilation");
    window = ragged->each(&WindowAxis::taps);
    strides = ragged->each(&WindowAxis::stride);
  }

  void decode_dense(const Attributes& attributes) {
    const Shape& given = attributes.integers("window", -1, 1);
    rank = given.rank();
    require(1 <= rank && rank <= 3, "window=", given, " must have 1 to 3 entries");
    dense = DenseSizes(*this, rank);
    for (int i = 0, axis = first_axis(rank); axis < 3; ++i, ++axis) {
      window[axis] = given[i];
      strides[axis] = attributes.integers("strides", rank, 1)[i];
      low_padding[axis] = attributes.integers("low_padding", rank, -kMaxExtent)[i];
    }
  }
};

}  // namespace jaxops

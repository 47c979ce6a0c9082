// FFI arguments of image resizing, channels last. A ragged call ends with x's sizes, then y's.
//
//   resize       (x) -> y
//   resize_grad  (dy) -> dx      from images of one pixel, a sum over y's pixels
#pragma once

#include <optional>

#include "ffi/common/image_map.h"
#include "ffi/common/ragged.h"

namespace jaxops {

enum class ResizeMethod { kNearest, kLinear };

struct ResizeCall : ImageMapCall {
  // What x and y have in common along an axis: their outer edges, the centres of their first and
  // last pixels, or only the centre of the first. The last two are kEdges in the float32
  // arithmetic of jax.image.resize, which picks other nearest pixels at some ties.
  enum class Alignment { kEdges, kCorners, kOrigin, kEdgesByRatio, kEdgesByReciprocal };
  struct Ragged {
    RaggedShape input, output;
    RaggedSizes input_sizes, output_sizes;
  };

  ResizeMethod method = ResizeMethod::kNearest;
  Alignment alignment;
  int64_t rank;
  DenseSizes dense;
  std::optional<Ragged> ragged;

  ResizeCall(const Call& call, bool transposed)
      : ImageMapCall(call, 1 + (is_ragged(call.attributes) ? 2 * RaggedSizes::rank_of(call) : 0),
                     transposed) {
    decode_method(call.attributes);
    if (is_ragged(call.attributes)) {
      decode_ragged(call);
    } else {
      rank = call.attributes.integer("rank", 1, 3);
      dense = DenseSizes(*this, rank);
    }
  }

 private:
  // Early exports hold only ragged, nearest calls, whose one option is `half_pixel`.
  static bool has_legacy_attributes(const Attributes& attributes) {
    return attributes.has("half_pixel");
  }
  static bool is_ragged(const Attributes& attributes) {
    return has_legacy_attributes(attributes) || attributes.flag("ragged");
  }

  void decode_method(const Attributes& attributes) {
    if (has_legacy_attributes(attributes)) {
      alignment = attributes.flag("half_pixel") ? Alignment::kEdges : Alignment::kOrigin;
      return;
    }
    method = attributes.choice<ResizeMethod>("method", {"nearest", "linear"});
    alignment = attributes.choice<Alignment>(
        "alignment", {"edges", "corners", "origin", "edges_by_ratio", "edges_by_reciprocal"});
    require(method == ResizeMethod::kLinear || alignment != Alignment::kCorners,
            "alignment='corners' needs method='linear'");
    require(method == ResizeMethod::kNearest || alignment < Alignment::kEdgesByRatio,
            "an alignment in float32 needs method='nearest'");
  }

  void decode_ragged(const Call& call) {
    rank = RaggedSizes::rank_of(call);
    require(RaggedSizes::rank_of(call, "output_max_size") == rank,
            "max_size and output_max_size must have as many entries");
    ragged = {RaggedShape::decode("x", *x, *x), RaggedShape::decode("the output", *y, *x),
              RaggedSizes::decode(call, 1, "max_size", *x),
              RaggedSizes::decode(call, 1 + rank, "output_max_size", *x)};
    require(ragged->input_sizes.images == ragged->output_sizes.images &&
                ragged->input.channels == ragged->output.channels,
            "x and the output must have the same numbers of images and channels");
  }
};

}  // namespace jaxops

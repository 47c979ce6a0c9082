// The interface of a convolution algorithm: its inputs, its cost estimate and its weight packing.
#pragma once

#include <functional>
#include <optional>

#include "ffi/cpu/ops/conv/epilogue.h"
#include "ffi/cpu/ops/conv/layer.h"

namespace jaxops::cpu {

// Which tensors are in cache already, and need no prefetching.
struct CacheResidency {
  bool source = false, target = false;
};

// One convolution to compute: one member of a call. No channel count is 0. The direction says which
// of x, w and y is written.
template <typename T>
struct ConvProblem {
  const Layer& layer;
  const ImageList& images;
  Stored<T> x, w, y;
  Epilogue<T> epilogue;
  const T* packed = nullptr;  // w as prepacked for this algorithm, or null
  CacheResidency cached = {};

  // Without what was packed for another algorithm.
  ConvProblem for_direct() const {
    return {layer, images, x, w, y, epilogue, layer.in_panels ? w.wide() : nullptr};
  }
  Stored<T> source() const { return layer.is_input_grad() ? y : x; }
  Stored<T> target() const { return layer.is_input_grad() ? x : y; }
};

// With no products to sum, the result is the epilogue applied to zeros. Defined in conv.cc.
template <typename T>
void apply_epilogue_to_zeros(const ConvProblem<T>& problem);

struct Estimate {
  Work work;  // beyond reading the operands and writing the result, which every algorithm does
  int64_t workspace_bytes = 0;
  int64_t work_items = 0;  // 0 where the work is cut as finely as the workers need
  bool reliable = true;    // if not, the algorithm runs only when it is forced
};

template <typename T>
using Runner = std::function<void(const ConvProblem<T>&, const Workers&)>;

// Weight prepacking, for the forward pass. The packed layout depends only on the kernel's shape,
// the groups and the strides.
template <typename T>
struct Packing {
  int64_t (*size)(const Layer&) = nullptr;  // null if it reads w as it is; 0 if it cannot serve
  void (*pack)(const ConvProblem<T>&, T* to) = nullptr;
  bool reads_plain = true;  // whether it still needs w
};

template <typename T>
struct ConvAlgorithm {
  const char* name;
  const char* reorders;
  // Returns nothing if the algorithm does not support the layer.
  std::optional<Estimate> (*estimate)(const Layer&, int64_t workers);
  Runner<T> run;
  // Replaces `run` if there is set-up that only the chosen algorithm should pay for. It may still
  // decline, by returning an empty function.
  Runner<T> (*prepare)(const Layer&, int64_t workers, bool forced) = nullptr;
  // Multiplies its estimated time, to handicap an algorithm whose estimates are less accurate.
  double margin = 1;
  Packing<T> packing = {};
  // Whether it takes 16-bit tensors itself. The planner runs any other on them in bands.
  bool converts = false;
};

template <typename T>
ConvAlgorithm<T> direct();
template <typename T>
ConvAlgorithm<T> col2im();
template <typename T>
ConvAlgorithm<T> depthwise();
template <typename T>
ConvAlgorithm<T> planar();
template <typename T>
ConvAlgorithm<T> filter();
ConvAlgorithm<float> pairs();
ConvAlgorithm<float> winograd4();
ConvAlgorithm<float> winograd3();
ConvAlgorithm<float> winograd2();

}  // namespace jaxops::cpu

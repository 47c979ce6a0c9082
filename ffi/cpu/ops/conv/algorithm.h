// What a convolution algorithm is given, and what it says of itself.
#pragma once

#include <functional>
#include <optional>

#include "ffi/cpu/ops/conv/epilogue.h"
#include "ffi/cpu/ops/conv/layer.h"

namespace jaxops::cpu {

// Which of a pass's tensors are in the cache already, and need no prefetching.
struct Nearness {
  bool source = false, target = false;
};

// One member of a call. No channel count is 0. The direction says which of x, w, y is written.
template <typename T>
struct Problem {
  const Layer& layer;
  const Images& images;
  T *x, *w, *y;
  Epilogue<T> epilogue;
  const T* packed = nullptr;  // what the algorithm's `Packing` made of w, if that is not w
  Nearness near = {};

  Problem unpacked() const { return {layer, images, x, w, y, epilogue}; }
  const T* source() const { return layer.backward() ? y : x; }
  T* target() const { return layer.backward() ? x : y; }
};

struct Estimate {
  Work work;  // beyond reading the operands and writing the result, which every algorithm does
  int64_t workspace_bytes = 0;
  int64_t work_items = 0;  // 0 where the work is cut as finely as the workers need
  bool reliable = true;    // if not, the algorithm runs only when it is forced
};

template <typename T>
using Runner = std::function<void(const Problem<T>&, const Workers&)>;

// How an algorithm reorders a forward pass's kernel once, for any images and workers. Only the
// kernel's shape, the groups and the strides count.
template <typename T>
struct Packing {
  int64_t (*size)(const Layer&) = nullptr;  // null if it reads w as it is; 0 if it cannot serve
  void (*pack)(const Problem<T>&, T* to) = nullptr;
  bool reads_plain = true;  // whether it still needs w
};

template <typename T>
struct Algorithm {
  const char* name;
  const char* reorders;
  // Nothing if the algorithm cannot serve the layer.
  std::optional<Estimate> (*estimate)(const Layer&, int64_t workers);
  Runner<T> run;
  // In place of `run`, for set-up that only the chosen algorithm should pay for. It may still
  // refuse, by giving an empty function.
  Runner<T> (*prepare)(const Layer&, int64_t workers, bool forced) = nullptr;
  // How many times faster it must seem than the others, if its estimates err more than theirs.
  double margin = 1;
  Packing<T> packing = {};
};

template <typename T>
Algorithm<T> direct();
template <typename T>
Algorithm<T> col2im();
template <typename T>
Algorithm<T> depthwise();
template <typename T>
Algorithm<T> planar();
template <typename T>
Algorithm<T> filter();
Algorithm<float> winograd4();
Algorithm<float> winograd3();
Algorithm<float> winograd2();

}  // namespace jaxops::cpu

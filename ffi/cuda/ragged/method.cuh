// Chooses the kernel and tile size of a ragged convolution or its gradients, and prepares the call.
#pragma once

#include "ffi/common/calls/var_conv.h"
#include "ffi/cuda/layout.h"
#include "ffi/cuda/ragged/tile_product.cuh"

namespace jaxops::cuda {

enum class Method { kDirect, kTensorCores, kFusedMultiplyAdds };

// Depthwise and other narrow groups would leave a tile almost empty.
inline Method choose_method(const ConvOperands& conv) {
  const int64_t inputs = conv.input_channels / conv.groups;
  const int64_t outputs = conv.output_channels / conv.groups;
  if (conv.has_empty_factor() || (conv.groups > 1 && inputs * outputs <= 16))
    return Method::kDirect;
  const bool tf32 = conv.type == DataType::kFloat32 && conv.precision != Precision::kHighest;
  return tf32 || size_of(conv.type) == 2 ? Method::kTensorCores : Method::kFusedMultiplyAdds;
}

inline const char* name_of(Method method) {
  constexpr const char* kNames[] = {"direct", "tensor_core_gemm", "fma_gemm"};
  return kNames[int(method)];
}

// Whether a thread of the direct kernels takes a pack of groups.
inline bool is_packed_depthwise(const ConvOperands& conv) {
  return conv.input_channels == conv.groups && conv.output_channels == conv.groups &&
         conv.groups % pack_size(conv.type) == 0 &&
         aligned(conv.x->data, conv.w->data, conv.y->data, conv.bias ? conv.bias->data : nullptr,
                 conv.residual ? conv.residual->data : nullptr);
}

// Each direction has three tile sizes, from the smallest. Without tensor cores, the larger ones
// would not fit in registers.
constexpr int largest_tile(bool tensor_cores, int64_t value_bytes) {
  return tensor_cores ? 2 : value_bytes == 4 ? 1 : 0;
}

inline int tile_to_use(int preferred, Method method, DataType type, const Settings& settings) {
  return int(smaller<int64_t>(settings.ragged_tile < 0 ? preferred : settings.ragged_tile,
                              largest_tile(method == Method::kTensorCores, size_of(type))));
}

// Calls `function(Tile<...>())` for the tile of that size, whose layout is `Layout<T, size>`.
template <typename T, template <typename, int> class Layout, int kSize = 0, typename Function>
void with_tile(Method method, int size, Function function) {
  if (size > kSize) {
    if constexpr (kSize < 2) with_tile<T, Layout, kSize + 1>(method, size, function);
  } else if (method == Method::kTensorCores) {
    if constexpr (sizeof(T) < 8) function(Tile<T, Engine::kTensorCores, Layout<T, kSize>>());
  } else if constexpr (sizeof(T) > 2 && kSize <= largest_tile(false, sizeof(T))) {
    function(Tile<T, Engine::kFusedMultiplyAdds, Layout<T, kSize>>());
  }
}

// A factor as the tiles fetch it: each group's channels fill whole, aligned packs. One that does
// not, such as an RGB image, is copied once with zeros added.
struct PackedFactor {
  const Tensor& tensor;
  int64_t channels, padded;  // of a group

  PackedFactor(const Tensor& tensor, int64_t groups)
      : tensor(tensor),
        channels(tensor.shape.dim(-1) / groups),
        padded(round_up(channels, pack_size(tensor.type))) {}

  int64_t workspace_bytes() const {
    if (channels == padded && aligned(tensor.data)) return 0;
    return checked_product(tensor.bytes() / channels, padded);
  }

  const void* prepare(const Device& device) const {
    void* copy = device.allocate(workspace_bytes());
    if (!copy) return tensor.data;
    reframe(device, tensor.data, {1, 1, channels}, copy, {1, 1, padded}, {},
            tensor.shape.elements() / channels, size_of(tensor.type));
    return copy;
  }
};

// The kernels count a window's padded values in 32 bits, up to a tile past the end.
inline void expect_countable(int64_t taps, int64_t channels) {
  require(checked_product(taps, channels + 8) <= kMaxExtent - 256, "a window of ", taps,
          " taps and ", channels, " channels is too large for CUDA; pass implementation='xla'");
}

}  // namespace jaxops::cuda

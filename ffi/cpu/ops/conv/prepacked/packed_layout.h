// The memory layout of prepacked weights: a header, the kernel as reordered for its algorithm, then
// the plain kernel if the algorithm also reads that.
#pragma once

#include "ffi/common/calls/packed_conv.h"
#include "ffi/cpu/ops/conv/planner.h"

namespace jaxops::cpu {

class PackedLayout {
 public:
  explicit PackedLayout(const PackedKernel& kernel)
      : packing_(algorithm_named(kernel.algorithm).packing) {
    layer_.groups = kernel.groups;
    layer_.input_channels = checked_product(kernel.shape.dim(-2), kernel.groups);
    layer_.output_channels = kernel.shape.dim(-1);
    layer_.window = kernel.window;
    layer_.strides = kernel.strides;
    layer_.dilation = {1, 1, 1};
    require(kernel.shape.elements() <= kMaxExtent, "the kernel has over ", kMaxExtent, " values");
    reordered_ = packing_.size ? packing_.size(layer_) : 0;
    plain_ = packing_.reads_plain ? layer_.kernel_size() : 0;
  }

  // 0 if the algorithm cannot pack such a kernel.
  int64_t size() const { return packing_.size && !reordered_ ? 0 : kHeader + reordered_ + plain_; }

  const Tensor& expect(const Tensor& packed) const {
    require(size() > 0, "the algorithm cannot serve this window");
    return packed.expect("the packed kernel", DataType::kFloat32, {1, size()});
  }

  void pack(Stored<float> kernel, float* to) const {
    std::fill_n(to, kHeader + reordered_, 0.f);
    to[0] = kLanes<float>;
    const ImageList none(0, {}, {});
    if (reordered_) packing_.pack({layer_, none, nullptr, kernel, nullptr, {}}, to + kHeader);
    kernel.read(to + kHeader + reordered_, {plain_});
  }

  static void check_header(const Tensor& packed) {
    require(packed.as<float>()[0] == kLanes<float>,
            "the kernel was packed for another instruction set; freeze the function again");
  }

  // Each is null if it is not there.
  float* reordered(const Tensor& packed) const {
    return reordered_ ? packed.as<float>() + kHeader : nullptr;
  }
  float* plain(const Tensor& packed) const {
    return plain_ ? packed.as<float>() + kHeader + reordered_ : nullptr;
  }

 private:
  static constexpr int64_t kHeader = kCacheLine / sizeof(float);

  Packing<float> packing_;
  Layer layer_{};
  int64_t reordered_, plain_;
};

}  // namespace jaxops::cpu

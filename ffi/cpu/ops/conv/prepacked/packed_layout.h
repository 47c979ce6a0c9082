// The memory layout of prepacked weights: a header, the kernel as reordered for its algorithm, then
// perhaps the plain kernel. With that, shapes that suit another algorithm need no second packing.
#pragma once

#include "ffi/common/calls/packed_conv.h"
#include "ffi/cpu/ops/conv/planner.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

class PackedLayout {
 public:
  explicit PackedLayout(const PackedKernel& kernel)
      : packing_(algorithm_named(kernel.algorithm).packing),
        plain_type_(kernel.keeps_plain && kernel.algorithm == "pairs" ? DataType::kBFloat16
                                                                      : DataType::kFloat32) {
    layer_.groups = kernel.groups;
    layer_.input_channels = checked_product(kernel.shape.dim(-2), kernel.groups);
    layer_.output_channels = kernel.shape.dim(-1);
    layer_.window = kernel.window;
    layer_.strides = kernel.strides;
    layer_.dilation = {1, 1, 1};
    require(kernel.shape.elements() <= kMaxExtent, "the kernel has over ", kMaxExtent, " values");
    reordered_ = packing_.size ? packing_.size(layer_) : 0;
    plain_ = plain_type_ == DataType::kBFloat16 ? ceil_div(layer_.kernel_size(), 2)
             : packing_.reads_plain             ? layer_.kernel_size()
                                                : 0;
  }

  // 0 if the algorithm cannot pack such a kernel.
  int64_t size() const { return packing_.size && !reordered_ ? 0 : kHeader + reordered_ + plain_; }

  const Tensor& expect(const Tensor& packed) const {
    require(size() > 0, "the algorithm cannot serve this window");
    return packed.expect("the packed kernel", DataType::kFloat32, {1, size()});
  }

  void pack(Stored<float> kernel, float* to) const {
    std::fill_n(to, size(), 0.f);
    to[0] = kLanes<float>;
    const ImageList none(0, {}, {});
    if (reordered_) packing_.pack({layer_, none, nullptr, kernel, nullptr, {}}, to + kHeader);
    if (!plain_) return;
    const ScratchBuffer<float> row(layer_.output_channels);
    const Stored<float> plain(to + kHeader + reordered_, storage_of(plain_type_));
    for (int64_t at = 0; at < layer_.kernel_size(); at += layer_.output_channels) {
      (kernel + at).read(row.data(), {layer_.output_channels});
      (plain + at).write(row.data(), {layer_.output_channels});
    }
  }

  static void check_header(const Tensor& packed) {
    require(packed.as<float>()[0] == kLanes<float>,
            "the kernel was packed for another instruction set; freeze the function again");
  }

  bool is_reordered() const { return reordered_ > 0; }
  bool has_plain() const { return plain_ > 0; }
  DataType plain_type() const { return plain_type_; }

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
  DataType plain_type_;
  Layer layer_{};
  int64_t reordered_, plain_;  // in floats
};

}  // namespace jaxops::cpu

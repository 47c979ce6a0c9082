// Dense convolution and its two gradients, on cuDNN.
#include <algorithm>

#include "ffi/common/arithmetic.h"
#include "ffi/cuda/cudnn/attempts.h"
#include "ffi/cuda/epilogue.h"

namespace jaxops::cuda {
namespace {

// cuDNN pads both ends alike and cannot crop. Along an axis where that gives other windows, or
// where a window holds padding alone, the input is copied into exactly the span that is read.
cudnn::Framed frame(const ConvCall& conv, const Settings& settings) {
  cudnn::Framed framed{
      {conv.direction, conv.type, conv.precision == Precision::kHighest,
       // cuDNN's float64 algorithms are channels first, and XLA prefers that for 3-D.
       conv.type == DataType::kFloat64 || conv.rank == 3, std::max<int64_t>(conv.rank, 2),
       conv.batch, conv.groups, conv.input_channels, conv.output_channels, conv.input, conv.output,
       conv.window, conv.strides, conv.dilation, conv.low_padding},
      {}};
  cudnn::Problem& p = framed.problem;
  for (int axis = 0; axis < 3; ++axis) {
    if (p.window[axis] == 1) p.dilation[axis] = 1;
    const int64_t extent = (p.window[axis] - 1) * p.dilation[axis] + 1, low = p.padding[axis];
    const int64_t padded = p.input[axis] + 2 * low;
    if (0 <= low && low < extent && padded <= kMaxExtent &&
        floor_div(padded - extent, p.strides[axis]) + 1 == p.output[axis]) {
      continue;
    }
    p.input[axis] = (p.output[axis] - 1) * p.strides[axis] + extent;
    p.padding[axis] = 0;
    framed.shift[axis] = low;
  }
  const int64_t image =
      std::max(checked_product(p.input[0], p.input[1], p.input[2], p.input_channels),
               volume(p.output) * p.output_channels);
  const int64_t largest = std::max(image, conv.w->shape.elements() / conv.members);
  require(largest <= settings.cudnn_max_elements, "one padded image or the kernel has ", largest,
          " values, more than cuDNN's ", settings.cudnn_max_elements, "; split it");
  p.batch = std::min(conv.batch, settings.cudnn_max_elements / image);
  return framed;
}

// In the preferred layout, and then in the other.
void run(const Device& device, const ConvCall& conv, cudnn::Framed framed,
         const Settings& settings) {
  const cudnn::Handle handle(device.stream);
  // cuDNN accumulates onto a residual, unless the epilogue runs anyway and can add it for less.
  const bool onto_residual =
      conv.residual && !conv.bias && conv.activation.kind == Activation::kIdentity;
  std::string failure;
  cudnn::Workspace workspace;
  cudnn::Attempts preferred(device, handle, conv, framed, settings);
  if (!preferred.run(onto_residual, workspace, failure)) {
    framed.problem.channels_first = !framed.problem.channels_first;
    cudnn::Attempts other(device, handle, conv, framed, settings);
    if (!other.run(onto_residual, workspace, failure)) {
      require(
          !failure.empty(), "cuDNN has no ", settings.cudnn_deterministic ? "deterministic " : "",
          "algorithm for this convolution within cudnn_workspace_limit=",
          settings.cudnn_workspace_limit, "; relax jaxops.config, or pass implementation='xla'");
      throw std::runtime_error("each of cuDNN's algorithms failed, the last with " + failure +
                               "; pass implementation='xla' to use plain JAX");
    }
    other.remember();
  }
  preferred.remember();
  if (!onto_residual) apply_epilogue(device, conv);
}

template <Direction kDirection>
Plan plan(const Call& call, const Settings& settings) {
  const ConvCall conv(call, kDirection);
  const Tensor& result = conv.result();
  if (result.bytes() == 0) return nothing_to_do();
  if (conv.has_empty_factor()) {
    return {"zeros", [conv, &result](const Device& device) {
              check(cudaMemsetAsync(result.data, 0, result.bytes(), device.stream), "clear");
              apply_epilogue(device, conv);
            }};
  }
  const cudnn::Framed framed = frame(conv, settings);
  const cudnn::Problem& p = framed.problem;
  if (!result.data) cudnn::Descriptors{p};  // lets cuDNN refuse a call that is only planned
  const bool reframed = p.input != conv.input || framed.shift != Spatial{};
  const int64_t x_bytes = p.batch * volume(p.input) * p.input_channels * size_of(p.type);
  const int64_t y_bytes = p.batch * volume(p.output) * p.output_channels * size_of(p.type);
  const int64_t w_bytes = conv.w->bytes() / conv.members;
  return {"cudnn", [=](const Device& device) { run(device, conv, framed, settings); },
          p.channels_first ? "kernel, x, y"
          : reframed       ? "kernel, x"
                           : "kernel",
          w_bytes + reframed * x_bytes + p.channels_first * (w_bytes + x_bytes + y_bytes)};
}

const RegisterOp kForward("conv", plan<Direction::kForward>);
const RegisterOp kInputGrad("conv_input_grad", plan<Direction::kInputGrad>);
const RegisterOp kKernelGrad("conv_kernel_grad", plan<Direction::kKernelGrad>);

}  // namespace
}  // namespace jaxops::cuda

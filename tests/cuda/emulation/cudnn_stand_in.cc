#include "tests/cuda/emulation/cudnn_stand_in.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cudnn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "tests/cuda/emulation/tensor_cores.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace emulation {
namespace {

void ok(cudnnStatus_t status) {
  expect(status == CUDNN_STATUS_SUCCESS, "cuDNN refused a descriptor");
}

float as_tf32(float value) {
  const uint32_t word = round_to_tf32(reinterpret_cast<const uint32_t&>(value));
  return reinterpret_cast<const float&>(word);
}

// (N, C, D, H, W), where two-dimensional tensors have one plane.
struct Array {
  cudnnDataType_t type;
  int rank, dims[5], strides[5];

  explicit Array(cudnnTensorDescriptor_t tensor) {
    ok(cudnnGetTensorNdDescriptor(tensor, 5, &type, &rank, dims, strides));
    add_plane();
  }

  explicit Array(cudnnFilterDescriptor_t filter) {
    cudnnTensorFormat_t format;
    ok(cudnnGetFilterNdDescriptor(filter, 5, &type, &format, &rank, dims));
    std::vector<int> order;  // from minor to major
    for (int axis = rank - 1; axis >= 2; --axis) order.push_back(axis);
    order.insert(format == CUDNN_TENSOR_NHWC ? order.begin() : order.end(), 1);
    order.push_back(0);
    int pitch = 1;
    for (int axis : order) {
      strides[axis] = pitch;
      pitch *= dims[axis];
    }
    channels_last = format == CUDNN_TENSOR_NHWC;
    add_plane();
  }

  bool channels_last = false;  // known for filters alone

  void add_plane() {
    expect(rank == 4 || rank == 5, "cuDNN convolves tensors of 4 or 5 dimensions");
    if (rank == 5) return;
    for (int* values : {dims, strides}) {
      std::copy_backward(values + 2, values + 4, values + 5);
      values[2] = 1;
    }
  }

  int64_t size() const { return int64_t(dims[0]) * dims[1] * dims[2] * dims[3] * dims[4]; }

  // Where the value at a row-major index lies in memory.
  int64_t offset(int64_t index) const {
    int64_t offset = 0;
    for (int axis = 4; axis >= 0; index /= dims[axis--])
      offset += index % dims[axis] * strides[axis];
    return offset;
  }

  template <typename Function>
  void with_values(const void* data, Function function) const {
    expect(uintptr_t(data) % 16 == 0, "cuDNN was given a misaligned tensor");
    void* values = const_cast<void*>(data);
    if (type == CUDNN_DATA_FLOAT) return function(static_cast<float*>(values));
    if (type == CUDNN_DATA_DOUBLE) return function(static_cast<double*>(values));
    if (type == CUDNN_DATA_HALF) return function(static_cast<__half*>(values));
    expect(type == CUDNN_DATA_BFLOAT16, "cuDNN was given an unexpected type");
    function(static_cast<__nv_bfloat16*>(values));
  }

  std::vector<double> read(const void* data, bool tf32) const {
    std::vector<double> found(size());
    with_values(data, [&](auto* values) {
      for (int64_t i = 0; i < size(); ++i) {
        const double value = double(values[offset(i)]);
        found[i] = tf32 ? as_tf32(float(value)) : value;
      }
    });
    return found;
  }

  void blend(void* data, const std::vector<double>& sums, const void* alpha,
             const void* beta) const {
    const auto number = [&](const void* factor) -> double {
      return type == CUDNN_DATA_DOUBLE ? *static_cast<const double*>(factor)
                                       : *static_cast<const float*>(factor);
    };
    with_values(data, [&](auto* values) {
      for (int64_t i = 0; i < size(); ++i) {
        auto& value = values[offset(i)];
        value = number(alpha) * sums[i] + (number(beta) ? number(beta) * double(value) : 0);
      }
    });
  }
};

// In the order of their ranking, with numbers that all three directions have. Forward, 4 and 5
// are FFT, and in the gradients they are Winograd. In the input's gradient, 3 is FFT.
struct Algorithm {
  int number;
  bool supported, deterministic;
  size_t workspace;
};
constexpr Algorithm kAlgorithms[] = {{4, true, true, 8192},  {2, false, true, 0},
                                     {5, true, true, 16384}, {3, true, false, 4096},
                                     {1, true, true, 1024},  {0, true, false, 0}};

const Algorithm& algorithm_of(int number) {
  for (const Algorithm& algorithm : kAlgorithms) {
    if (algorithm.number == number && algorithm.supported) return algorithm;
  }
  fault("an unsupported cuDNN algorithm was used");
}

bool is_supported(cudnnFilterDescriptor_t filter) {
  const Array w(filter);
  if (!w.channels_last) return !cudnn.faults.refuse_channels_first;
  return w.type != CUDNN_DATA_DOUBLE && !cudnn.faults.refuse_channels_last;
}

template <typename Performance>
cudnnStatus_t rank(cudnnFilterDescriptor_t w, int wanted, int* count, Performance* found) {
  ++cudnn.rankings;
  *count = std::min<int>(wanted, std::size(kAlgorithms));
  for (int i = 0; i < *count; ++i) {
    const Algorithm& algorithm = kAlgorithms[i];
    found[i] = {
        decltype(found->algo)(algorithm.number),
        algorithm.supported && is_supported(w) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED,
        -1,
        0,
        algorithm.deterministic ? CUDNN_DETERMINISTIC : CUDNN_NON_DETERMINISTIC,
        CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
        {}};
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t measure(int algorithm, size_t* bytes) {
  *bytes = algorithm_of(algorithm).workspace;
  return CUDNN_STATUS_SUCCESS;
}

enum Role { kX, kW, kY };

struct Arguments {
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t x;
  cudnnFilterDescriptor_t w;
  cudnnTensorDescriptor_t y;
  cudnnConvolutionDescriptor_t conv;
  const void* data[3];
  int algorithm;
  void* workspace;
  size_t workspace_bytes;
  const void *alpha, *beta;
};

// Each direction sums the same products x * w * y, for the one that is not given.
cudnnStatus_t convolve(Role result, const Arguments& a) {
  const Array arrays[] = {Array(a.x), Array(a.w), Array(a.y)};
  const auto& [x, w, y] = arrays;
  int rank, groups, pad[3] = {0, 0, 0}, stride[3] = {1, 1, 1}, dilation[3] = {1, 1, 1}, size[5];
  const int skip = 5 - x.rank;
  cudnnConvolutionMode_t mode;
  cudnnDataType_t compute;
  cudnnMathType_t math;
  ok(cudnnGetConvolutionNdDescriptor(a.conv, 3 - skip, &rank, pad + skip, stride + skip,
                                     dilation + skip, &mode, &compute));
  ok(cudnnGetConvolutionGroupCount(a.conv, &groups));
  ok(cudnnGetConvolutionMathType(a.conv, &math));
  ok(cudnnGetConvolutionNdForwardOutputDim(a.conv, a.x, a.w, x.rank, size));
  expect(
      std::equal(size, size + 2, y.dims) && std::equal(size + 2, size + x.rank, y.dims + 2 + skip),
      "y is not the convolution's size");
  expect(a.handle->stream == kStream, "cuDNN is not on XLA's stream");
  expect(x.type == w.type && x.type == y.type &&
             compute == (x.type == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT),
         "cuDNN's types do not go together");
  expect(mode == CUDNN_CROSS_CORRELATION && x.dims[1] == w.dims[1] * groups,
         "not jaxops's convolution");
  expect(math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION, "cuDNN may narrow the data to float16");
  expect(is_supported(a.w), "cuDNN was given a layout that it had refused");
  expect(a.workspace_bytes >= algorithm_of(a.algorithm).workspace,
         "cuDNN's workspace is too small");
  if (a.workspace_bytes) std::memset(a.workspace, 0xff, a.workspace_bytes);
  if (cudnn.faults.failing >> a.algorithm & 1) {
    ++cudnn.failures;
    arrays[result].blend(const_cast<void*>(a.data[result]),
                         std::vector<double>(arrays[result].size(), NAN), a.alpha, a.beta);
    return CUDNN_STATUS_EXECUTION_FAILED;
  }
  cudnn.channels_last = w.channels_last;
  cudnn.algorithm = a.algorithm;
  cudnn.math = math;

  std::vector<double> values[3];
  for (Role role : {kX, kW, kY}) {
    const bool tf32 = x.type == CUDNN_DATA_FLOAT && math != CUDNN_FMA_MATH;
    values[role] = role == result ? std::vector<double>(arrays[role].size())
                                  : arrays[role].read(a.data[role], tf32);
  }
  double *xs = values[kX].data(), *ws = values[kW].data(), *ys = values[kY].data();
  const int64_t inputs = w.dims[1], taps = w.dims[2] * w.dims[3] * w.dims[4];
  const int64_t x_pixels = x.dims[2] * x.dims[3] * x.dims[4],
                y_pixels = y.dims[2] * y.dims[3] * y.dims[4];
  for (int64_t pair = 0; pair < y_pixels * taps; ++pair) {
    int64_t pixel = pair / taps, tap = pair % taps, source = 0, pitch = 1;
    bool inside = true;
    for (int axis = 4; axis >= 2;
         pixel /= y.dims[axis], tap /= w.dims[axis], pitch *= x.dims[axis--]) {
      const int64_t at = pixel % y.dims[axis] * stride[axis - 2] +
                         tap % w.dims[axis] * dilation[axis - 2] - pad[axis - 2];
      inside = inside && 0 <= at && at < x.dims[axis];
      source += at * pitch;
    }
    for (int64_t map = 0; inside && map < int64_t(y.dims[0]) * y.dims[1]; ++map) {
      const int64_t n = map / y.dims[1], o = map % y.dims[1], group = o / (y.dims[1] / groups);
      double* xi = xs + (n * x.dims[1] + group * inputs) * x_pixels + source;
      double* wi = ws + o * inputs * taps + pair % taps;
      double& yi = ys[map * y_pixels + pair / taps];
      for (int64_t c = 0; c < inputs; ++c) {
        if (result == kY) yi += xi[c * x_pixels] * wi[c * taps];
        if (result == kX) xi[c * x_pixels] += yi * wi[c * taps];
        if (result == kW) wi[c * taps] += xi[c * x_pixels] * yi;
      }
    }
  }
  arrays[result].blend(const_cast<void*>(a.data[result]), values[result], a.alpha, a.beta);
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace
}  // namespace emulation

using namespace emulation;
using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Conv = cudnnConvolutionDescriptor_t;

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  ++cudnn.handles;
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t, Tensor, Filter w, Conv, Tensor,
                                                     int wanted, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* found) {
  return rank(w, wanted, count, found);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t, Filter w, Tensor, Conv, Tensor, int wanted, int* count,
    cudnnConvolutionBwdDataAlgoPerf_t* found) {
  return rank(w, wanted, count, found);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t, Tensor, Tensor, Conv, Filter w, int wanted, int* count,
    cudnnConvolutionBwdFilterAlgoPerf_t* found) {
  return rank(w, wanted, count, found);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, Tensor, Filter, Conv, Tensor,
                                                      cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
  return measure(algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t, Filter, Tensor, Conv,
                                                           Tensor,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm,
                                                           size_t* bytes) {
  return measure(algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t, Tensor, Tensor, Conv, Filter, cudnnConvolutionBwdFilterAlgo_t algorithm,
    size_t* bytes) {
  return measure(algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, Tensor x,
                                      const void* xs, Filter w, const void* ws, Conv conv,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                      size_t bytes, const void* beta, Tensor y, void* ys) {
  return convolve(kY,
                  {handle, x, w, y, conv, {xs, ws, ys}, algorithm, workspace, bytes, alpha, beta});
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, Filter w,
                                           const void* ws, Tensor y, const void* ys, Conv conv,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace,
                                           size_t bytes, const void* beta, Tensor x, void* xs) {
  return convolve(kX,
                  {handle, x, w, y, conv, {xs, ws, ys}, algorithm, workspace, bytes, alpha, beta});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, Tensor x,
                                             const void* xs, Tensor y, const void* ys, Conv conv,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* workspace, size_t bytes, const void* beta,
                                             Filter w, void* ws) {
  return convolve(kW,
                  {handle, x, w, y, conv, {xs, ws, ys}, algorithm, workspace, bytes, alpha, beta});
}

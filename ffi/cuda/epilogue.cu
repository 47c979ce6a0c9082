// A convolution's epilogue, and its gradient.
#include "ffi/cuda/epilogue.h"

#include "ffi/cuda/device/activations.cuh"
#include "ffi/cuda/device/column_block.cuh"
#include "ffi/cuda/partial_sums.h"

namespace jaxops::cuda {
namespace {

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    finish(T* y, int64_t size, int64_t rows, int64_t channels, Epilogue<T> epilogue) {
  const int64_t at = global_thread() * N;
  if (at >= size) return;
  const auto sums = load_wide<N>(y + at);
  int64_t member = at;
  const int64_t channel = peel(member, channels);
  peel(member, rows);
  store(y + at, epilogue.apply(sums, member * channels + channel, at));
}

// The call as device code can read it.
struct BiasGradArrays {
  int64_t rows, channels;
  const void *dy, *saved;
  const int32_t* real_rows;
  void* dz;
};

struct BiasGradTiling {
  int columns;
  int64_t tiles, splits;
};

// Asking for only one block at a time lets float64 have all the registers that its slopes need.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 1)
    slope_and_sum(BiasGradArrays call, BiasGradTiling tiling, Activator<Wide<T>> activator,
                  Wide<T>* partials) {
  const ColumnBlock block(tiling.columns);
  int64_t member = blockIdx.x;
  const int64_t channel = (peel(member, tiling.tiles) * block.columns + block.column) * N;
  const int64_t split = peel(member, tiling.splits);
  const int64_t real_rows = call.real_rows ? call.real_rows[member] : call.rows;
  const int64_t rows = channel < call.channels ? call.rows : 0;
  Pack<Wide<T>, N> sum = {};
  for (int64_t row = split * block.slices + block.slice; row < rows;
       row += tiling.splits * block.slices) {
    const int64_t at = (member * call.rows + row) * call.channels + channel;
    Pack<Wide<T>, N> dz = {};
    if (row < real_rows) {
      dz = load_wide<N>(static_cast<const T*>(call.dy) + at);
      if (call.saved)
        dz = activator.gradient(dz, load_wide<N>(static_cast<const T*>(call.saved) + at));
    }
    if (call.dz) store(static_cast<T*>(call.dz) + at, dz);
    sum += dz;
  }
  sum = block.reduce(sum);
  if (block.slice == 0 && channel < call.channels) {
    store(partials + (member * tiling.splits + split) * call.channels + channel, sum);
  }
}

Plan plan_gradient(const Call& ffi_call, const Settings&) {
  const EpilogueGradCall call(ffi_call);
  if (call.members == 0 || call.channels == 0) return nothing_to_do();
  const int64_t lanes = pack_size(call.type);
  const auto data = [](const Tensor* tensor) { return tensor ? tensor->data : nullptr; };
  const BiasGradArrays arrays{call.rows,
                              call.channels,
                              data(call.dy),
                              data(call.saved),
                              static_cast<const int32_t*>(data(call.real_rows)),
                              data(call.dz)};
  const bool packed = call.channels % lanes == 0 && aligned(arrays.dy, arrays.saved, arrays.dz);
  const int64_t packs = packed ? call.channels / lanes : call.channels;
  BiasGradTiling tiling;
  tiling.columns = power_of_two_for(packs, kWarp);
  tiling.tiles = ceil_div(packs, tiling.columns);
  tiling.splits = smaller(call.rows / (4 * kThreads / tiling.columns) + 1,
                          ceil_div(kBlocksToFillGpu, call.members * tiling.tiles));
  const int64_t blocks = call.members * tiling.splits * tiling.tiles;
  const int64_t bytes = call.members * tiling.splits * call.channels * sum_size_of(call.type);
  const auto run = [=](const Device& device) {
    void* partials = device.allocate(bytes);
    with_packs(call.type, packed, [&](auto zero, auto width) {
      using T = decltype(zero);
      constexpr int N = decltype(width)::value;
      launch(device, slope_and_sum<T, N>, column_grid<T, N>(blocks), arrays, tiling,
             call.activation, partials);
    });
    sum_partials(device, call.type, partials, call.dbias->data, call.members, tiling.splits,
                 call.channels);
  };
  return {"columns", run, "", bytes, blocks};
}

const RegisterOp kBackward("epilogue_grad", plan_gradient);

}  // namespace

void apply_epilogue(const Device& device, const ConvOperands& conv) {
  if (!conv.bias && !conv.residual && conv.activation.kind == Activation::kIdentity) return;
  const void* bias = conv.bias ? conv.bias->data : nullptr;
  const void* residual = conv.residual ? conv.residual->data : nullptr;
  const int64_t size = conv.y->shape.elements(), channels = conv.output_channels;
  const bool packed = channels % pack_size(conv.type) == 0 && aligned(conv.y->data, bias, residual);
  with_packs(conv.type, packed, [&](auto zero, auto lanes) {
    using T = decltype(zero);
    launch(device, finish<T, decltype(lanes)::value>, thread_for_each(size / lanes), conv.y->data,
           size, size / channels / conv.members, channels,
           Epilogue<T>{static_cast<const T*>(bias), static_cast<const T*>(residual),
                       Activator<Wide<T>>(conv.activation)});
  });
}

}  // namespace jaxops::cuda

// The four passes of batch and group norm. A block keeps one image's statistics in registers.
#include "ffi/common/calls/norm.h"
#include "ffi/cuda/batch/reduction.cuh"
#include "ffi/cuda/device/activations.cuh"
#include "ffi/cuda/partial_sums.h"

namespace jaxops::cuda {
namespace {

// Each sample is a member here. Its images are runs of rows, and each has one row of statistics.
Batch batch_of(const NormCall& call) {
  const int64_t members = call.members * call.samples;
  require(call.rows <= kMaxExtent, "x has ", call.rows, " rows, more than the CUDA kernels' ",
          kMaxExtent, "; pass implementation='xla'");
  if (!call.is_ragged()) return Batch::dense(members, {1, 1, call.rows}, {1, 1, 1});
  const RaggedSizes counts{
      1, call.images, {nullptr, nullptr, call.real_rows->as<int32_t>()}, {1, 1, kMaxExtent}};
  return Batch::to_points({"x", members, call.rows, call.channels}, counts, call.images);
}

Chunking chunking_of(const Call& raw, const NormCall& call, int least_rows_for_thread = 1) {
  Channels channels = Channels::of(call.channels, call.type);
  for (const auto* tensors : {&raw.operands, &raw.results}) {
    for (const Tensor& tensor : *tensors)
      channels.packed &= tensor.type == DataType::kInt32 || aligned(tensor.data);
  }
  return {batch_of(call), /*of_input=*/true, channels, least_rows_for_thread};
}

// `run(zero of the type, device, chunks)`.
template <typename Run>
Plan plan_pass(const char* kernel, const NormCall& call, const Chunking& chunking,
               int64_t wide_values, Run run) {
  const Batch batch = batch_of(call);
  const auto start = [=, type = call.type](const Device& device) {
    const Chunks chunks(chunking, Images(device, batch), /*of_input=*/true);
    with_float_type(type, [&](auto zero) { run(zero, device, chunks); });
  };
  return {kernel, start, "", batch.workspace_bytes() + wide_values * sum_size_of(call.type),
          chunking.blocks};
}

template <typename W>
struct RoughMean : Results<W, 1> {
  JAXOPS_DEVICE Pack<W, 1> finish(const Pack<W, 1>& sum, int64_t, int32_t pixels) const {
    return {{pixels ? sum[0] / pixels : 0}};
  }
};

// From the sums of the deviations from the rough mean, and of their squares.
template <typename W>
struct Moments : Results<W, 2> {
  JAXOPS_DEVICE Pack<W, 2> finish(const Pack<W, 2>& sums, int64_t at, int32_t pixels) const {
    const W rest = pixels ? sums[0] / pixels : 0, squares = sums[1] - rest * sums[0];
    return {{this->tensors[0][at] + rest, squares < 0 ? 0 : squares}};
  }
};

template <typename T, int N = kPackSize<T>>
__global__ void __launch_bounds__(kThreads)
    sum_deviations(const Chunks chunks, const T* x, const Wide<T>* rough,
                   const Partials<Wide<T>, 2> partials) {
  const Chunk<N> chunk = chunks.mine<N>();
  if (chunk.is_idle()) return;
  Pack<Wide<T>, N> mean = {}, sum = {}, squares = {};
  if (chunk.lanes.count > 0) mean = chunk.lanes.read(rough + chunk.first_in(chunks.other));
  chunk.for_pixels([&](int32_t, int64_t at) {
    const auto apart = chunk.lanes.wide(x + at) - mean;
    sum += apart;
    squares += apart * apart;
  });
  partials.keep(chunk, 0, sum);
  partials.keep(chunk, 1, squares);
}

Plan plan_moments(const Call& raw, const Settings&) {
  const MomentsCall call(raw);
  if (call.mean->bytes() == 0) return nothing_to_do();
  const Chunking chunking = chunking_of(raw, call, kLeastRowsToReduce);
  const auto run = [call](auto zero, const Device& device, const Chunks& chunks) {
    using T = decltype(zero);
    using W = Wide<T>;
    W *mean = call.mean->as<W>(), *squares = call.squares->as<W>();
    reduce_images<Sum>(device, chunks, call.x->as<T>(), RoughMean<W>{{{mean}}});
    const Partials<W, 2> partials(device, chunks);
    launch(device, sum_deviations<T>, column_grid<T, kPackSize<T>>(chunks.blocks), chunks,
           call.x->data, mean, partials);
    finish_reduction(device, chunks, partials, Moments<W>{{{mean, squares}}});
  };
  return plan_pass("reduction", call, chunking, Partials<float, 3>::size(chunking), run);
}

template <typename T>
struct Affine {
  using W = Wide<T>;
  using Values = Pack<W, kPackSize<T>>;

  const T* x;
  const W *mean, *factor, *bias;
  int64_t samples;
  Activator<W> activator;

  explicit Affine(const AffineCall& call)
      : x(call.x->as<T>()),
        mean(call.mean->as<W>()),
        factor(call.factor->as<W>()),
        bias(call.bias->as<W>()),
        samples(call.samples),
        activator(call.activation) {}

  // A chunk's row of a per-channel tensor, which a member's samples share.
  JAXOPS_DEVICE Values read(const W* tensor, const Chunks& chunks,
                            const Chunk<kPackSize<T>>& chunk) const {
    if (chunk.lanes.count <= 0) return {};
    const int64_t row = chunk.member / samples * chunks.side.images + chunk.image;
    return chunk.lanes.read(tensor + row * chunk.pitch + chunk.channel);
  }

  JAXOPS_DEVICE Values saved_at(const Values& z) const {
    return activator.slope_from_output ? activator.value(z) : z;
  }
};

template <typename T, int N = kPackSize<T>>
__global__ void __launch_bounds__(kThreads, 1)
    apply(const Chunks chunks, const Affine<T> a, const T* residual, T* y) {
  const Chunk<N> chunk = chunks.mine<N>();
  if (!chunk.has_work_in(y)) return;
  const auto mean = a.read(a.mean, chunks, chunk), factor = a.read(a.factor, chunks, chunk),
             bias = a.read(a.bias, chunks, chunk);
  chunk.for_pixels([&](int32_t, int64_t at) {
    auto z = (chunk.lanes.wide(a.x + at) - mean) * factor + bias;
    if (residual) z += chunk.lanes.wide(residual + at);
    chunk.lanes.write(y + at, a.activator.value(z));
  });
}

Plan plan_apply(const Call& raw, const Settings&) {
  const BatchNormCall call(raw);
  if (call.y->bytes() == 0) return nothing_to_do();
  const auto run = [call](auto zero, const Device& device, const Chunks& chunks) {
    launch(device, apply<decltype(zero)>, {chunks.blocks}, chunks, call,
           call.residual ? call.residual->data : nullptr, call.y->data);
  };
  return plan_pass("chunks", call, chunking_of(raw, call), 0, run);
}

// `kept` and `dz` are null unless there is a residual.
template <typename T, int N = kPackSize<T>>
__global__ void __launch_bounds__(kThreads, 1)
    sum_slopes(const Chunks chunks, const Affine<T> a, const T* dy, const T* kept, T* dz,
               const Partials<Wide<T>, 2> partials) {
  const Chunk<N> chunk = chunks.mine<N>();
  if (dz) chunk.has_work_in(dz);
  if (chunk.is_idle()) return;
  const auto mean = a.read(a.mean, chunks, chunk), factor = a.read(a.factor, chunks, chunk),
             bias = a.read(a.bias, chunks, chunk);
  Pack<Wide<T>, N> plain = {}, centred = {};
  chunk.for_pixels([&](int32_t, int64_t at) {
    const auto apart = chunk.lanes.wide(a.x + at) - mean, z = apart * factor + bias;
    auto saved = kept ? chunk.lanes.wide(kept + at) : a.saved_at(z);
    if (kept && !a.activator.slope_from_output) saved += z;
    const auto sloped = a.activator.gradient(chunk.lanes.wide(dy + at), saved);
    if (dz) chunk.lanes.write(dz + at, sloped);
    plain += sloped;
    centred += sloped * apart;
  });
  partials.keep(chunk, 0, plain);
  partials.keep(chunk, 1, centred);
}

Plan plan_sums(const Call& raw, const Settings&) {
  const BatchNormSumsCall call(raw);
  if (call.plain_sum->bytes() == 0 && call.x->bytes() == 0) return nothing_to_do();
  const Chunking chunking = chunking_of(raw, call, kLeastRowsToReduce);
  const int64_t by_sample = call.samples == 1 ? 0 : call.samples * call.plain_sum->shape.elements();
  const auto run = [call, by_sample](auto zero, const Device& device, const Chunks& chunks) {
    using T = decltype(zero);
    using W = Wide<T>;
    const Partials<W, 2> partials(device, chunks);
    launch(device, sum_slopes<T>, column_grid<T, kPackSize<T>>(chunks.blocks), chunks, call,
           call.dy->data, call.kept ? call.kept->data : nullptr, call.dz ? call.dz->data : nullptr,
           partials);
    const Results<W, 2> sums{{call.plain_sum->as<W>(), call.centred_sum->as<W>()}};
    if (call.samples == 1) return finish_reduction(device, chunks, partials, sums);
    const Results<W, 2> each{{device.allocate<W>(by_sample), device.allocate<W>(by_sample)}};
    finish_reduction(device, chunks, partials, each);
    for (int which : {0, 1}) {
      sum_partials(device, call.plain_sum->type, each.tensors[which], sums.tensors[which],
                   call.members, call.samples, call.channels);
    }
  };
  return plan_pass("reduction", call, chunking, Partials<float, 2>::size(chunking) + 2 * by_sample,
                   run);
}

// `shifts` and `tilts` are null unless the statistics depend on x.
template <typename T, int N = kPackSize<T>>
__global__ void __launch_bounds__(kThreads, 1)
    gradient(const Chunks chunks, const Affine<T> a, const T* dy, const Wide<T>* shifts,
             const Wide<T>* tilts, T* dx) {
  const Chunk<N> chunk = chunks.mine<N>();
  if (!chunk.has_work_in(dx)) return;
  const auto mean = a.read(a.mean, chunks, chunk), factor = a.read(a.factor, chunks, chunk),
             bias = a.read(a.bias, chunks, chunk);
  Pack<Wide<T>, N> shift = {}, tilt = {};
  if (shifts) shift = a.read(shifts, chunks, chunk), tilt = a.read(tilts, chunks, chunk);
  chunk.for_pixels([&](int32_t, int64_t at) {
    const auto apart = chunk.lanes.wide(a.x + at) - mean;
    auto values =
        a.activator.gradient(chunk.lanes.wide(dy + at), a.saved_at(apart * factor + bias)) * factor;
    if (shifts) values += shift + tilt * apart;
    chunk.lanes.write(dx + at, values);
  });
}

Plan plan_gradient(const Call& raw, const Settings&) {
  const BatchNormGradCall call(raw);
  if (call.dx->bytes() == 0) return nothing_to_do();
  const auto run = [call](auto zero, const Device& device, const Chunks& chunks) {
    launch(device, gradient<decltype(zero)>, {chunks.blocks}, chunks, call, call.dy->data,
           call.coupled ? call.shift->data : nullptr, call.tilt->data, call.dx->data);
  };
  return plan_pass("chunks", call, chunking_of(raw, call), 0, run);
}

const RegisterOp kMoments("batch_norm_moments", plan_moments), kApply("batch_norm", plan_apply);
const RegisterOp kSums("batch_norm_sums", plan_sums), kGradient("batch_norm_grad", plan_gradient);

}  // namespace
}  // namespace jaxops::cuda

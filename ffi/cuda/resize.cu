// Nearest and linear resizing and their transposes, on dense and ragged batches.
#include "ffi/common/resize_axis.h"
#include "ffi/cuda/batch/boxes.cuh"
#include "ffi/cuda/batch/reduction.cuh"

namespace jaxops::cuda {
namespace {

struct Interpolation {
  ResizeMethod method;
  ResizeCall::Alignment alignment;
  bool transposed;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    blend(const Chunks chunks, const Interpolation how, const T* source, T* target) {
  using W = Wide<T>;
  constexpr int N = kPackSize<T>;
  const Chunk<N> chunk = chunks.mine<N>();
  const Place from = chunks.other.place(chunk.member, chunk.image);
  // In registers, these would leave room for few threads.
  ResizeAxis* axes = shared_memory<ResizeAxis>();
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (threadIdx.x > 0) break;
    axes[axis] = {how.method, how.alignment, how.transposed, from.size[axis],
                  chunk.place.size[axis]};
  }
  __syncthreads();
  if (!chunk.has_work_in(target)) return;
  const T* image = source + chunk.first_in(chunks.other);
  chunk.for_pixels([&](int32_t pixel, int64_t at) {
    LongSum<W, N> sum;
    if (from.pixels() > 0) {
      const Position to = chunk.place.position(pixel);
      const Box box(from, [&](int axis) { return axes[axis].span(to[axis]); });
      box.for_pixels(from, [&](int32_t tap, const Position& position) {
        W weight = 1;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis)
          weight *= axes[axis].template weight<W>(position[axis], to[axis]);
        sum += chunk.lanes.wide(image + tap * chunk.pitch) * Pack<W, N>::of(weight);
      });
    }
    chunk.lanes.write(target + at, sum.value());
  });
}

// Resizing from one pixel is how a value is spread over an image, and a whole ragged model does so
// around every norm.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    spread(const Chunks chunks, const T* source, T* target) {
  constexpr int N = kPackSize<T>;
  const Chunk<N> chunk = chunks.mine<N>();
  if (!chunk.has_work_in(target)) return;
  Pack<T, N> value = {};
  if (chunks.other.place(chunk.member, chunk.image).pixels() > 0) {
    value = chunk.lanes.read(source + chunk.first_in(chunks.other));
  }
  chunk.for_pixels([&](int32_t, int64_t at) { chunk.lanes.write(target + at, value); });
}

bool is_from_points(const ResizeCall& call) {
  if (!call.ragged) return volume(call.dense.input) == 1;
  const int64_t* most = call.ragged->input_sizes.max_size;
  return most[0] <= 1 && most[1] <= 1 && most[2] <= 1;
}

template <bool kTransposed>
Plan plan(const Call& raw, const Settings&) {
  const ResizeCall call(raw, kTransposed);
  if (call.target().bytes() == 0) return nothing_to_do();
  const auto& ragged = call.ragged;
  const Batch batch =
      ragged ? Batch::of(ragged->input, ragged->input_sizes, ragged->output, ragged->output_sizes)
             : Batch::dense(call.dense.images, call.dense.input, call.dense.output);
  const bool from_points = is_from_points(call);
  if (from_points && kTransposed) return plan_reduction<Sum>(batch, call);
  const Chunking chunking(
      batch, kTransposed,
      Channels::of(call.x->shape.dim(-1), call.type, call.x->data, call.y->data));
  const auto run = [=](const Device& device) {
    const Chunks chunks(chunking, Images(device, batch), kTransposed);
    void *source = call.source().data, *target = call.target().data;
    with_float_type(call.type, [&](auto zero) {
      using T = decltype(zero);
      if (from_points) return launch(device, spread<T>, {chunks.blocks}, chunks, source, target);
      launch(device, blend<T>, {chunks.blocks, kThreads, 3 * sizeof(ResizeAxis)}, chunks,
             Interpolation{call.method, call.alignment, kTransposed}, source, target);
    });
  };
  return {from_points ? "spread" : "gather", run, "", batch.workspace_bytes(), chunking.blocks};
}

const RegisterOp kForward("resize", plan<false>), kGradient("resize_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cuda

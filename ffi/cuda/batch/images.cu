#include "ffi/cuda/batch/images.cuh"

namespace jaxops::cuda {
namespace {

constexpr int64_t kTooMany = kMaxExtent + 1;

// A number of rows on each side. A size that breaks a bound counts as more than any capacity.
struct Rows {
  int64_t input, output;
};

JAXOPS_DEVICE Rows operator+(const Rows& a, const Rows& b) {
  return {smaller(a.input + b.input, kTooMany), smaller(a.output + b.output, kTooMany)};
}

struct Measured {
  Place input, output;
  Rows rows;
};

JAXOPS_DEVICE Measured measure(const Batch& batch, int64_t image) {
  Measured found = {{}, {}, {1, 1}};
  bool fits = true;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t input = batch.input.size(axis, image);
    const int64_t output =
        batch.windowed ? batch.axes[axis].output_size(input) : batch.output.size(axis, image);
    fits = fits && 0 <= input && input <= batch.input.max_size[axis] && 0 <= output &&
           output <= batch.output.max_size[axis];
    if (!fits) continue;
    found.input.size[axis] = int32_t(input);
    found.output.size[axis] = int32_t(output);
    found.rows = {smaller(found.rows.input * input, kTooMany),
                  smaller(found.rows.output * output, kTooMany)};
  }
  if (!fits) found.rows = {kTooMany, kTooMany};
  return found;
}

// A block for each member.
__global__ void __launch_bounds__(kThreads)
    place_images(const Batch batch, Place* inputs, Place* outputs, int32_t* broken) {
  const int64_t images = batch.input.images, first = blockIdx.x * images;
  inputs += first + blockIdx.x, outputs += first + blockIdx.x;
  const auto fits = [&](const Rows& rows) {
    return rows.input <= batch.input_capacity && rows.output <= batch.output_capacity;
  };
  const Rows whole = running_totals<Rows>(
      images, [&](int64_t i) { return measure(batch, first + i).rows; },
      [&](int64_t i, const Rows& before, const Rows& all) {
        Measured image = measure(batch, first + i);
        image.input.start = int32_t(before.input), image.output.start = int32_t(before.output);
        if (!fits(all)) image = {};
        inputs[i] = image.input, outputs[i] = image.output;
      });
  if (threadIdx.x > 0) return;
  const Rows real = fits(whole) ? whole : Rows{};
  inputs[images] = {int32_t(real.input), {1, 1, int32_t(batch.input_capacity - real.input)}};
  outputs[images] = {int32_t(real.output), {1, 1, int32_t(batch.output_capacity - real.output)}};
  broken[blockIdx.x] = !fits(whole);
}

Place whole_member(const Spatial& size) {
  const int64_t pixels = checked_product(size[0], size[1], size[2]);
  require(pixels <= kMaxExtent, "one image has ", pixels, " pixels, more than the CUDA kernels' ",
          kMaxExtent, "; pass implementation='xla'");
  return {0, {int32_t(size[0]), int32_t(size[1]), int32_t(size[2])}};
}

constexpr RaggedSizes kUnbounded{3, 0, {}, {kMaxExtent, kMaxExtent, kMaxExtent}};

}  // namespace

Batch Batch::dense(int64_t images, const Spatial& input, const Spatial& output) {
  const Place from = whole_member(input), to = whole_member(output);
  Batch batch{images, volume(input), volume(output)};
  batch.ragged = false;
  batch.dense_input = from;
  batch.dense_output = to;
  return batch;
}

Batch Batch::of(const RaggedShape& input, const RaggedSizes& input_sizes, const RaggedShape& output,
                const RaggedSizes& output_sizes) {
  Batch batch{input.members, input.capacity, output.capacity};
  batch.input = input_sizes;
  batch.output = output_sizes;
  return batch;
}

Batch Batch::of(const RaggedWindow& window) {
  Batch batch = of(window.input, window, window.output, kUnbounded);
  batch.windowed = true;
  for (int axis = 0; axis < 3; ++axis) batch.axes[axis] = window.axes[axis];
  return batch;
}

Batch Batch::to_points(const RaggedShape& input, const RaggedSizes& sizes,
                       int64_t output_capacity) {
  return of(input, sizes, {"the output", input.members, output_capacity, input.channels},
            kUnbounded);
}

int64_t Batch::workspace_bytes() const {
  return ragged ? checked_product(members, 2 * (input.images + 1) * sizeof(Place) + 4) : 0;
}

Images::Images(const Device& device, const Batch& batch)
    : input{nullptr, batch.dense_input, 1, batch.input_capacity},
      output{nullptr, batch.dense_output, 1, batch.output_capacity},
      members(batch.members),
      broken(nullptr) {
  if (!batch.ragged) return;
  input.images = output.images = batch.input.images;
  Place* inputs = device.allocate<Place>(members * (input.images + 1));
  Place* outputs = device.allocate<Place>(members * (input.images + 1));
  int32_t* flags = device.allocate<int32_t>(members);
  launch(device, place_images, {members, kThreads, kThreads * sizeof(Rows)}, batch, inputs, outputs,
         flags);
  input.places = inputs, output.places = outputs, broken = flags;
}

}  // namespace jaxops::cuda

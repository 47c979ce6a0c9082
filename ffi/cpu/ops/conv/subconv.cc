#include "ffi/cpu/ops/conv/subconv.h"

#include <numeric>

#include "ffi/cpu/runtime/clear.h"

namespace jaxops::cpu {
namespace {

// Taps this far apart fall in the same phase.
int64_t tap_period(const Layer& layer, int axis) {
  return layer.strides[axis] / std::gcd(layer.strides[axis], layer.dilation[axis]);
}

}  // namespace

Pass::Pass(const Layer& layer, const Images& images, const Spatial& first_tap)
    : taps(layer.window),
      tap_step(layer.dilation),
      source_step(layer.strides),
      target_step{1, 1, 1},
      layer_(layer),
      images_(images),
      kernel_first_{},
      kernel_step_{1, 1, 1} {
  if (!layer.backward()) return;
  std::swap(source_step, target_step);
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t period = tap_period(layer, axis);
    taps[axis] = ceil_div(layer.window[axis] - first_tap[axis], period);
    tap_step[axis] = layer.dilation[axis] * period / layer.strides[axis];
    kernel_first_[axis] = first_tap[axis] + (taps[axis] - 1) * period;
    kernel_step_[axis] = -period;
  }
}

Pass Pass::plane(const Spatial& first_tap) const {
  Pass plane = *this;
  for (int axis = 0; axis < 3; ++axis) {
    plane.taps[axis] = axis == 0 ? 1 : ceil_div(taps[axis] - first_tap[axis], source_step[axis]);
    plane.tap_step[axis] *= source_step[axis];
    plane.source_shift_[axis] = first_tap[axis] * tap_step[axis];
    plane.kernel_first_[axis] += first_tap[axis] * kernel_step_[axis];
    plane.kernel_step_[axis] *= source_step[axis];
  }
  return plane;
}

View Pass::view(const Image& image) const {
  const Spatial& padding = image.low_padding;
  if (!layer_.backward()) {
    return {image.output,      image.input, {-padding[0], -padding[1], -padding[2]},
            image.output,      {},          image.input_start,
            image.output_start};
  }
  View view{{}, image.output, {}, image.input, {}, image.output_start, image.input_start};
  for (int axis = 0; axis < 3; ++axis) {
    // The input that output 0 reaches through this pass's first tap.
    const int64_t reach = kernel_first_[axis] * layer_.dilation[axis] - padding[axis];
    const int64_t stride = layer_.strides[axis];
    view.source_origin[axis] = stride == 1 ? -reach : -floor_div(reach, stride);
    view.target_origin[axis] = reach + view.source_origin[axis] * stride;
    const int64_t room = not_negative(image.input[axis] - view.target_origin[axis]);
    view.count[axis] = stride == 1 ? room : ceil_div(room, stride);
  }
  return view;
}

int64_t Pass::kernel_tap(int64_t tap) const {
  const Spatial at = tap_at(tap);
  int64_t index = 0;
  for (int axis = 0; axis < 3; ++axis) {
    index = index * layer_.window[axis] + kernel_first_[axis] + at[axis] * kernel_step_[axis];
  }
  return index;
}

double Pass::real_share(int axis) const {
  constexpr int64_t kSamples = 16;
  const View first = view(0);
  const int64_t samples = std::min(taps[axis], kSamples), count = first.count[axis];
  int64_t real = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t origin = first.source_origin[axis] + i * taps[axis] / samples * tap_step[axis];
    real += within(origin, source_step[axis], count, first.source_size[axis]).size();
  }
  return double(real) / double(samples * count);
}

Grid Pass::positions() const {
  return Grid(images_, [&](const Image& image) { return view(image).count; });
}

void Pass::find_runs(const Grid& positions, Range range, std::vector<Run>& runs) const {
  runs.clear();
  int64_t viewed = -1;
  Run run{};
  positions.for_runs(range, [&](int64_t image, const Spatial& at, int64_t length) {
    if (image != viewed) run.view = view(viewed = image);
    run.source = source_position(run.view, at);
    run.target = target_pixel(run.view, at);
    run.length = length;
    runs.push_back(run);
  });
}

Spatial count_phases(const Layer& layer) {
  Spatial phases{1, 1, 1};
  for (int axis = 0; axis < 3 && layer.backward(); ++axis) {
    phases[axis] = std::min(layer.window[axis], tap_period(layer, axis));
  }
  return phases;
}

Estimate sum_over_passes(const Layer& layer,
                         const std::function<Estimate(const Pass&, const Spatial&)>& estimate) {
  Estimate total;
  const Images images = layer.typical_images();
  const Spatial phases = count_phases(layer);
  // Along an axis, the first few phases have one tap more than the others.
  for (int corner = 0; corner < 8; ++corner) {
    Spatial first_tap;
    double copies = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t longer = layer.window[axis] % phases[axis];
      first_tap[axis] = corner >> axis & 1 ? 0 : longer;
      copies *= double(corner >> axis & 1 ? longer : phases[axis] - longer);
    }
    if (copies == 0) continue;
    const Pass pass(layer, images, first_tap);
    const Spatial count = pass.view(0).count;
    if (volume(count) == 0) continue;
    const Estimate one = estimate(pass, count);
    total.work.add(one.work, copies);
    total.work.add(Cost::kPass, copies);
    total.workspace_bytes = std::max(total.workspace_bytes, one.workspace_bytes);
    total.work_items = std::max(total.work_items, one.work_items);
  }
  return total;
}

template <typename T>
void for_passes(const Problem<T>& problem, const Workers& workers,
                const std::function<void(const std::vector<Pass>&)>& run) {
  const Layer& layer = problem.layer;
  const Spatial phases = count_phases(layer);
  if (layer.backward() && phases != layer.strides) {
    clear(problem.x, problem.images.input_pixels() * layer.input_channels * sizeof(T), workers);
  }
  constexpr size_t kAtOnce = 16;
  std::vector<Pass> passes;
  for (int64_t phase = 0; phase < volume(phases); ++phase) {
    passes.emplace_back(
        layer, problem.images,
        Spatial{phase / phases[2] / phases[1], phase / phases[2] % phases[1], phase % phases[2]});
    if (passes.size() < kAtOnce && phase + 1 < volume(phases)) continue;
    run(passes);
    passes.clear();
  }
}

template void for_passes(const Problem<float>&, const Workers&,
                         const std::function<void(const std::vector<Pass>&)>&);
template void for_passes(const Problem<double>&, const Workers&,
                         const std::function<void(const std::vector<Pass>&)>&);

}  // namespace jaxops::cpu

// Index arithmetic of sub-convolutions, and the loops that run or estimate all of a layer's.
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

Subconv::Subconv(const Layer& layer, const ImageList& images, const Spatial& first_tap)
    : taps(layer.window),
      tap_step(layer.dilation),
      source_step(layer.strides),
      target_step{1, 1, 1},
      layer_(layer),
      images_(images),
      kernel_first_{},
      kernel_step_{1, 1, 1} {
  if (!layer.is_input_grad()) return;
  std::swap(source_step, target_step);
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t period = tap_period(layer, axis);
    taps[axis] = ceil_div(layer.window[axis] - first_tap[axis], period);
    tap_step[axis] = layer.dilation[axis] * period / layer.strides[axis];
    kernel_first_[axis] = first_tap[axis] + (taps[axis] - 1) * period;
    kernel_step_[axis] = -period;
  }
}

Subconv Subconv::subkernel(const Spatial& first_tap) const {
  Subconv subkernel = *this;
  for (int axis = 0; axis < 3; ++axis) {
    subkernel.taps[axis] =
        axis == 0 ? 1 : ceil_div(taps[axis] - first_tap[axis], source_step[axis]);
    subkernel.tap_step[axis] *= source_step[axis];
    subkernel.source_shift_[axis] = first_tap[axis] * tap_step[axis];
    subkernel.kernel_first_[axis] += first_tap[axis] * kernel_step_[axis];
    subkernel.kernel_step_[axis] *= source_step[axis];
  }
  return subkernel;
}

SubconvView Subconv::view(const Image& image) const {
  const Spatial& padding = image.low_padding;
  if (!layer_.is_input_grad()) {
    return {image.output,      image.input, {-padding[0], -padding[1], -padding[2]},
            image.output,      {},          image.input_start,
            image.output_start};
  }
  SubconvView view{{}, image.output, {}, image.input, {}, image.output_start, image.input_start};
  for (int axis = 0; axis < 3; ++axis) {
    // The input that output 0 reaches through this sub-convolution's first tap.
    const int64_t reach = kernel_first_[axis] * layer_.dilation[axis] - padding[axis];
    const int64_t stride = layer_.strides[axis];
    view.source_origin[axis] = stride == 1 ? -reach : -floor_div(reach, stride);
    view.target_origin[axis] = reach + view.source_origin[axis] * stride;
    const int64_t room = not_negative(image.input[axis] - view.target_origin[axis]);
    view.count[axis] = stride == 1 ? room : ceil_div(room, stride);
  }
  return view;
}

int64_t Subconv::kernel_tap(int64_t tap) const {
  const Spatial at = tap_at(tap);
  int64_t index = 0;
  for (int axis = 0; axis < 3; ++axis) {
    index = index * layer_.window[axis] + kernel_first_[axis] + at[axis] * kernel_step_[axis];
  }
  return index;
}

double Subconv::valid_fraction(int axis) const {
  constexpr int64_t kSamples = 16;
  const SubconvView first = view(0);
  const int64_t samples = std::min(taps[axis], kSamples), count = first.count[axis];
  int64_t valid = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t origin = first.source_origin[axis] + i * taps[axis] / samples * tap_step[axis];
    valid += within(origin, source_step[axis], count, first.source_size[axis]).size();
  }
  return double(valid) / double(samples * count);
}

PositionGrid Subconv::positions() const {
  return PositionGrid(images_, [&](const Image& image) { return view(image).count; });
}

void Subconv::find_runs(const PositionGrid& positions, Range range,
                        std::vector<PixelRun>& runs) const {
  runs.clear();
  int64_t viewed = -1;
  PixelRun run{};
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
  for (int axis = 0; axis < 3 && layer.is_input_grad(); ++axis) {
    phases[axis] = std::min(layer.window[axis], tap_period(layer, axis));
  }
  return phases;
}

Estimate sum_over_subconvs(
    const Layer& layer, const std::function<Estimate(const Subconv&, const Spatial&)>& estimate) {
  Estimate total;
  const ImageList images = layer.typical_images();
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
    const Subconv subconv(layer, images, first_tap);
    const Spatial count = subconv.view(0).count;
    if (volume(count) == 0) continue;
    const Estimate one = estimate(subconv, count);
    total.work.add(one.work, copies);
    total.work.add(Cost::kPass, copies);
    total.workspace_bytes = std::max(total.workspace_bytes, one.workspace_bytes);
    total.work_items = std::max(total.work_items, one.work_items);
  }
  return total;
}

template <typename T>
void for_subconvs(const ConvProblem<T>& problem, const Workers& workers,
                  const std::function<void(const std::vector<Subconv>&)>& run) {
  const Layer& layer = problem.layer;
  const Spatial phases = count_phases(layer);
  if (layer.is_input_grad() && phases != layer.strides) {
    clear(problem.x, problem.images.input_pixels() * layer.input_channels, workers);
  }
  constexpr size_t kAtOnce = 16;
  std::vector<Subconv> subconvs;
  for (int64_t phase = 0; phase < volume(phases); ++phase) {
    subconvs.emplace_back(
        layer, problem.images,
        Spatial{phase / phases[2] / phases[1], phase / phases[2] % phases[1], phase % phases[2]});
    if (subconvs.size() < kAtOnce && phase + 1 < volume(phases)) continue;
    run(subconvs);
    subconvs.clear();
  }
}

template void for_subconvs(const ConvProblem<float>&, const Workers&,
                           const std::function<void(const std::vector<Subconv>&)>&);
template void for_subconvs(const ConvProblem<double>&, const Workers&,
                           const std::function<void(const std::vector<Subconv>&)>&);

}  // namespace jaxops::cpu

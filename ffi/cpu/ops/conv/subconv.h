// Sub-convolutions: the plain cross-correlations that a layer is computed as. The forward pass is
// one. The input gradient has one for each phase of the strides, with the kernel flipped: input i
// meets only the taps k with k * dilation = i + padding (mod stride), so the inputs of one residue
// share their taps, and no inserted zero is ever multiplied.
#pragma once

#include <functional>

#include "ffi/cpu/batch/grid.h"
#include "ffi/cpu/gemm/prefetcher.h"
#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// One image, as a sub-convolution sees it. Position p of `count` writes target_origin + p *
// target_step, and its tap t reads source_origin + p * source_step + t * tap_step.
struct SubconvView {
  Spatial count, source_size, source_origin, target_size, target_origin;
  int64_t source_start, target_start;

  // The pixel at the start of a source line, or -1 if the line is padding.
  int64_t source_line(int64_t depth, int64_t row) const {
    if (!inside(depth, source_size[0]) || !inside(row, source_size[1])) return -1;
    return source_start + (depth * source_size[1] + row) * source_size[2];
  }
};

// Consecutive positions along the last axis of one image.
struct PixelRun {
  SubconvView view;
  Spatial source;  // where the first position's first tap reads
  int64_t target;  // the first position's pixel
  int64_t length;
};

class Subconv {
 public:
  Spatial taps, tap_step, source_step, target_step;

  // `first_tap` names the input gradient's phase.
  Subconv(const Layer& layer, const ImageList& images, const Spatial& first_tap = {});

  // One polyphase component: the taps at one depth that lie whole strides from `first_tap`. They
  // read a subsampled source as a window at stride 1 would.
  Subconv subkernel(const Spatial& first_tap) const;

  SubconvView view(const Image& image) const;
  SubconvView view(int64_t image) const { return view(images_[image]); }

  Spatial tap_at(int64_t tap) const {
    return {tap / taps[2] / taps[1], tap / taps[2] % taps[1], tap % taps[2]};
  }
  Spatial last_tap() const { return {taps[0] - 1, taps[1] - 1, taps[2] - 1}; }
  // The index in the whole kernel of one of this sub-convolution's taps.
  int64_t kernel_tap(int64_t tap) const;

  // Where a position's first tap reads, and where the position writes.
  Spatial source_position(const SubconvView& view, const Spatial& at) const {
    Spatial position;
    for (int axis = 0; axis < 3; ++axis) {
      position[axis] =
          view.source_origin[axis] + source_shift_[axis] + at[axis] * source_step[axis];
    }
    return position;
  }
  int64_t target_pixel(const SubconvView& view, const Spatial& at) const {
    int64_t pixel = 0;
    for (int axis = 0; axis < 3; ++axis) {
      pixel =
          pixel * view.target_size[axis] + view.target_origin[axis] + at[axis] * target_step[axis];
    }
    return view.target_start + pixel;
  }

  // The grid of all positions.
  PositionGrid positions() const;
  // Replaces `runs` with those of a range of that grid.
  void find_runs(const PositionGrid& positions, Range range, std::vector<PixelRun>& runs) const;

  // Up to `length` positions of a run, from its position `first` on.
  PixelRun sub_run(PixelRun run, int64_t first, int64_t length) const {
    run.source[2] += first * source_step[2];
    run.target += first * target_step[2];
    run.length = std::min(length, run.length - first);
    return run;
  }

  // Queues prefetches of the source that `lines` lines from this run on are the first to read,
  // through taps up to `last_tap`.
  template <typename T>
  void prefetch_source(Prefetcher& prefetcher, Stored<T> source, Range channels,
                       const PixelRun& run, const Spatial& last_tap, int64_t lines = 1) const {
    const auto last = [&](int axis) { return run.source[axis] + last_tap[axis] * tap_step[axis]; };
    const int64_t width = layer_.source_channels(), first = not_negative(run.source[2]);
    const int64_t end =
        std::min(last(2) + (run.length - 1) * source_step[2] + 1, run.view.source_size[2]);
    const int64_t bottom = last(1) + (lines - 1) * source_step[1];
    const int64_t fresh = lines * std::min(source_step[1], last_tap[1] + 1);
    for (int64_t row = bottom - fresh + 1; row <= bottom && first < end; ++row) {
      const int64_t line = run.view.source_line(last(0), row);
      if (line < 0) continue;
      prefetcher.add(source + (line + first) * width + channels.begin, channels.size(), end - first,
                     width);
    }
  }

  template <typename T>
  void prefetch_target(Prefetcher& prefetcher, Stored<T> target, Range channels,
                       const PixelRun& run) const {
    const int64_t width = layer_.target_channels();
    prefetcher.add(target + run.target * width + channels.begin, channels.size(), run.length,
                   target_step[2] * width);
  }

  // For estimates: the fraction of the first image's taps along an axis that do not read padding.
  double valid_fraction(int axis) const;

  // Whether position n of the whole batch writes target pixel n.
  bool has_contiguous_target() const { return target_step == Spatial{1, 1, 1}; }

 private:
  const Layer& layer_;
  const ImageList& images_;
  Spatial kernel_first_, kernel_step_;
  Spatial source_shift_{};  // of a subkernel, which shares its parent's views
};

// The input gradient's phases along each axis; 1 in the other directions.
Spatial count_phases(const Layer& layer);

// Sums `estimate(subconv, count)` over the sub-convolutions, on typical images of `count`
// positions.
Estimate sum_over_subconvs(const Layer& layer,
                           const std::function<Estimate(const Subconv&, const Spatial&)>& estimate);

// Runs the sub-convolutions a few at a time. Zeroes the target first if they do not cover it.
template <typename T>
void for_subconvs(const ConvProblem<T>& problem, const Workers& workers,
                  const std::function<void(const std::vector<Subconv>&)>& run);

}  // namespace jaxops::cpu

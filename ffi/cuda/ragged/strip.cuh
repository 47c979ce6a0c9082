// Lets a ragged convolution load its input once for all the taps along the width.
//
// Where a line of the output is as wide as its input's, the next tap along the width reads what
// the next slot did. A tile then fetches one strip of rows, a little longer than itself, for all
// of those taps. A tap that falls off the end of its own line is masked.
#pragma once

#include "ffi/cuda/ragged/index.cuh"

namespace jaxops::cuda {

struct Strip {
  int taps = 1;         // that share it; 1 if each fetches its own rows
  int extra_rows = 0;   // beyond the tile's own
  int rows_before = 0;  // how many of those come first
  int lead = 0;         // from the column under the first tap to the slot's own
  int move = 0;

  static Strip of(const IndexPlan& plan, int most_extra_rows) {
    const WindowAxis& axis = plan.window.axes[2];
    const int64_t reach = axis.extent() - 1, low = axis.low_padding(1);
    const bool keeps_width = axis.padding != Padding::kExplicit || axis.low + axis.high == reach;
    if (axis.stride != 1 || !keeps_width || low < 0 || low > reach || reach > most_extra_rows ||
        axis.taps == 1) {
      return {};
    }
    const int sign = plan.transposed ? -1 : 1;
    return {int(axis.taps), int(reach), int(plan.transposed ? reach - low : low), sign * int(low),
            sign * int(axis.dilation)};
  }

  // The anchor for a row of the strip that serves the slots from `first` on. It is empty outside
  // the slots from `begin` to `end`.
  JAXOPS_DEVICE Anchor anchor(const Anchor* anchors, int64_t first, int row, int64_t begin,
                              int64_t end) const {
    const int64_t slot = first - rows_before + row;
    Anchor found = {};
    if (begin <= slot && slot < end) found = anchors[slot];
    found.at[2] += lead;
    return found;
  }

  // Where in the strip the first slot finds a tap's row.
  JAXOPS_DEVICE int shift(int tap) const { return rows_before + tap * move - lead; }

  // A bit for each tap that stays within the slot's line.
  JAXOPS_DEVICE uint32_t mask(const Anchor& anchor) const {
    if (taps == 1) return ~0u;
    uint32_t bits = 0;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      bits |= uint32_t(anchor.at[2] + tap * move < anchor.size[2]) << tap;
    }
    return bits;
  }
};

}  // namespace jaxops::cuda

// Divides score matrices among the workers. A slice is one matrix, and is walked in blocks.
#pragma once

#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {

// The slices of a group add to the same result, and so may the blocks of a slice. Each part of them
// then needs its own copy of that result, so they are cut only as far as the workers need.
struct ScoreItems {
  struct Item {
    Range slices;
    // It takes every `block_parts`th block from `block_part` on, which evens out a causal mask.
    int64_t slice_part, block_part;
  };

  int64_t groups, group_size, slice_parts, block_parts;

  // `like_largest` is the work of all groups as a multiple of the largest one's.
  ScoreItems(int64_t groups, int64_t like_largest, int64_t group_size, int64_t blocks,
             bool sums_blocks, int64_t workers)
      : groups(groups), group_size(group_size) {
    constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
    constexpr int64_t kBlocksPerPacking = 4, kMostCopies = 16;
    like_largest = std::max<int64_t>(like_largest, 1);
    slice_parts = count_parts(group_size, kNever, like_largest, workers);
    block_parts = count_parts(sums_blocks ? std::min(blocks, kMostCopies) : blocks,
                              sums_blocks || workers == 1 ? kNever : kBlocksPerPacking,
                              like_largest * slice_parts, workers);
  }

  int64_t count() const { return groups * slice_parts * block_parts; }

  Item operator[](int64_t index) const {
    FlatIndex flat{index};
    const int64_t block_part = flat.next_coordinate(block_parts);
    const int64_t slice_part = flat.next_coordinate(slice_parts);
    return {Range{0, group_size}.part(slice_part, slice_parts).shifted(flat.rest * group_size),
            slice_part, block_part};
  }
};

}  // namespace jaxops::cpu

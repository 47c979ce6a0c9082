// Cache blocking: splits a convolution's matrix product into work items. Its rows are output pixels
// or Winograd tiles.
#pragma once

#include <algorithm>

#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// Whether this many vectors are too many to stay in L2.
inline bool exceeds_l2(const Layer& layer, double vectors) {
  return vectors * kVectorBytes > double(layer.machine.caches.l2) / 2;
}

// The channels from `within.begin` of the first group to `within.end` of the last, where each group
// has `size` channels.
inline Range channels_of(Range groups, int64_t size, Range within) {
  return {groups.begin * size + within.begin, (groups.end - 1) * size + within.end};
}

// The kernel gradient's sums start afresh after this many blocks of rows, so that their rounding
// error hardly grows with the batch.
inline constexpr int64_t kBlocksPerSum = 256;

struct BlockLimits {
  int64_t rows;      // in a block, when there are many
  int64_t few_rows;  // up to here all rows make one block
  int64_t groups, targets;
  bool may_share = true;  // whether the whole packed kernel may be held at once
};

// For the forward pass and the input gradient. With many rows, the kernel is packed once and
// shared. With few, that would cost as much as the product, so each item takes all rows and
// packs its own columns of the kernel, a block at a time, without leaving the cache.
template <typename T>
struct TargetBlocking {
  Split rows, groups, targets;
  bool may_share;

  TargetBlocking(const Layer& layer, int64_t row_count, const BlockLimits& limits, int64_t workers)
      : rows(Split::at_most(row_count, row_count <= limits.few_rows ? limits.few_rows : limits.rows,
                            kTileRows)),
        groups(Split::at_most(layer.groups, limits.groups)),
        targets(Split::at_most(layer.group_targets(), limits.targets, kPanel<T>)),
        may_share(limits.may_share) {
    const int64_t finest = layer.packed || layer.in_panels ? kPanel<T> : kLanes<T>;
    // Narrower tiles are slower, so panels are split only if workers would otherwise be idle.
    for (const int64_t row_parts = rows.parts;; targets.multiple /= 2, rows.parts = row_parts) {
      if (rows.parts > 1) rows.balance(columns(), workers);
      groups.balance(rows.parts * targets.parts, workers);
      // Parts of unequal width balance well only if there are many.
      if (targets.multiple < kPanel<T> || targets.size % kPanel<T> == 0 ||
          targets.size > 4 * kPanel<T>) {
        targets.balance(rows.parts * groups.parts, workers);
      }
      if (!is_balanced(items(), workers)) rows.parts = row_parts;
      rows.balance(columns(), workers);
      if (is_balanced(items(), workers) || targets.multiple == finest) return;
    }
  }

  int64_t columns() const { return groups.parts * targets.parts; }
  int64_t items() const { return rows.parts * columns(); }
  bool shares_kernel() const { return may_share && rows.parts > 2; }

  struct WorkItem {
    Range rows, groups;
    int64_t target_part;
  };
  WorkItem operator[](int64_t item) const {
    return {rows[item / columns()], groups[item % columns() / targets.parts], item % targets.parts};
  }
};

}  // namespace jaxops::cpu

// Interprets a fused loop's program on one tile after another. A tile is contiguous: a few whole
// rows, or a part of a long one. Broadcast operands are expanded to match it, so that every step is
// a plain loop over arrays of one size.
#pragma once

#include <vector>

#include "ffi/common/calls/fused_loop.h"
#include "ffi/cpu/ops/fused_loop/steps.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu {

// What all workers share: the passes, and the tile's shape.
struct TileLayout {
  TileSchedule schedule;
  int64_t rows, columns;  // of a tile
  int64_t block_columns;  // the most that one work item covers

  TileLayout(const FusedLoopCall& loop, int64_t l1_bytes);

  // The values in a tile, and in a tile's rows across a block. Both are whole cache lines,
  // and a tile has one to spare.
  int64_t size() const { return round_up(rows * columns, 16) + 16; }
  int64_t span() const { return round_up(rows * block_columns, 16); }
  int64_t scratch_size(const FusedLoopCall& loop) const;
};

// Runs the program for one worker, and owns that worker's scratch.
class TileRunner {
 public:
  TileRunner(const FusedLoopCall& loop, const TileLayout& layout);

  // `targets` has where each result's slice starts. Sums cover only these rows and columns.
  void run(int64_t slice, Range rows, Range columns, const Stored<float>* targets);

 private:
  struct LoopTile {
    int64_t row, column, rows, columns;
    int64_t offset, within;  // from the slice's start, and from the block's first column

    int64_t size() const { return rows * columns; }
  };

  float* scratch_of(int place) const { return scratch_.data() + place * layout_.size(); }
  void begin_block(int64_t slice, Range columns);
  void place_operands(const LoopTile& tile);
  void place_results(const LoopTile& tile, const Stored<float>* targets);
  void finish(const LoopTile& tile, const Stored<float>* targets);
  void flush_sums(int64_t columns);
  void write_sums(Range columns, const Stored<float>* targets);

  const FusedLoopCall& loop_;
  const TileLayout& layout_;
  ScratchBuffer<float> scratch_;
  ScratchBuffer<double> totals_;        // (results, block_columns)
  std::vector<Stored<float>> sources_;  // each operand's slice
  std::vector<float*> places_;
  std::vector<const void*> broadcast_from_;  // what each broadcast operand's copy now holds
  std::vector<float*> broadcasts_, sums_;    // by operand and by result, `span` long or null
  std::vector<bool> waits_;  // by result: it overwrites an operand that a later step reads
  int64_t whole_passes_ = 0;
  TilePrefetcher prefetcher_;
};

}  // namespace jaxops::cpu

// Runs a score loop's program on a block of scores, a few rows at a time.
#pragma once

#include "ffi/common/calls/score_loop.h"
#include "ffi/cpu/ops/attention/intervals.h"
#include "ffi/cpu/ops/attention/products.h"
#include "ffi/cpu/ops/fused_loop/steps.h"

namespace jaxops::cpu {

// What all workers share.
struct ScoreLayout {
  TileSchedule schedule;
  int64_t pitch, tile_size;  // the pitch of whole rows
  Split blocks;              // of rows
  // A buffer holds a block. The first ones start with the sources' scores.
  int buffers;
  std::vector<int> buffer_of;  // by result, if it is a product

  ScoreLayout(const ScoreLoopCall& loop, const Caches& caches);

  int64_t block_size() const { return blocks.largest() * pitch; }
  int64_t scratch_size() const { return buffers * block_size() + schedule.places * tile_size; }
};

// Owns one worker's blocks and tiles.
class ScoreRows {
 public:
  ScoreRows(const ScoreLoopCall& loop, const ScoreLayout& layout);

  // For a block of so many columns.
  Lines<float> buffer(int index, int64_t columns) const {
    return {buffers_.data() + index * layout_.block_size(),
            std::min(score_pitch<float>(columns), layout_.pitch)};
  }

  // Turns the sources' scores into the products' weights, and writes the other results. `targets`
  // has where each result's slice starts.
  void run(const ScoreLoopCall::Slice& slice, Range rows, Range columns,
           const Stored<float>* targets);

  // By the program's value: what each reduction came to in the rows of the last run.
  const std::vector<Interval>& reductions() const { return reductions_; }

 private:
  float* tile_of(int place) const { return tiles_.data() + place * layout_.tile_size; }
  void read(size_t index, int64_t first, const TileShape& tile);
  void write(size_t index, float* target, const TileShape& tile) const;

  const ScoreLoopCall& loop_;
  const ScoreLayout& layout_;
  ScratchBuffer<float> buffers_, tiles_;
  std::vector<float*> places_;
  std::vector<int64_t> offsets_;  // of each read's first value in the block
  std::vector<Interval> reductions_;
};

}  // namespace jaxops::cpu

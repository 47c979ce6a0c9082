// Finds the columns at either end of a block that a score loop can leave out, as a causal mask, a
// window or padding makes them. It knows no mask: it runs the program on intervals, and asks
// whether those columns could add anything to a product or a sum, or raise a maximum.
//
// That depends on the rows' maxima and sums, which are not known beforehand. So it first guesses
// with ordinary values, and once the other columns have run, it confirms with the real ones. A
// wholly masked row or an infinite value fails that, and then the block runs whole.
#pragma once

#include <optional>

#include "ffi/common/calls/score_loop.h"
#include "ffi/cpu/ops/attention/intervals.h"
#include "ffi/cpu/runtime/partition.h"

namespace jaxops::cpu {

class EmptyColumns {
 public:
  explicit EmptyColumns(const ScoreLoopCall& loop);

  void start_slice(const ScoreLoopCall::Slice& slice);
  // The range starts at a multiple of `step`.
  Range guess_needed(Range rows, int64_t step);
  // `reductions` has, by the program's value, their bounds over the `needed` columns.
  bool confirm(Range rows, Range needed, const std::vector<Interval>& reductions);

 private:
  Interval bounds_in(const ScoreLoopCall::Array& array, Range rows, Range columns) const;
  bool adds_nothing(Range rows, Range columns, float largest_score,
                    const std::vector<Interval>& reductions);
  float largest_score() const;

  const ScoreLoopCall& loop_;
  bool can_run_twice_ = true, tries_ = false;
  ScoreLoopCall::Slice slice_{};
  std::optional<float> largest_score_;
  std::vector<Interval> ordinary_, values_;
  std::vector<bool> varies_along_row_;  // by value
};

}  // namespace jaxops::cpu

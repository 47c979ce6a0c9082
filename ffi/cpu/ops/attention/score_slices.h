// How many rows and columns each slice of a score loop has. It reads a ragged loop's lengths, and
// so exists only while the call runs.
#pragma once

#include "ffi/common/calls/score_loop.h"

namespace jaxops::cpu {

class ScoreSlices {
 public:
  explicit ScoreSlices(const ScoreLoopCall& loop) : loop_(loop) {
    for (int64_t i = 0; loop.real_rows && i < loop.samples; ++i) {
      const int64_t rows = loop.real_rows->as<int32_t>()[i];
      const int64_t columns = loop.real_columns->as<int32_t>()[i];
      samples_.push_back({i, rows, columns, i * loop.rows - rows_, i * loop.columns - columns_});
      rows_ += rows, columns_ += columns;
      require(0 <= rows && rows <= loop.rows && rows_ <= loop.row_capacity && 0 <= columns &&
                  columns <= loop.columns && columns_ <= loop.column_capacity,
              "a sample's length is negative, or exceeds its max_size or its capacity");
      has_gaps_ |= !rows != !columns;
    }
  }

  ScoreLoopCall::Slice operator[](int64_t index) const {
    if (!loop_.real_rows) return {index, loop_.rows, loop_.columns};
    ScoreLoopCall::Slice slice = samples_[loop_.sample_of(index)];
    slice.index = index;
    return slice;
  }

  // How many of a result's first values the slices are sure to write.
  int64_t written(const ScoreLoopCall::Array& result) const {
    if (!loop_.real_rows) return result.tensor->shape.elements();
    if (!result.packing || has_gaps_) return 0;
    return (result.packing == ScoreLoopCall::kRealRows ? rows_ : columns_) * result.pitch();
  }

 private:
  const ScoreLoopCall& loop_;
  std::vector<ScoreLoopCall::Slice> samples_;
  int64_t rows_ = 0, columns_ = 0;  // of all samples
  bool has_gaps_ = false;           // some sample has rows and no columns, or the reverse
};

}  // namespace jaxops::cpu

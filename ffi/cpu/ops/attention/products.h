// The three matrix products around a block of scores, which has a row for each of some queries and
// a column for each of some keys. Each class packs its matrices and holds its sums for one worker.
#pragma once

#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

// A matrix with a line for each row of the scores, or for each column. To be read, it needs a step
// of 1.
template <typename T, typename Pointer = T*>
struct Lines {
  Pointer data;
  int64_t line_step, value_step = 1;

  Pointer operator[](int64_t line) const { return data + line * line_step; }
  Lines from(int64_t line) const { return {(*this)[line], line_step, value_step}; }
};

template <typename T>
using StoredLines = Lines<T, Stored<T>>;

// The most rows and columns that a product will be given, and the width of its lines.
struct BlockLimits {
  int64_t rows, columns, width;
  bool paired = false;  // the matrices are bfloat16, and weights are rounded to it too
};

// So few rows, as a decoder's step has, do not repay packing the keys and the values.
inline constexpr int64_t kFewQueries = 3;

// scores[r][c] = by_row[r] . by_column[c]
template <typename T>
class ScoreProduct {
 public:
  explicit ScoreProduct(const BlockLimits& limits);

  // If `in_place`, they are not packed, and the scores round differently.
  void set_columns(StoredLines<T> by_column, int64_t count, bool in_place = false);
  // After `set_columns`.
  void set_rows(StoredLines<T> by_row, int64_t count, T scale = 1);
  // The range starts at a multiple of kPanel. `scores` points at its first column, and is written
  // in whole vectors.
  void run(Range columns, Lines<T> scores) const;

 private:
  template <typename S>
  void run_in_place(const S* keys, Range columns, Lines<T> scores) const;

  bool paired_;
  T score_scale_ = 1;  // since pairs would lose digits if they were scaled
  int64_t width_, pitch_, rows_ = 0;
  ScratchBuffer<T> left_, panels_;
  RightMatrix<T> right_{};
  StoredLines<T> unpacked_{};
};

// What the two products that use scores share: a packed matrix, and lines of sums.
template <typename T>
class WeightedSums {
 public:
  // The matrix whose lines are weighted.
  void set_factor(StoredLines<T> factor, int64_t count, bool in_place = false);

  void clear(int64_t count);
  T* operator[](int64_t line) const { return sums_.data() + line * pitch_; }
  void scale(int64_t line, T by);
  // The first `count` lines of sums, to `target`, or onto it if `add`, which needs a wide one.
  void write(StoredLines<T> target, int64_t count, bool add, T scale = 1) const;

 protected:
  WeightedSums(int64_t factor_lines, int64_t summed_lines, const BlockLimits& limits);

  bool paired_;
  int64_t width_, pitch_, factor_lines_ = 0;
  ScratchBuffer<T> panels_, sums_, paired_weights_;
  RightMatrix<T> factor_{};
};

// sums[r] += the sum over c of scores[r][c] * factor[c]
template <typename T>
struct RowProduct : WeightedSums<T> {
  explicit RowProduct(const BlockLimits& limits)
      : WeightedSums<T>(limits.columns, limits.rows, limits) {}

  // `scores` points at the range's first column.
  void add(Lines<T> scores, int64_t rows, Range columns);
};

// sums[c] += the sum over r of scores[r][c] * factor[r]
template <typename T>
struct ColumnProduct : WeightedSums<T> {
  explicit ColumnProduct(const BlockLimits& limits)
      : WeightedSums<T>(limits.rows, limits.columns, limits) {}

  void add(Lines<T> scores, Range columns);
};

// The pitch of a block's rows. At a multiple of 1 KiB they would crowd into a few cache sets.
template <typename T>
constexpr int64_t score_pitch(int64_t columns) {
  const int64_t pitch = round_up(columns, kLanes<T>);
  return pitch * sizeof(T) % 1024 == 0 ? pitch + kCacheLine / sizeof(T) : pitch;
}

}  // namespace jaxops::cpu

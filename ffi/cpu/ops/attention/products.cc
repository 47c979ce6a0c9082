// Packs the matrices around a block of scores, and runs the microkernels on them.
#include "ffi/cpu/ops/attention/products.h"

#include "ffi/cpu/vector/transpose.h"

namespace jaxops::cpu {
namespace {

// A panel this deep fills half of the first-level cache.
constexpr int64_t kDeepest = 16384 / (kTileVectors * kVectorBytes);

// Each line becomes a row of `layout`, or a column if `as_columns`.
template <typename T>
void pack(T* to, const RightMatrix<T>& layout, Lines<T> from, int64_t count, int64_t width,
          bool as_columns) {
  const bool is_row_major = from.value_step == 1;
  pack_panels(to, layout, from.data, is_row_major ? from.line_step : from.value_step,
              as_columns ? width : count, as_columns ? count : width, is_row_major == as_columns);
}

template <typename T>
void scale_vectors(T* values, int64_t size, T by) {
  for (int64_t i = 0; i < size; i += kLanes<T>) store(values + i, load(values + i) * by);
}

}  // namespace

template <typename T>
ScoreProduct<T>::ScoreProduct(const BlockLimits& limits)
    : width_(limits.width),
      pitch_(score_pitch<T>(width_)),
      left_(limits.rows, pitch_),
      panels_(round_up(limits.columns, kPanel<T>), width_) {}

template <typename T>
void ScoreProduct<T>::set_columns(Lines<T> by_column, int64_t count, bool in_place) {
  unpacked_ = in_place && by_column.value_step == 1 ? by_column : Lines<T>{};
  if (unpacked_.data) return;
  right_ = RightMatrix<T>::packed(panels_.data(), width_, count);
  pack(panels_.data(), right_, by_column, count, width_, true);
}

template <typename T>
void ScoreProduct<T>::set_rows(Lines<T> by_row, int64_t count, T scale) {
  rows_ = count;
  pack(left_.data(), RightMatrix<T>::row_major(left_.data(), pitch_), by_row, count, width_, false);
  for (int64_t row = 0; scale != 1 && row < count; ++row)
    scale_vectors(&left_[row * pitch_], width_, scale);
}

template <typename T>
void ScoreProduct<T>::run_in_place(Range columns, Lines<T> scores) const {
  for (int64_t first = columns.begin; first < columns.end; first += kLanes<T>) {
    const T* lines[kLanes<T>];
    unroll<kLanes<T>>(
        [&](auto c) JAXOPS_LAMBDA { lines[c] = unpacked_[std::min(first + c, columns.end - 1)]; });
    for (int64_t row = 0; row < rows_; ++row) {
      Vec<T> sums[kLanes<T>] = {}, total{};
      for_vectors<T>(width_, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
        const Vec<T> left = load(&left_[row * pitch_ + i], lanes);
        unroll<kLanes<T>>([&](auto c) JAXOPS_LAMBDA {
          prefetch(lines[c], i + 2 * kLanes<T> * unpacked_.line_step);
          sums[c] += left * load(lines[c] + i, lanes);
        });
      });
      transpose<T>(sums);
      unroll<kLanes<T>>([&](auto c) JAXOPS_LAMBDA { total += sums[c]; });
      store(scores[row] + first - columns.begin, total);
    }
  }
}

template <typename T>
void ScoreProduct<T>::run(Range columns, Lines<T> scores) const {
  if (unpacked_.data) return run_in_place(columns, scores);
  RightMatrix<T> right = right_;
  right.data += columns.begin / kPanel<T> * right.panel_step;
  const Split bands = Split::at_most(rows_, kBandRows + 2 * kTileRows, kTileRows);
  for (int64_t i = 0; i < bands.parts; ++i) {
    const Range band = bands[i];
    multiply<T>({band.size(), columns.size(), width_},
                LeftMatrix<T>{left_.data(), pitch_, 1}.below(band.begin), right, scores[band.begin],
                scores.line_step, false);
  }
}

template <typename T>
WeightedSums<T>::WeightedSums(int64_t factor_lines, int64_t summed_lines, int64_t width)
    : width_(width),
      pitch_(score_pitch<T>(width)),
      panels_(factor_lines, round_up(width, kPanel<T>)),
      sums_(summed_lines, pitch_) {}

template <typename T>
void WeightedSums<T>::set_factor(Lines<T> factor, int64_t count, bool in_place) {
  factor_lines_ = count;
  factor_ = RightMatrix<T>::row_major(factor.data, factor.line_step);
  if (in_place && factor.value_step == 1 && width_ % kLanes<T> == 0) return;
  factor_ = RightMatrix<T>::packed(panels_.data(), count, width_);
  pack(panels_.data(), factor_, factor, count, width_, false);
}

template <typename T>
void WeightedSums<T>::clear(int64_t count) {
  zero(sums_.data(), count * pitch_);
}

template <typename T>
void WeightedSums<T>::scale(int64_t line, T by) {
  scale_vectors((*this)[line], width_, by);
}

template <typename T>
void WeightedSums<T>::write(Lines<T> target, int64_t count, bool add, T scale) const {
  for (int64_t line = 0; line < count; ++line) {
    const T* const from = (*this)[line];
    T* const to = target[line];
    for (int64_t i = 0; target.value_step != 1 && i < width_; ++i) {
      T& value = to[i * target.value_step];
      value = from[i] * scale + (add ? value : 0);
    }
    for_vectors<T>(target.value_step == 1 ? width_ : 0, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      store(to + i, load(from + i) * scale + (add ? load(to + i, lanes) : Vec<T>{}), lanes);
    });
  }
}

template <typename T>
void RowProduct<T>::add(Lines<T> scores, int64_t rows, Range columns) {
  const int64_t deepest = rows <= kFewQueries ? 32 : std::max<int64_t>(kDeepest, 128);
  const Split chunks = Split::at_most(columns.size(), deepest, kLanes<T>);
  for (int64_t i = 0; i < chunks.parts; ++i) {
    const Range chunk = chunks[i];
    RightMatrix<T> factor = this->factor_;
    factor.data += (columns.begin + chunk.begin) * factor.depth_step;
    multiply<T>({rows, this->width_, chunk.size()},
                LeftMatrix<T>{scores.data + chunk.begin, scores.line_step, 1}, factor, (*this)[0],
                this->pitch_, true);
  }
}

template <typename T>
void ColumnProduct<T>::add(Lines<T> scores, Range columns) {
  const Split bands = Split::at_most(columns.size(), kBandRows, 4 * kTileRows);
  for (int64_t i = 0; i < bands.parts; ++i) {
    const Range band = bands[i];
    multiply<T>({band.size(), this->width_, this->factor_lines_},
                LeftMatrix<T>{scores.data + band.begin, 1, scores.line_step}, this->factor_,
                (*this)[columns.begin + band.begin], this->pitch_, true);
  }
}

#define JAXOPS_INSTANTIATE(T)     \
  template class ScoreProduct<T>; \
  template class WeightedSums<T>; \
  template struct RowProduct<T>;  \
  template struct ColumnProduct<T>;
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)

}  // namespace jaxops::cpu

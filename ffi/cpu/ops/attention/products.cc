// Packs the matrices around a block of scores, and runs the microkernels on them.
#include "ffi/cpu/ops/attention/products.h"

#include "ffi/cpu/vector/transpose.h"

namespace jaxops::cpu {
namespace {

// A panel this deep fills half of the first-level cache.
constexpr int64_t kDeepest = 16384 / (kTileVectors * kVectorBytes);
// Of a row of weights that is packed as pairs.
constexpr int64_t kWeightsPitch = std::max<int64_t>(kDeepest, 128) + 16;

// Each line becomes a row of `layout`, or a column if `as_columns`.
template <typename T>
void pack(T* to, const RightMatrix<T>& layout, StoredLines<T> from, int64_t count, int64_t width,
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
    : paired_(limits.paired),
      width_(limits.width),
      pitch_(score_pitch<T>(width_)),
      left_(limits.rows, pitch_),
      panels_(round_up(limits.columns, kPanel<T>), width_) {}

template <typename T>
void ScoreProduct<T>::set_columns(StoredLines<T> by_column, int64_t count, bool in_place) {
  unpacked_ = in_place && by_column.value_step == 1 ? by_column : StoredLines<T>{};
  if (unpacked_.data) return;
  right_ = RightMatrix<T>::packed(panels_.data(), width_, count, paired_);
  pack(panels_.data(), right_, by_column, count, width_, true);
}

template <typename T>
void ScoreProduct<T>::set_rows(StoredLines<T> by_row, int64_t count, T scale) {
  rows_ = count;
  const bool transposed = by_row.value_step != 1, paired = paired_ && !unpacked_.data;
  pack_rows(left_.data(), pitch_, by_row.data, transposed ? by_row.value_step : by_row.line_step,
            count, width_, transposed, paired);
  score_scale_ = paired ? scale : 1;
  for (int64_t row = 0; scale != score_scale_ && row < count; ++row)
    scale_vectors(&left_[row * pitch_], width_, scale);
}

template <typename T>
template <typename S>
void ScoreProduct<T>::run_in_place(const S* keys, Range columns, Lines<T> scores) const {
  for (int64_t first = columns.begin; first < columns.end; first += kLanes<T>) {
    const S* lines[kLanes<T>];
    unroll<kLanes<T>>([&](auto c) JAXOPS_LAMBDA {
      lines[c] = keys + std::min(first + c, columns.end - 1) * unpacked_.line_step;
    });
    for (int64_t row = 0; row < rows_; ++row) {
      Vec<T> sums[kLanes<T>] = {}, total{};
      for_vectors<T>(width_, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
        const Vec<T> left = load(&left_[row * pitch_ + i], lanes);
        unroll<kLanes<T>>([&](auto c) JAXOPS_LAMBDA {
          prefetch(lines[c], i + 2 * kLanes<T> * unpacked_.line_step);
          sums[c] += left * read(lines[c] + i, lanes);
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
  if (unpacked_.data)
    return unpacked_.data.visit([&](auto keys) { run_in_place(keys, columns, scores); });
  RightMatrix<T> right = right_;
  right.data += columns.begin / kPanel<T> * right.panel_step;
  const Split bands = Split::at_most(rows_, kBandRows + 2 * kTileRows, kTileRows);
  for (int64_t i = 0; i < bands.parts; ++i) {
    const Range band = bands[i];
    multiply<T>({band.size(), columns.size(), width_},
                LeftMatrix<T>{left_.data(), pitch_, 1}.below(band.begin), right, scores[band.begin],
                scores.line_step, false);
    for (int64_t row = band.begin; score_scale_ != 1 && row < band.end; ++row)
      scale_vectors(scores[row], columns.size(), score_scale_);
  }
}

template <typename T>
WeightedSums<T>::WeightedSums(int64_t factor_lines, int64_t summed_lines, const BlockLimits& limits)
    : paired_(limits.paired),
      width_(limits.width),
      pitch_(score_pitch<T>(width_)),
      panels_(factor_lines, round_up(width_, kPanel<T>)),
      sums_(summed_lines, pitch_),
      paired_weights_(paired_ * limits.rows, kWeightsPitch) {}

template <typename T>
void WeightedSums<T>::set_factor(StoredLines<T> factor, int64_t count, bool in_place) {
  factor_lines_ = count;
  factor_ = RightMatrix<T>::row_major(factor.data.wide(), factor.line_step);
  if (in_place && !factor.data.converts() && factor.value_step == 1 && width_ % kLanes<T> == 0)
    return;
  factor_ = RightMatrix<T>::packed(panels_.data(), count, width_, paired_);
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
void WeightedSums<T>::write(StoredLines<T> target, int64_t count, bool add, T scale) const {
  if (target.data.converts()) {
    for (int64_t line = 0; line < count; ++line) {
      if (scale != 1) scale_vectors((*this)[line], width_, scale);
      target[line].write((*this)[line], target.value_step == 1
                                            ? StoredRows{width_}
                                            : StoredRows{1, width_, target.value_step, 1});
    }
    return;
  }
  for (int64_t line = 0; line < count; ++line) {
    const T* const from = (*this)[line];
    T* const to = target[line].wide();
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
  const Split chunks = Split::at_most(columns.size(), deepest << this->paired_, kLanes<T>);
  for (int64_t i = 0; i < chunks.parts; ++i) {
    const Range chunk = chunks[i];
    RightMatrix<T> factor = this->factor_;
    factor.data += count_steps(columns.begin + chunk.begin, factor.paired) * factor.depth_step;
    LeftMatrix<T> weights{scores.data + chunk.begin, scores.line_step, 1};
    if (factor.paired) {
      weights = pack_rows<T>(this->paired_weights_.data(), kWeightsPitch, weights.data,
                             scores.line_step, rows, chunk.size(), false, true);
    }
    multiply<T>({rows, this->width_, chunk.size()}, weights, factor, (*this)[0], this->pitch_,
                true);
  }
}

template <typename T>
void ColumnProduct<T>::add(Lines<T> scores, Range columns) {
  const Split bands = Split::at_most(columns.size(), kBandRows, 4 * kTileRows);
  for (int64_t i = 0; i < bands.parts; ++i) {
    const Range band = bands[i];
    LeftMatrix<T> weights{scores.data + band.begin, 1, scores.line_step};
    if (this->paired_) {
      T* const pairs = this->paired_weights_.data();
      pack_panels<T>(pairs, {pairs, kPanel<T>, kBandRows, true}, weights.data, scores.line_step,
                     this->factor_lines_, band.size(), false);
      weights = {pairs, 1, kBandRows};
    }
    multiply<T>({band.size(), this->width_, this->factor_lines_}, weights, this->factor_,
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

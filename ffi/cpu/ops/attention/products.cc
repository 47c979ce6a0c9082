// Packs the matrices around a block of scores, and runs the microkernels on them.
#include "ffi/cpu/ops/attention/products.h"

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
void ScoreProduct<T>::set_columns(Lines<T> by_column, int64_t count) {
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
void ScoreProduct<T>::run(Range columns, Lines<T> scores) const {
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
void WeightedSums<T>::set_factor(Lines<T> factor, int64_t count) {
  factor_lines_ = count;
  pack(panels_.data(), RightMatrix<T>::packed(panels_.data(), count, width_), factor, count, width_,
       false);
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
  const PackedMatrices<T> factor{this->panels_.data(), this->factor_lines_, this->width_};
  const Split chunks = Split::at_most(columns.size(), std::max<int64_t>(kDeepest, 128), kLanes<T>);
  for (int64_t i = 0; i < chunks.parts; ++i) {
    const Range chunk = chunks[i];
    multiply<T>({rows, this->width_, chunk.size()},
                LeftMatrix<T>{scores.data + chunk.begin, scores.line_step, 1},
                factor.part(0, columns.begin + chunk.begin, 0), (*this)[0], this->pitch_, true);
  }
}

template <typename T>
void ColumnProduct<T>::add(Lines<T> scores, Range columns) {
  const int64_t depth = this->factor_lines_;
  const auto factor = RightMatrix<T>::packed(this->panels_.data(), depth, this->width_);
  const Split bands = Split::at_most(columns.size(), kBandRows, 4 * kTileRows);
  for (int64_t i = 0; i < bands.parts; ++i) {
    const Range band = bands[i];
    multiply<T>({band.size(), this->width_, depth},
                LeftMatrix<T>{scores.data + band.begin, 1, scores.line_step}, factor,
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

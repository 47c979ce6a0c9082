// Bounds a score loop's inputs over part of a block, and follows them through its program.
#include "ffi/cpu/ops/attention/empty_columns.h"

#include "ffi/cpu/vector/masks.h"
#include "ffi/cpu/vector/math.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

using Array = ScoreLoopCall::Array;

// Of `count` runs of `size` values, `pitch` apart. `read(offset, lanes)` loads a vector of them.
template <typename Read>
Interval bounds_of_runs(int64_t count, int64_t pitch, int64_t size, Read read) {
  Floats low = splat(Interval::kInfinity), high = -low;
  Mask<Floats> numbers = first_lanes<float>(kLanes<float>);
  for (int64_t run = 0; run < count; ++run) {
    for_vectors<float>(size, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
      Floats value = read(run * pitch + i, lanes);
      value = first_lanes<float>(lanes) ? value : splat(value[0]);
      low = min(value, low), high = max(value, high), numbers &= value == value;
    });
  }
  return all_lanes(numbers) ? Interval{-max_lanes(-low)[0], max_lanes(high)[0]}
                            : Interval::unknown();
}

}  // namespace

EmptyColumns::EmptyColumns(const ScoreLoopCall& loop)
    : loop_(loop), ordinary_(loop.program.values(), {1, 1}), values_(loop.program.values()) {
  for (const auto& result : loop.results) {
    can_run_twice_ &= result.kind != result.kValues ||
                      !(result.column_stride || result.is_shared || result.sums_rows());
  }
  for (int value = 0; value < loop.program.values(); ++value) {
    const auto* step = loop.program.step_of(value);
    if (step && step->operation == LoopProgram::kRowMax) ordinary_[value] = {-500, 500};
    const auto varies = [&](int input) { return varies_along_row_[input]; };
    varies_along_row_.push_back(
        step ? !step->reduces() && std::any_of(step->inputs.begin(), step->inputs.end(), varies)
             : value < int(loop.program.inputs.size()) && loop.program.inputs[value].has_columns);
  }
}

void EmptyColumns::start_slice(const ScoreLoopCall::Slice& slice) {
  const auto has_columns = [](const Array& read) { return read.column_stride; };
  // With few rows, confirming a guess would take as long as the columns do.
  tries_ = can_run_twice_ && slice.rows >= 16 &&
           std::any_of(loop_.reads.begin(), loop_.reads.end(), has_columns);
  slice_ = slice;
  largest_score_.reset();
}

Interval EmptyColumns::bounds_in(const Array& array, Range rows, Range columns) const {
  const int64_t first = loop_.offset_of(array, slice_) + rows.begin * array.row_stride +
                        columns.begin * array.column_stride;
  // Of its three axes, at most two are real. The one with a stride of 1 becomes the runs.
  std::pair<int64_t, int64_t> outer{array.row_stride ? rows.size() : 1, array.row_stride},
      inner{array.column_stride ? columns.size() : 1, array.column_stride};
  if (array.width > 1) (array.row_stride ? inner : outer) = {array.width, array.stride};
  if (outer.second == 1 || (inner.second != 1 && inner.first > 1)) std::swap(outer, inner);
  if (inner.second != 1 && inner.first > 1) return Interval::unknown();
  if (array.tensor->type == DataType::kBool) {
    const uint8_t* const data = array.tensor->as<uint8_t>() + first;
    return bounds_of_runs(outer.first, outer.second, inner.first, [=](int64_t i, auto lanes) {
      return load_mask<float>(data + i, lanes) ? splat(1.0f) : Floats{};
    });
  }
  Interval found;
  (Stored<float>(*array.tensor) + first).visit([&](auto data) {
    found = bounds_of_runs(outer.first, outer.second, inner.first,
                           [=](int64_t i, auto lanes) { return read(data + i, lanes); });
  });
  return found;
}

// NaN unless every matrix is finite, since 0 times infinity would add something.
float EmptyColumns::largest_score() const {
  const auto bounds = [&](const Array& matrix) {
    return bounds_in(matrix, {0, slice_.rows}, {0, slice_.columns});
  };
  Interval scores{0, 0};
  for (const auto& [by_row, by_column] : loop_.sources)
    scores.include(2 * float(by_row.width) * bounds(by_row).magnitude() *
                   bounds(by_column).magnitude());
  for (const auto& result : loop_.results) {
    if (result.kind != result.kValues && !bounds(result.factor).is_finite()) return NAN;
  }
  return scores.is_finite() ? scores.high : NAN;
}

bool EmptyColumns::adds_nothing(Range rows, Range columns, float largest_score,
                                const std::vector<Interval>& reductions) {
  const LoopProgram& program = loop_.program;
  auto next =
      std::fill_n(values_.begin(), loop_.sources.size(), Interval{-largest_score, largest_score});
  for (const Array& read : loop_.reads) *next++ = bounds_in(read, rows, columns);
  for (const float constant : program.constants) *next++ = {constant, constant};
  for (const auto& step : program.steps) {
    const Interval input = values_[step.inputs[0]], reduced = reductions[next - values_.begin()];
    // The maximum of a value that is the same all along the row is that value.
    const bool repeats = step.reduces() && !varies_along_row_[step.inputs[0]];
    if (step.operation == LoopProgram::kRowSum && !input.is_zero()) return false;
    if (step.operation == LoopProgram::kRowMax && !repeats && !(input.high <= reduced.low))
      return false;
    if (step.reduces() && !repeats && reduced.low > reduced.high) return false;  // it never ran
    *next++ = !step.reduces() ? bounds_of(step, values_) : repeats ? input : reduced;
  }
  return std::all_of(program.outputs.begin(), program.outputs.end(), [&](const auto& output) {
    const auto* step = program.step_of(output.value);
    return values_[output.value].is_zero() || (!output.has_columns && step && step->reduces());
  });
}

Range EmptyColumns::guess_needed(Range rows, int64_t step) {
  const int64_t all = slice_.columns, steps = ceil_div(all, step);
  // The most steps at one end that are empty. If some are, so are fewer.
  const auto most = [&](auto columns_of) {
    int64_t known = 0, beyond = steps + 1;
    for (int64_t trial = 1; tries_ && known + 1 < beyond; trial = (known + beyond) / 2) {
      const Range fresh{known, trial};
      (adds_nothing(rows, columns_of(fresh), 1, ordinary_) ? known : beyond) = trial;
    }
    return known;
  };
  const auto in_columns = [&](Range part) {
    return Range{part.begin * step, std::min(part.end * step, all)};
  };
  const int64_t last =
      most([&](Range part) { return in_columns({steps - part.end, steps - part.begin}); });
  const Range needed = last == steps ? Range{} : in_columns({most(in_columns), steps - last});
  return needed.size() > 0 ? needed : Range{0, all};
}

bool EmptyColumns::confirm(Range rows, Range needed, const std::vector<Interval>& reductions) {
  for (const Range left_out : {Range{0, needed.begin}, Range{needed.end, slice_.columns}}) {
    if (!left_out.size()) continue;
    if (!largest_score_) largest_score_ = largest_score();
    if (std::isnan(*largest_score_) || !adds_nothing(rows, left_out, *largest_score_, reductions))
      return tries_ = false;
  }
  return true;
}

}  // namespace jaxops::cpu

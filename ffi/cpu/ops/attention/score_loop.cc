// The FFI target of score loops. It takes a block of whole rows at a time from the first products,
// through the program, to the last products, so that no more scores than that ever exist.
#include <deque>

#include "ffi/cpu/ops/attention/empty_columns.h"
#include "ffi/cpu/ops/attention/items.h"
#include "ffi/cpu/ops/attention/score_rows.h"
#include "ffi/cpu/ops/attention/score_slices.h"
#include "ffi/cpu/runtime/clear.h"

namespace jaxops::cpu {
namespace {

using Array = ScoreLoopCall::Array;
using Result = ScoreLoopCall::Result;
using Slice = ScoreLoopCall::Slice;

StoredLines<float> lines_at(Stored<float> data, const Array& array) {
  return {data, array.row_stride + array.column_stride, array.stride};
}

bool is_bfloat16(const Array& matrix) { return matrix.tensor->type == DataType::kBFloat16; }
bool can_pair(const ScoreLoopCall::Source& source) {
  return is_bfloat16(source.by_row) && is_bfloat16(source.by_column);
}
bool can_pair(const Result& result) { return result.may_round && is_bfloat16(result.factor); }

class ScoreWalker {
 public:
  ScoreWalker(const ScoreLoopCall& loop, const ScoreLayout& layout, bool pairs)
      : loop_(loop), layout_(layout), program_(loop, layout), empty_(loop) {
    const int64_t rows = layout.blocks.largest();
    for (const auto& source : loop.sources)
      sources_.emplace_back(
          BlockLimits{rows, loop.columns, source.by_row.width, pairs && can_pair(source)});
    for (size_t i = 0; i < loop.results.size(); ++i) {
      const BlockLimits limits{rows, loop.columns, loop.results[i].width,
                               pairs && can_pair(loop.results[i])};
      if (loop.results[i].kind == Result::kRowProduct) by_row_.emplace_back(i, limits);
      if (loop.results[i].kind == Result::kColumnProduct) by_column_.emplace_back(i, limits);
    }
  }

  // `targets` has where each result's slice starts.
  void run(const Slice& slice, int64_t first_block, int64_t block_step,
           const Stored<float>* targets) {
    const int64_t columns = slice.columns;
    const bool in_place = loop_.rows <= kFewQueries;
    // Heads that share their keys pack them once.
    const auto is_new = [&](const Array& array) {
      return columns != slice_.columns ||
             loop_.offset_of(array, slice) != loop_.offset_of(array, slice_);
    };
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Array& array = loop_.sources[i].by_column;
      if (is_new(array)) sources_[i].set_columns(lines_of(array, slice), columns, in_place);
    }
    for (auto& [i, product] : by_row_) {
      const Array& array = loop_.results[i].factor;
      if (is_new(array)) product.set_factor(lines_of(array, slice), columns, in_place);
    }
    slice_ = slice;
    for (auto& [i, product] : by_column_) product.clear(columns);
    empty_.start_slice(slice);
    const Split blocks =
        Split::at_most(slice.rows, round_up(layout_.blocks.largest(), kTileRows), kTileRows);
    for (int64_t block = first_block; block < blocks.parts; block += block_step)
      run_block(blocks[block], targets);
    for (auto& [i, product] : by_column_)
      product.write(lines_at(targets[i], loop_.results[i]), columns, loop_.results[i].is_shared);
  }

 private:
  StoredLines<float> lines_of(const Array& array, const Slice& slice) const {
    return lines_at(Stored<float>(*array.tensor) + loop_.offset_of(array, slice), array);
  }

  void make_weights(Range rows, Range columns, const Stored<float>* targets) {
    for (size_t i = 0; i < sources_.size(); ++i)
      sources_[i].run(columns, program_.buffer(int(i), columns.size()));
    program_.run(slice_, rows, columns, targets);
  }

  void run_block(Range rows, const Stored<float>* targets) {
    for (size_t i = 0; i < sources_.size(); ++i)
      sources_[i].set_rows(lines_of(loop_.sources[i].by_row, slice_).from(rows.begin), rows.size());
    Range columns = empty_.guess_needed(rows, kPanel<float>);
    make_weights(rows, columns, targets);
    if (!empty_.confirm(rows, columns, program_.reductions()))
      make_weights(rows, columns = {0, slice_.columns}, targets);
    const auto weights = [&](size_t i) {
      return program_.buffer(layout_.buffer_of[i], columns.size());
    };
    for (auto& [i, product] : by_column_) {
      product.set_factor(lines_of(loop_.results[i].factor, slice_).from(rows.begin), rows.size());
      product.add(weights(i), columns);
    }
    for (auto& [i, product] : by_row_) {
      product.clear(rows.size());
      product.add(weights(i), rows.size(), columns);
      product.write(lines_at(targets[i], loop_.results[i]).from(rows.begin), rows.size(),
                    loop_.results[i].is_shared);
    }
  }

  const ScoreLoopCall& loop_;
  const ScoreLayout& layout_;
  ScoreRows program_;
  EmptyColumns empty_;
  Slice slice_{};
  std::deque<ScoreProduct<float>> sources_;
  // Each with the index of its result.
  std::deque<std::pair<size_t, RowProduct<float>>> by_row_;
  std::deque<std::pair<size_t, ColumnProduct<float>>> by_column_;
};

ScoreItems divide(const ScoreLoopCall& loop, const ScoreLayout& layout, int64_t workers) {
  int64_t first_shared = loop.batch.rank();
  bool sums_rows = false;
  for (const Result& result : loop.results) {
    const Shape& strides = result.batch_strides;
    first_shared = std::min<int64_t>(
        first_shared, std::find(strides.begin(), strides.end(), 0) - strides.begin());
    sums_rows |= result.sums_rows();
  }
  const int64_t groups = loop.batch.elements(0, first_shared);
  return {groups, groups, loop.batch.elements() / groups, layout.blocks.parts, sums_rows, workers};
}

int64_t copies_of(const Result& result, const ScoreItems& items) {
  return (result.is_shared ? items.slice_parts : 1) * (result.sums_rows() ? items.block_parts : 1);
}

void run(const ScoreLoopCall& loop, const ScoreLayout& layout, const ScoreItems& items, bool pairs,
         const Workers& workers) {
  const ScoreSlices all_slices(loop);
  std::deque<PartialSums<float>> copies;
  for (const Result& result : loop.results) {
    const int64_t count = copies_of(result, items);
    const bool adds = result.is_shared || (result.kind == Result::kValues && result.sums_rows());
    const int64_t written = adds ? 0 : all_slices.written(result);
    const int64_t size = result.tensor->shape.elements();
    copies.emplace_back(Stored<float>(*result.tensor), size, count, adds);
    for (int64_t i = 0; written < size && i < count; ++i)
      clear(copies.back().stored(i) + written, size - written, workers);
  }
  workers.for_ranges(items.count(), 1, [&](Range range) {
    ScoreWalker walker(loop, layout, pairs);
    std::vector<Stored<float>> targets(loop.results.size());
    for (int64_t item = range.begin; item < range.end; ++item) {
      const auto [slices, slice_part, block_part] = items[item];
      for (int64_t index = slices.begin; index < slices.end; ++index) {
        const Slice slice = all_slices[index];
        if (!slice.rows || !slice.columns) continue;
        for (size_t i = 0; i < targets.size(); ++i) {
          const Result& result = loop.results[i];
          const int64_t copy = result.is_shared ? slice_part : 0;
          targets[i] =
              copies[i].stored(result.sums_rows() ? copy * items.block_parts + block_part : copy) +
              loop.offset_of(result, slice);
        }
        walker.run(slice, block_part, items.block_parts, targets.data());
      }
    }
  });
  for (const auto& sums : copies) sums.add_up(workers);
}

Plan plan(const Call& call, const Context& context) {
  const ScoreLoopCall loop(call);
  const ScoreLayout layout(loop, Machine::of(context).caches);
  int64_t width = 0;  // of all products together
  for (const auto& source : loop.sources) width += source.by_row.width;
  for (const Result& result : loop.results) width += result.width;
  const double scores = double(loop.batch.elements() * loop.rows * loop.columns);
  const Workers workers = context.workers.for_cost(
      scores * double(width + int64_t(loop.program.steps.size())) / kLanes<float>);
  const ScoreItems items = divide(loop, layout, workers.count());
  int64_t bytes = checked_product(
      std::min(workers.count(), items.count()), sizeof(float),
      layout.scratch_size() + checked_product(layout.blocks.largest() + loop.columns, width));
  for (const Result& result : loop.results)
    bytes += (copies_of(result, items) - 1) * result.tensor->shape.elements() * sizeof(float);
  const bool pairs = Machine::of(context).multiplies_pairs;
  return {pairs && can_pair(loop.sources[0]) ? "pairs" : "gemm",
          [=] { run(loop, layout, items, pairs, workers); }, "", bytes, items.count()};
}

const RegisterOp kTarget("score_loop", plan);

}  // namespace
}  // namespace jaxops::cpu

// Chooses a fused loop's tile, and points its passes at one tile after another.
#include "ffi/cpu/ops/fused_loop/tiles.h"

#include <numeric>

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kFloatLanes = kLanes<float>;
constexpr int64_t kBlockColumns = FusedLoopCall::kMaxRaggedColumns;  // which are one block
static_assert(FusedLoopCall::kMaxReducedColumns <= kBlockColumns);
// Float32 sums take this many tiles, and then move into float64 ones.
constexpr int64_t kTilesPerSum = 64;

using Array = FusedLoopCall::Array;

bool is_column_vector(const Array& array) { return !array.has_rows && array.has_columns; }

}  // namespace

TileLayout::TileLayout(const FusedLoopCall& loop, int64_t l1_bytes) : schedule(loop.program) {
  const int64_t arrays = schedule.places;
  const int64_t room = std::clamp<int64_t>(l1_bytes * 3 / 4 / 4 / arrays, 512, 1024);
  block_columns = round_up(ceil_div(loop.columns, ceil_div(loop.columns, kBlockColumns)), 16);
  block_columns = std::min(block_columns, loop.columns);
  columns = std::min(block_columns, round_up(ceil_div(block_columns, ceil_div(block_columns, room)),
                                             kChainValues));
  if (loop.program.reduces()) columns = loop.columns;
  rows = columns < loop.columns ? 1 : std::max<int64_t>(room / columns, 1);
  // A tile of whole vectors needs no copies, and one of whole blocks is faster still.
  for (const int64_t multiple : {kChainValues, kFloatLanes}) {
    const int64_t whole = multiple / std::gcd(columns, multiple);
    if (whole > rows + rows / 2) continue;
    rows = std::max(rows - rows % whole, whole);
    break;
  }
  rows = std::min(rows, loop.rows);
}

int64_t TileLayout::scratch_size(const FusedLoopCall& loop) const {
  const auto sums_rows = [](const Array& result) { return !result.has_rows; };
  return schedule.places * size() +
         span() * (std::count_if(loop.operands.begin(), loop.operands.end(), is_column_vector) +
                   std::count_if(loop.results.begin(), loop.results.end(), sums_rows));
}

TileRunner::TileRunner(const FusedLoopCall& loop, const TileLayout& layout)
    : loop_(loop),
      layout_(layout),
      scratch_(layout.scratch_size(loop)),
      totals_(loop.results.size(), layout.block_columns),
      sources_(loop.operands.size()),
      places_(layout.schedule.places),
      broadcast_from_(loop.operands.size()) {
  float* next = scratch_.data() + layout.schedule.places * layout.size();
  const auto take_if = [&](bool needed) {
    return needed ? std::exchange(next, next + layout.span()) : nullptr;
  };
  for (const Array& operand : loop.operands)
    broadcasts_.push_back(take_if(is_column_vector(operand)));
  for (const Array& result : loop.results) sums_.push_back(take_if(!result.has_rows));
  for (int place = 0; place < layout.schedule.places; ++place) places_[place] = scratch_of(place);
  for (size_t i = 0; i < loop.program.constants.size(); ++i) {
    fill(scratch_of(int(loop.operands.size() + i)), loop.program.constants[i], layout.size());
  }
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const std::vector<int>& later = layout.schedule.read_later[i];
    waits_.push_back(std::any_of(later.begin(), later.end(), [&](int operand) {
      return loop.operands[operand].tensor->data == loop.results[i].tensor->data;
    }));
  }
  for (const TilePass& pass : layout.schedule.passes)
    whole_passes_ += pass.kind <= TilePass::kFunction && !pass.per_row;
}

void TileRunner::begin_block(int64_t slice, Range columns) {
  for (const Array& operand : loop_.operands) {
    const int i = operand.value;
    sources_[i] = Stored<float>(*operand.tensor) + loop_.offset_of(operand, slice);
    if (operand.has_rows) continue;
    const Stored<float> first = sources_[i] + (operand.has_columns ? columns.begin : 0);
    if (std::exchange(broadcast_from_[i], first.data()) == first.data()) continue;
    if (!operand.has_columns) fill(scratch_of(i), first.get(0), layout_.size());
    if (operand.has_columns)
      first.read(broadcasts_[i], {columns.size(), layout_.rows, 0, columns.size()});
  }
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_[i]) continue;
    zero(sums_[i], layout_.span());
    zero(&totals_[i * layout_.block_columns], columns.size());
  }
}

// Passes take whole vectors of float32, so any other tile goes through scratch.
void TileRunner::place_operands(const LoopTile& tile) {
  for (const Array& operand : loop_.operands) {
    const int i = operand.value;
    if (operand.is_full()) {
      const Stored<float> first = sources_[i] + tile.offset;
      prefetcher_.add(first + tile.size());
      places_[i] = first.wide();
      if (first.converts() || tile.size() % kFloatLanes)
        first.read(places_[i] = scratch_of(i), {tile.size()});
    } else if (operand.has_columns) {
      places_[i] = broadcasts_[i] + tile.within;
    } else if (operand.has_rows) {
      (sources_[i] + tile.row).read(places_[i], {tile.rows});
    }
  }
}

void TileRunner::place_results(const LoopTile& tile, const Stored<float>* targets) {
  const bool is_whole = tile.size() % kFloatLanes == 0;
  for (size_t i = 0; i < loop_.results.size(); ++i) {
    const int place = layout_.schedule.first_result + int(i);
    places_[place] = scratch_of(place);
    if (loop_.results[i].is_full()) {
      const Stored<float> first = targets[i] + tile.offset;
      prefetcher_.add(first + tile.size());
      if (is_whole && !waits_[i] && !first.converts()) places_[place] = first.wide();
    } else if (sums_[i]) {
      if (is_whole) places_[place] = sums_[i] + tile.within;
      if (!is_whole) fill(places_[place], 0, tile.size());
    }
  }
}

void TileRunner::finish(const LoopTile& tile, const Stored<float>* targets) {
  const TileSchedule& schedule = layout_.schedule;
  for (size_t i = 0; i < loop_.results.size(); ++i) {
    for (int64_t row = 0; schedule.summed_from[i] >= 0 && row < tile.rows; ++row) {
      const float* const values = places_[schedule.summed_from[i]] + row * tile.columns;
      float& total = targets[i].wide()[tile.row + row];
      total = (tile.within ? total : 0) + sum_of(values, tile.columns);
    }
  }
  // Last, since these may overwrite operands that the sums read.
  for (size_t i = 0; i < loop_.results.size(); ++i) {
    const float* const staged = scratch_of(schedule.first_result + int(i));
    if (schedule.summed_from[i] >= 0 || places_[schedule.first_result + i] != staged) continue;
    if (sums_[i]) {
      accumulate(sums_[i] + tile.within, staged, tile.size());
    } else if (loop_.results[i].has_columns) {
      (targets[i] + tile.offset).write(staged, {tile.size()});
    } else {
      copy(targets[i].wide() + tile.row, staged, tile.rows);
    }
  }
}

void TileRunner::flush_sums(int64_t columns) {
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_[i]) continue;
    float* const sums = sums_[i];
    for (int64_t rows = layout_.rows; rows > 1; rows -= rows / 2) {
      accumulate(sums, sums + (rows - rows / 2) * columns, rows / 2 * columns);
    }
    double* const totals = &totals_[i * layout_.block_columns];
    for (int64_t column = 0; column < columns; ++column) totals[column] += sums[column];
    zero(sums, layout_.span());
  }
}

void TileRunner::write_sums(Range columns, const Stored<float>* targets) {
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_[i]) continue;
    const double* const totals = &totals_[i * layout_.block_columns];
    if (loop_.results[i].has_columns) {
      std::copy_n(totals, columns.size(), targets[i].wide() + columns.begin);
    } else {
      *targets[i].wide() = float(std::accumulate(totals, totals + columns.size(), 0.0));
    }
  }
}

void TileRunner::run(int64_t slice, Range rows, Range columns, const Stored<float>* targets) {
  begin_block(slice, columns);
  int64_t unflushed = 0;
  for (int64_t row = rows.begin; row < rows.end; row += layout_.rows) {
    for (int64_t column = columns.begin; column < columns.end; column += layout_.columns) {
      const LoopTile tile{row,
                          column,
                          std::min(layout_.rows, rows.end - row),
                          std::min(layout_.columns, columns.end - column),
                          row * loop_.columns + column,
                          column - columns.begin};
      prefetcher_.start(tile.size(), whole_passes_);
      place_operands(tile);
      place_results(tile, targets);
      for (const TilePass& pass : layout_.schedule.passes)
        run_pass(pass, places_.data(), {tile.rows, tile.columns, tile.columns}, prefetcher_);
      finish(tile, targets);
    }
    if (++unflushed == kTilesPerSum || row + layout_.rows >= rows.end) {
      flush_sums(columns.size());
      unflushed = 0;
    }
  }
  write_sums(columns, targets);
}

}  // namespace jaxops::cpu

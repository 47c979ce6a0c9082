// The fused loop's interpreter: assigns scratch to values, then loads, computes and stores each
// tile.
#include "ffi/cpu/ops/fused_loop/tiles.h"

#include <numeric>

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kFloatLanes = kLanes<float>, kLineValues = 16;
constexpr int64_t kBlockColumns = FusedLoopCall::kMaxRaggedColumns;  // which are one block
// Float32 sums take this many tiles, and then move into float64 ones.
constexpr int64_t kTilesPerSum = 64;

using Array = FusedLoopCall::Array;

bool is_column_vector(const Array& array) { return !array.has_rows && array.has_columns; }

// May write up to a vector too far.
void fill(float* to, float value, int64_t size) {
  for (int64_t i = 0; i < size; i += kFloatLanes) store(to + i, splat(value));
}

float sum_of(const float* values, int64_t size) {
  Vec<float> even{}, odd{};
  for_vectors<float>(size, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    even += load(values + i, lanes);
    std::swap(even, odd);
  });
  return sum_lanes(even + odd)[0];
}

}  // namespace

TileLayout::TileLayout(const FusedLoopCall& loop, int64_t l1_bytes)
    : slot(loop.values()), written(loop.values(), -1) {
  const int first_step = loop.values() - int(loop.steps.size());
  std::vector<int> last_use(loop.values()), free_slots;
  for (int value = first_step; value < loop.values(); ++value) {
    for (const int input : loop.steps[value - first_step].inputs) last_use[input] = value;
  }
  for (const Array& result : loop.results) last_use[result.value] = loop.values();
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const Array& result = loop.results[i];
    // A result that aliases an operand cannot be written until nothing more reads that operand.
    const bool waits = std::any_of(loop.operands.begin(), loop.operands.end(), [&](const Array& a) {
      return a.tensor->data == result.tensor->data && last_use[a.value] > result.value;
    });
    if (result.is_full() && !waits) written[result.value] = int(i);
  }
  for (int value = 0; value < loop.values(); ++value) {
    if (value >= first_step) {
      for (const int input : loop.steps[value - first_step].inputs) {
        if (input < first_step || last_use[input] != value) continue;
        free_slots.push_back(slot[input]);
        last_use[input] = 0;
      }
    }
    slot[value] = free_slots.empty() ? slots++ : free_slots.back();
    if (!free_slots.empty()) free_slots.pop_back();
  }

  const int64_t arrays = slots + int64_t(loop.results.size());
  const int64_t room = std::clamp<int64_t>(l1_bytes * 3 / 4 / 4 / arrays, 256, 1024);
  block_columns = round_up(ceil_div(loop.columns, ceil_div(loop.columns, kBlockColumns)), 16);
  block_columns = std::min(block_columns, loop.columns);
  columns =
      std::min(block_columns, round_up(ceil_div(block_columns, ceil_div(block_columns, room)), 16));
  rows = columns < loop.columns ? 1 : std::max<int64_t>(room / columns, 1);
  // A tile of whole vectors needs no copies.
  const int64_t whole = kFloatLanes / std::gcd(columns, kFloatLanes);
  if (rows > whole) rows -= rows % whole;
  rows = std::min(rows, loop.rows);
}

int64_t TileLayout::scratch_size(const FusedLoopCall& loop) const {
  const auto sums_rows = [](const Array& result) { return !result.has_rows; };
  return slots * size() +
         span() * (std::count_if(loop.operands.begin(), loop.operands.end(), is_column_vector) +
                   std::count_if(loop.results.begin(), loop.results.end(), sums_rows));
}

TileRunner::TileRunner(const FusedLoopCall& loop, const TileLayout& layout)
    : loop_(loop),
      layout_(layout),
      scratch_(layout.scratch_size(loop)),
      totals_(loop.results.size(), layout.block_columns),
      sources_(loop.operands.size()),
      values_(loop.values()),
      broadcast_from_(loop.operands.size()) {
  float* next = scratch_.data() + layout.slots * layout.size();
  const auto take_if = [&](bool needed) {
    return needed ? std::exchange(next, next + layout.span()) : nullptr;
  };
  for (const Array& operand : loop.operands)
    broadcasts_.push_back(take_if(is_column_vector(operand)));
  for (const Array& result : loop.results) sums_.push_back(take_if(!result.has_rows));
  for (int value = 0; value < loop.values(); ++value) values_[value] = slot_of(value);
  for (size_t i = 0; i < loop.constants.size(); ++i) {
    fill(slot_of(int(loop.operands.size() + i)), loop.constants[i], layout.size());
  }
  for (const auto& step : loop.steps) kernels_.push_back(kernel_of(step.operation));
}

void TileRunner::begin_block(int64_t slice, Range columns) {
  for (const Array& operand : loop_.operands) {
    const int i = operand.value;
    sources_[i] = loop_.slice_of(operand, slice);
    if (operand.has_rows) continue;
    const float* const first = sources_[i] + (operand.has_columns ? columns.begin : 0);
    if (std::exchange(broadcast_from_[i], first) == first) continue;
    if (!operand.has_columns) fill(slot_of(i), *first, layout_.size());
    for (int64_t row = 0; operand.has_columns && row < layout_.rows; ++row) {
      copy(broadcasts_[i] + row * columns.size(), first, columns.size());
    }
  }
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_[i]) continue;
    zero(sums_[i], layout_.span());
    zero(&totals_[i * layout_.block_columns], columns.size());
  }
}

void TileRunner::load(const LoopTile& tile) {
  next_tiles_.clear();
  for (const Array& operand : loop_.operands) {
    const int i = operand.value;
    if (operand.is_full()) {
      values_[i] = sources_[i] + tile.offset;
      next_tiles_.push_back(values_[i] + tile.size());
      if (tile.size() % kFloatLanes == 0) continue;
      copy(slot_of(i), values_[i], tile.size());
      values_[i] = slot_of(i);
    } else if (operand.has_columns) {
      values_[i] = broadcasts_[i] + tile.within;
    } else if (operand.has_rows && tile.within == 0) {
      float* const to = slot_of(i);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const Vec<float> value = splat(sources_[i][tile.row + row]);
        for_vectors<float>(tile.columns, [&](int64_t at, auto lanes) JAXOPS_LAMBDA {
          store(to + row * tile.columns + at, value, lanes);
        });
      }
    }
  }
}

void TileRunner::compute(const LoopTile& tile, float* const* targets) {
  const int64_t size = round_up(tile.size(), kFloatLanes), steps = int64_t(kernels_.size());
  if (steps == 0) return;
  for (size_t i = 0; i < loop_.results.size(); ++i) {
    if (loop_.results[i].is_full()) next_tiles_.push_back(targets[i] + tile.offset + tile.size());
  }
  // Most steps touch no new memory, so each prefetches its share of the next tile.
  const int64_t share = round_up(ceil_div(size, steps), kLineValues);
  int value = loop_.values() - int(steps);
  for (int64_t i = 0; i < steps; ++i, ++value) {
    for (const float* array : next_tiles_) {
      for (int64_t at = i * share; at < std::min(size, (i + 1) * share); at += kLineValues) {
        prefetch(array, at);
      }
    }
    const int result = size == tile.size() ? layout_.written[value] : -1;
    float* const to = result < 0 ? slot_of(value) : targets[result] + tile.offset;
    const auto& [a, b, c, d] = loop_.steps[i].inputs;
    kernels_[i](to, values_[a], values_[b], values_[c], values_[d], size);
    values_[value] = to;
  }
}

void TileRunner::finish(const LoopTile& tile, float* const* targets) {
  for (size_t i = 0; i < loop_.results.size(); ++i) {
    const Array& result = loop_.results[i];
    const float* const values = values_[result.value];
    if (sums_[i]) {
      accumulate(sums_[i] + tile.within, values, tile.size());
    } else if (!result.has_columns) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        float& total = targets[i][tile.row + row];
        total = (tile.within ? total : 0) + sum_of(values + row * tile.columns, tile.columns);
      }
    }
  }
  // Last, since these may overwrite operands that the sums read.
  for (size_t i = 0; i < loop_.results.size(); ++i) {
    const float* const values = values_[loop_.results[i].value];
    if (loop_.results[i].is_full() && values != targets[i] + tile.offset) {
      copy(targets[i] + tile.offset, values, tile.size());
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

void TileRunner::write_sums(Range columns, float* const* targets) {
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_[i]) continue;
    const double* const totals = &totals_[i * layout_.block_columns];
    if (loop_.results[i].has_columns) {
      std::copy_n(totals, columns.size(), targets[i] + columns.begin);
    } else {
      *targets[i] = float(std::accumulate(totals, totals + columns.size(), 0.0));
    }
  }
}

void TileRunner::run(int64_t slice, Range rows, Range columns, float* const* targets) {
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
      load(tile);
      compute(tile, targets);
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

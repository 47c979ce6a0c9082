// The FFI target of fused elementwise loops. It splits a loop into work items, each some rows and
// columns of one slice, or for a ragged loop, an equal share of the rows.
#include "ffi/common/calls/fused_loop.h"

#include <deque>

#include "ffi/cpu/machine.h"
#include "ffi/cpu/ops/fused_loop/tiles.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

void run(const FusedLoopCall& loop, const TileLayout& layout, const Workers& workers) {
  const int64_t slices = loop.slices.elements();
  if (slices == 0) return;
  const int64_t blocks = ceil_div(loop.columns, layout.block_columns);
  const int64_t parts =
      workers.count() == 1 || slices * blocks >= 8 * workers.count()
          ? 1
          : count_parts(ceil_div(loop.rows, layout.rows), 64, slices * blocks, workers.count());
  // A reduced result has a partial sum for each item along the axes that it reduces.
  std::deque<PartialSums<float>> copies;
  for (const auto& result : loop.results) {
    copies.emplace_back(Stored<float>(*result.tensor), result.tensor->shape.elements(),
                        (result.has_rows ? 1 : parts) * (result.has_columns ? 1 : blocks), false);
  }
  workers.for_ranges(slices * parts * blocks, 1, [&](Range items) {
    TileRunner runner(loop, layout);
    std::vector<Stored<float>> targets(loop.results.size());
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t slice = item / blocks / parts, part = item / blocks % parts;
      const int64_t block = item % blocks, first = block * layout.block_columns;
      for (size_t i = 0; i < targets.size(); ++i) {
        const auto& result = loop.results[i];
        const int64_t copy = result.has_rows ? 0 : part;
        targets[i] = copies[i].stored(result.has_columns ? copy : copy * blocks + block) +
                     slice * result.slice_size;
      }
      runner.run(slice, Range{0, loop.rows}.part(part, parts, layout.rows),
                 {first, std::min(first + layout.block_columns, loop.columns)}, targets.data());
    }
  });
  for (const auto& sums : copies) sums.add_up(workers);
}

// Each slice's first row, and then the number of rows.
std::vector<int64_t> slice_starts(const FusedLoopCall& loop) {
  std::vector<int64_t> starts{0};
  for (int64_t image = 0; image < loop.areas->shape[1]; ++image) {
    const int64_t area = loop.areas->as<int32_t>()[image];
    require(area >= 0 && starts.back() + area <= loop.rows, "image ", image, " has ", area,
            " pixels, which is negative or takes the batch past its capacity of ", loop.rows);
    starts.push_back(starts.back() + area);
  }
  starts.push_back(loop.rows);
  return starts;
}

// A part writes the sums of the slices that start in it. Those of a slice that started earlier are
// set aside, and added in order at the end.
void run_ragged(const FusedLoopCall& loop, const TileLayout& layout, const Workers& workers) {
  const std::vector<int64_t> starts = slice_starts(loop);
  const int64_t parts = workers.pieces(ceil_div(loop.rows, layout.rows));
  const int64_t slices = loop.slices.elements(), results = int64_t(loop.results.size());
  const ScratchBuffer<float> carried_sums(parts * results, loop.columns);
  const auto carried = [&](int64_t part, int64_t i) {
    return &carried_sums[(part * results + i) * loop.columns];
  };
  const auto place = [&](int64_t slice, int64_t i) {
    const auto& result = loop.results[i];
    return Stored<float>(*result.tensor) + (result.has_rows ? 0 : slice * result.slice_size);
  };
  const auto rows_of = [&](int64_t part) {
    return Range{0, loop.rows}.part(part, parts, layout.rows);
  };
  const auto first_from = [&](int64_t row) {
    return std::lower_bound(starts.begin(), starts.end(), row) - starts.begin();
  };
  workers.for_each(parts, [&](int64_t part) {
    const Range rows = rows_of(part);
    const int64_t own = first_from(rows.begin),
                  end = part + 1 < parts ? first_from(rows.end) : slices;
    TileRunner runner(loop, layout);
    std::vector<Stored<float>> targets(results);
    for (int64_t slice = own - (starts[own] > rows.begin); slice < end; ++slice) {
      for (int64_t i = 0; i < results; ++i) {
        targets[i] = slice < own && !loop.results[i].has_rows ? carried(part, i) : place(slice, i);
      }
      runner.run(slice,
                 {std::max(starts[slice], rows.begin), std::min(starts[slice + 1], rows.end)},
                 {0, loop.columns}, targets.data());
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    const int64_t first = rows_of(part).begin, own = first_from(first);
    for (int64_t i = 0; starts[own] > first && i < results; ++i) {
      const auto& result = loop.results[i];
      if (!result.has_rows)
        accumulate(place(own - 1, i).wide(), carried(part, i), result.slice_size);
    }
  }
}

Plan plan(const Call& call, const Context& context) {
  const FusedLoopCall loop(call);
  const TileLayout layout(loop, Machine::of(context).caches.l1);
  const double size = double((loop.areas ? 1 : loop.slices.elements()) * loop.rows * loop.columns);
  const Workers workers =
      context.workers.for_cost(size * (0.5 + 0.15 * double(loop.program.steps.size())));
  return {"vector",
          [loop, layout, workers] { (loop.areas ? run_ragged : run)(loop, layout, workers); }, "",
          workers.count() * layout.scratch_size(loop) * int64_t(sizeof(float))};
}

const RegisterOp kFusedLoop("fused_loop", plan);

}  // namespace
}  // namespace jaxops::cpu

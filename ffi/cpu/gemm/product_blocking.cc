// Chooses a product's orientation, block sizes and work items, and counts its work.
#include <cmath>

#include "ffi/cpu/gemm/product.h"
#include "ffi/cpu/vector/multiply_add.h"

namespace jaxops::cpu {
namespace {

// An item with more rows would gain under 1% from packing the right matrix less often.
constexpr int64_t kMaxItemRows = 1536;
// Up to here the right matrix is used too little to repay packing it.
constexpr int64_t kFewRows = kTileRows;
// The rounding error grows with the number of chunks that are added in turn.
constexpr int64_t kChunksPerSum = 256;

// Rough cycles, beside 0.5 for a vector's multiply-add: to bring a vector of an operand into the
// cache, to pack it, to add up a vector of partial sums, and to start an item.
constexpr double kFetch = 2, kPack = 4, kAddUp = 10, kItem = 600;

bool is_better_swapped(const ProductLayout& layout, int64_t lanes) {
  if (layout.prepacked || layout.has_post_ops) return false;
  // With so few rows, transposing the right matrix would take longer than the product.
  if (layout.right.column != 1 && layout.shape.rows <= lanes && layout.shape.columns > lanes)
    return true;
  return layout.target.column != 1;
}

ProductLayout transposed(ProductLayout layout) {
  std::swap(layout.shape.rows, layout.shape.columns);
  const Strides left = layout.left;
  layout.left = layout.right.transposed(), layout.right = left.transposed();
  layout.target = layout.target.transposed();
  std::swap(layout.types.left, layout.types.right);
  return layout;
}

}  // namespace

ProductBlocking::ProductBlocking(const ProductLayout& given, int64_t value_bytes,
                                 const Machine& machine, int64_t workers)
    : value_bytes_(value_bytes) {
  const int64_t lanes = kVectorBytes / value_bytes_, panel = kTileVectors * lanes;
  swapped = is_better_swapped(given, lanes);
  layout = swapped ? transposed(given) : given;
  const ProductShape& shape = layout.shape;
  const ProductTypes& types = layout.types;
  const bool whole_vectors = shape.columns % lanes == 0;
  // A wide matrix is read in place in shallow chunks, over which a long sum would lose digits.
  const bool streams_right = shape.rows <= kFewRows && shape.depth <= 16 * kChunksPerSum;
  packs_right =
      !layout.prepacked && (types.right != Storage::kWide || layout.right.column != 1 ||
                            !whole_vectors || (layout.right.row > 2 * panel && !streams_right));
  const bool lies_in_pairs = types.paired && types.left == Storage::kBFloat16 &&
                             layout.count == 1 && layout.left.column == 1 &&
                             (layout.left.row | shape.depth) % 2 == 0;
  packs_left = (types.left != Storage::kWide && !lies_in_pairs) ||
               (layout.left.column != 1 && (shape.columns > 3 * panel || kByLane));

  // A block of the right matrix takes up to half of L2.
  const int64_t block = machine.caches.l2 / 2 / value_bytes_;
  chunk = std::clamp<int64_t>(block / 2 / panel, 16, 256);
  // With few rows, fetching the right matrix is much of the work, and longer runs come faster.
  if (packs_right && layout.right.column == 1 && shape.rows <= 4 * kBandRows)
    chunk = std::min<int64_t>(chunk, 96);
  // Where it lies, a matrix is read along as many of its lines at once as a chunk is deep.
  if (!packs_left && layout.left.column != 1) chunk = std::min<int64_t>(chunk, 128);
  if (!packs_right && !layout.prepacked && layout.right.row > 2 * panel)
    chunk = std::max<int64_t>(lanes, 8);
  chunk <<= types.paired;
  depth = {shape.depth, 1, lanes << types.paired};
  const int64_t deepest = Split::at_most(shape.depth, chunk, depth.multiple).largest();
  const bool narrows = types.target != Storage::kWide;
  stages = (layout.target.column != 1 || narrows || !whole_vectors) && shape.depth > deepest;
  // With 16 registers, prefetching takes a few percent, which only a large operand repays.
  const auto prefetches = [&](int64_t values) {
    return kRegisters > 16 || values * value_bytes_ > 8 * machine.caches.l2;
  };
  prefetches_left = prefetches(shape.rows * shape.depth);
  // Converting fills the CPU's window of instructions, so it would otherwise wait for each load.
  prefetches_right = !layout.prepacked &&
                     (types.right != Storage::kWide || prefetches(shape.depth * shape.columns));

  columns = Split::at_most(shape.columns, block / count_steps(deepest, types.paired), panel);
  const int64_t staged_rows = std::max<int64_t>(block / columns.largest(), kBandRows);
  rows = Split::at_most(shape.rows,
                        stages && !narrows ? std::min(staged_rows, kMaxItemRows) : kMaxItemRows,
                        kTileRows);
  divide(workers);
}

// Tries finer cuts along each axis, and keeps the one that would end soonest.
void ProductBlocking::divide(int64_t workers) {
  const ProductShape& shape = layout.shape;
  const double lanes = double(kVectorBytes / value_bytes_);
  const bool is_dense = layout.target.column == 1 && layout.target.row == shape.columns;
  const bool splits_depth = layout.count == 1 && is_dense && !layout.has_post_ops;
  if (splits_depth) depth.parts = ceil_div(shape.depth, kChunksPerSum * 128);
  if (workers == 1) return;

  const auto cycles = [&](const Split& m, const Split& n, const Split& k) {
    const double height = double(m.largest()), vectors = std::ceil(double(n.largest()) / lanes);
    const double right = vectors * (kFetch + packs_right * kPack);
    const double left = height / lanes * (kFetch + packs_left * kPack);
    const double item = double(count_steps(k.largest(), layout.types.paired)) *
                            (0.5 * height * vectors + right + left) +
                        2 * height * vectors + kItem;
    const double partial = double((k.parts - 1) * shape.rows * shape.columns) / lanes;
    // Cores differ in speed, so the last item ends a little after the others.
    const int64_t turns = ceil_div(layout.count * m.parts * n.parts * k.parts, workers);
    return item * (double(turns) + 0.15) + kAddUp * partial / double(workers) +
           (k.parts > 1) * 8 * kItem;
  };
  // A ragged batch is cut again in each run, so only likely cuts are tried: ever fewer as the
  // parts get many, and the rows so that each worker gets a few items.
  const Split coarse_rows = rows, coarse_columns = columns, coarse_depth = depth;
  const int64_t enough = ceil_div(4 * workers, layout.count);
  const int64_t most_rows = std::max(shape.rows / kTileRows, rows.parts);
  const int64_t most_columns =
      std::max(std::min(shape.columns / columns.multiple, enough), columns.parts);
  const int64_t most_depth =
      std::max(splits_depth ? std::min(shape.depth / 128, enough) : 1, depth.parts);
  double best = std::numeric_limits<double>::infinity();
  for (Split k = coarse_depth; k.parts <= most_depth;
       k.parts += std::min(k.parts, workers - k.parts % workers)) {
    for (Split n = coarse_columns; n.parts <= most_columns;
         n.parts += n.parts < 16 ? 1 : 8 - n.parts % 8) {
      const int64_t others = layout.count * k.parts * n.parts;
      const int64_t fewest_turns = ceil_div(others * coarse_rows.parts, workers);
      for (int64_t turns = fewest_turns; turns < fewest_turns + 3; ++turns) {
        const Split m{shape.rows, std::min(turns * workers / others, most_rows), rows.multiple};
        if (const double time = cycles(m, n, k); time < best)
          best = time, rows = m, columns = n, depth = k;
      }
    }
  }
}

int64_t ProductBlocking::workspace_bytes(int64_t workers) const {
  const int64_t deepest = count_steps(std::min(chunk, depth.largest()), layout.types.paired);
  const bool narrows = layout.types.target != Storage::kWide;
  const int64_t own =
      packs_left * kBandRows * deepest +
      (packs_right * deepest + stages * rows.largest() + narrows * kBandRows) * columns.largest();
  const int64_t partial =
      (depth.parts - (depth.parts == 1 || !narrows)) * layout.shape.rows * layout.shape.columns;
  return (std::min(workers, items()) * own + partial) * value_bytes_;
}

Work ProductBlocking::work() const {
  const ProductShape& shape = layout.shape;
  const int64_t lanes = kVectorBytes / value_bytes_;
  const double chunks = double(depth.parts * ceil_div(depth.largest(), chunk));
  const double bands = double(rows.parts * ceil_div(rows.largest(), kBandRows));
  const double vectors = double(ceil_div(shape.columns, lanes));
  const int64_t steps = count_steps(shape.depth, layout.types.paired);
  Work one = product_work<float>(bands * chunks, double(shape.rows) / bands,
                                 int64_t(vectors) * kLanes<float>, double(steps) / chunks);
  const auto packing = [](const Strides& of) {
    return of.column == 1 ? Cost::kPack : Cost::kPackTransposed;
  };
  one.add(packing(layout.right), packs_right * double(rows.parts * steps) * vectors);
  one.add(packing(layout.left),
          packs_left * double(columns.parts * shape.rows) * double(steps) / double(lanes));
  one.add(Cost::kPack, double((depth.parts - 1) * shape.rows) * vectors);
  const bool writes_later = layout.types.target != Storage::kWide && !layout.types.paired;
  one.add(Cost::kCopy, writes_later * double(shape.rows) * vectors);
  one.add(Cost::kPass, 1);
  Work all;
  all.add(one, double(layout.count));
  return all;
}

}  // namespace jaxops::cpu

// Runs a product's work items. An item keeps a block of the right matrix in L2, and takes the left
// one past it a band of rows at a time.
#include "ffi/cpu/gemm/product.h"

#include <optional>

#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

template <typename S>
class ProductItem {
  using Multiplied = typename ProductTypes<S>::Multiplied;
  using Summed = typename ProductTypes<S>::Summed;
  using Right = RightMatrix<Multiplied>;
  static constexpr bool kConverts = !std::is_same_v<S, Multiplied>;

 public:
  ProductItem(const ProductBlocking& blocking, const ProductOperands<S>& operands, Range rows,
              Range columns, Range depth)
      : blocking_(blocking),
        layout_(blocking.layout),
        operands_(operands),
        rows_(rows),
        columns_(columns),
        depth_(depth),
        chunks_(Split::at_most(depth.size(), blocking.chunk, kLanes<Multiplied>)),
        bands_(Split::at_most(rows.size(), kBandRows, 4 * kTileRows)) {}

  // `sums` is where the item's first sum builds up.
  void run(Summed* sums, int64_t pitch, const PostOps<Summed>* post_ops) {
    const int64_t most = chunks_.largest();
    const ScratchBuffer<Multiplied> lefts(blocking_.packs_left * bands_.largest(),
                                          padded_pitch<Multiplied>(most));
    const ScratchBuffer<Multiplied> rights(blocking_.packs_right *
                                           Right::packed_size(most, columns_.size()));
    for (int64_t c = 0; c < chunks_.parts; ++c) {
      const Range depth = chunks_[c].shifted(depth_.begin);
      const Right right = right_block(depth, rights.data());
      for (int64_t b = 0; b < bands_.parts; ++b) {
        const Range band = bands_[b];
        const ProductShape shape{band.size(), columns_.size(), depth.size()};
        const auto left = left_block(band.shifted(rows_.begin), depth, lefts.data());
        prefetcher_.clear();
        enqueue_prefetch(c, b);
        prefetcher_.pace(shape.products());
        const bool finishes = post_ops && c + 1 == chunks_.parts;
        const auto own =
            finishes ? std::optional(post_ops->part(band.begin, 0, columns_.size())) : std::nullopt;
        multiply(shape, left, right, sums + band.begin * pitch, pitch, c > 0,
                 prefetcher_.empty() ? nullptr : &prefetcher_, own ? &*own : nullptr);
      }
    }
  }

 private:
  Right right_block(Range depth, Multiplied* buffer) const {
    const Strides& strides = layout_.right;
    const S* const first = operands_.right + strides.at(depth.begin, columns_.begin);
    if constexpr (!kConverts) {
      if (layout_.prepacked) {
        const PackedMatrices<S> whole{operands_.right, layout_.shape.depth, layout_.shape.columns};
        return whole.part(0, depth.begin, columns_.begin);
      }
      if (!blocking_.packs_right) return Right::row_major(first, strides.row);
    }
    const Right packed = Right::packed(buffer, depth.size(), columns_.size());
    const bool transposed = strides.column != 1;
    pack_panels(buffer, packed, first, transposed ? strides.column : strides.row, depth.size(),
                columns_.size(), transposed);
    return packed;
  }

  LeftMatrix<Multiplied> left_block(Range rows, Range depth, Multiplied* buffer) const {
    const Strides& strides = layout_.left;
    const S* const first = operands_.left + strides.at(rows.begin, depth.begin);
    if constexpr (!kConverts) {
      if (!blocking_.packs_left) return {first, strides.row, strides.column};
    }
    const int64_t pitch = padded_pitch<Multiplied>(chunks_.largest());
    const bool transposed = strides.column != 1;
    pack_panels(buffer, Right::row_major(buffer, pitch), first,
                transposed ? strides.column : strides.row, rows.size(), depth.size(), transposed);
    return {buffer, pitch, 1};
  }

  void enqueue(const S* data, const Strides& strides, Range rows, Range columns) {
    const S* const first = data + strides.at(rows.begin, columns.begin);
    strides.column == 1 ? prefetcher_.add(first, columns.size(), rows.size(), strides.row)
                        : prefetcher_.add(first, rows.size(), columns.size(), strides.column);
  }

  // The next band of the left matrix, and this band's share of the next block of the right one.
  void enqueue_prefetch(int64_t chunk, int64_t band) {
    const bool is_last = band + 1 == bands_.parts, continues = chunk + 1 < chunks_.parts;
    if (blocking_.prefetches_left && (!is_last || continues)) {
      enqueue(operands_.left, layout_.left, bands_[is_last ? 0 : band + 1].shifted(rows_.begin),
              chunks_[chunk + is_last].shifted(depth_.begin));
    }
    if (!continues || !blocking_.prefetches_right) return;
    const Range next = chunks_[chunk + 1].shifted(depth_.begin).part(band, bands_.parts);
    enqueue(operands_.right, layout_.right, next, columns_);
  }

  const ProductBlocking& blocking_;
  const ProductLayout& layout_;
  const ProductOperands<S>& operands_;
  const Range rows_, columns_, depth_;
  const Split chunks_, bands_;
  Prefetcher prefetcher_;
};

template <typename S, typename Summed>
void store_sums(S* target, const Strides& strides, const Summed* sums, int64_t pitch, int64_t rows,
                int64_t columns) {
  for (int64_t i = 0; i < rows; ++i, sums += pitch) {
    S* const row = target + i * strides.row;
    for (int64_t j = 0; j < columns && strides.column != 1; ++j)
      write(row + j * strides.column, splat(sums[j]), 1);
    for_vectors<Summed>(strides.column == 1 ? columns : 0,
                        [=](int64_t j, auto lanes)
                            JAXOPS_LAMBDA { write(row + j, load(sums + j, lanes), lanes); });
  }
}

template <typename S>
void run_item(const ProductBlocking& blocking, const ProductOperands<S>& operands, Range rows,
              Range columns, Range depth) {
  using Summed = typename ProductTypes<S>::Summed;
  const Strides& strides = blocking.layout.target;
  ProductItem<S> item(blocking, operands, rows, columns, depth);
  const int64_t pitch = padded_pitch<Summed>(columns.size());
  const ScratchBuffer<Summed> staged(blocking.stages * rows.size(), pitch);
  S* const first = operands.target + strides.at(rows.begin, columns.begin);
  if constexpr (std::is_same_v<S, Summed>) {
    if (strides.column == 1) {
      const auto post_ops = PostOps<S>(operands.target, strides.row, 0, operands.bias,
                                       operands.residual, operands.activation)
                                .part(rows.begin, columns.begin, columns.size());
      return blocking.stages ? item.run(staged.data(), pitch, &post_ops)
                             : item.run(first, strides.row, &post_ops);
    }
  }
  item.run(staged.data(), pitch, nullptr);
  store_sums(first, strides, staged.data(), pitch, rows.size(), columns.size());
}

}  // namespace

template <typename S>
void run_products(const ProductBlocking& blocking,
                  const std::function<ProductOperands<S>(int64_t)>& operands,
                  const Workers& workers) {
  const auto run = [&](auto&& target_of) {
    workers.for_each(blocking.items(), [&](int64_t item) {
      FlatIndex flat{item};
      const Range columns = blocking.columns[flat.next_coordinate(blocking.columns.parts)];
      const Range rows = blocking.rows[flat.next_coordinate(blocking.rows.parts)];
      const int64_t part = flat.next_coordinate(blocking.depth.parts);
      ProductOperands<S> own = operands(flat.rest);
      if (blocking.swapped) std::swap(own.left, own.right);
      own.target = target_of(own.target, part);
      run_item(blocking, own, rows, columns, blocking.depth[part]);
    });
  };
  if constexpr (std::is_same_v<S, typename ProductTypes<S>::Summed>) {
    if (blocking.depth.parts > 1) {
      const ProductShape& shape = blocking.layout.shape;
      const PartialSums<S> partial(operands(0).target, shape.rows * shape.columns,
                                   blocking.depth.parts);
      run([&](S*, int64_t part) { return partial[part]; });
      return partial.add_up(workers);
    }
  }
  run([](S* target, int64_t) { return target; });
}

#define JAXOPS_INSTANTIATE(S)                        \
  template void run_products(const ProductBlocking&, \
                             const std::function<ProductOperands<S>(int64_t)>&, const Workers&);
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)
JAXOPS_INSTANTIATE(BFloat16)
JAXOPS_INSTANTIATE(Float16)

}  // namespace jaxops::cpu

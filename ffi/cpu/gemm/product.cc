// Runs a product's work items. An item keeps a block of the right matrix in L2, and takes the left
// one past it a band of rows at a time.
#include "ffi/cpu/gemm/product.h"

#include <optional>

#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

template <typename T>
class ProductItem {
  using Right = RightMatrix<T>;

 public:
  ProductItem(const ProductBlocking& blocking, const ProductOperands<T>& operands, Range rows,
              Range columns, Range depth)
      : blocking_(blocking),
        layout_(blocking.layout),
        operands_(operands),
        rows_(rows),
        columns_(columns),
        depth_(depth),
        chunks_(Split::at_most(depth.size(), blocking.chunk, blocking.depth.multiple)),
        bands_(Split::at_most(rows.size(), kBandRows, 4 * kTileRows)),
        paired_(layout_.types.paired),
        left_pitch_(padded_pitch<T>(count_steps(chunks_.largest(), paired_))),
        pitch_(padded_pitch<T>(columns.size())),
        writes_later_(!PostOps<T>::takes(operands.target, paired_) ||
                      !PostOps<T>::takes(operands.residual, paired_) || layout_.target.column != 1),
        finished_(writes_later_ * bands_.largest(), pitch_) {}

  void run() {
    const ScratchBuffer<T> lefts(blocking_.packs_left * bands_.largest(), left_pitch_);
    const ScratchBuffer<T> rights(blocking_.packs_right *
                                  Right::packed_size(chunks_.largest(), columns_.size(), paired_));
    const bool stages = (blocking_.stages || writes_later_) && chunks_.parts > 1;
    const ScratchBuffer<T> staged(stages * rows_.size(), pitch_);
    for (int64_t c = 0; c < chunks_.parts; ++c) {
      const Range depth = chunks_[c].shifted(depth_.begin);
      const Right right = right_block(depth, rights.data());
      for (int64_t b = 0; b < bands_.parts; ++b) {
        const Range band = bands_[b], rows = band.shifted(rows_.begin);
        const ProductShape shape{band.size(), columns_.size(), depth.size()};
        const auto left = left_block(rows, depth, lefts.data());
        const bool finishes = c + 1 == chunks_.parts;
        prefetcher_.clear();
        if (finishes && writes_later_) enqueue(operands_.target, layout_.target, rows, columns_);
        enqueue_prefetch(c, b);
        prefetcher_.pace(shape.products());
        const auto own = finishes ? std::optional(post_ops(rows)) : std::nullopt;
        multiply(shape, left, right,
                 stages ? &staged[band.begin * pitch_] : of(operands_.target, rows).wide(),
                 stages ? pitch_ : layout_.target.row, c > 0,
                 prefetcher_.empty() ? nullptr : &prefetcher_, own ? &*own : nullptr);
        if (finishes && writes_later_) write_finished(rows);
      }
    }
  }

 private:
  // These rows' part of a matrix that is laid out as the target is.
  Stored<T> of(Stored<T> matrix, Range rows) const {
    return matrix ? matrix + layout_.target.at(rows.begin, columns_.begin) : matrix;
  }
  StoredRows finished_rows(Range rows) const {
    return {columns_.size(), rows.size(), layout_.target.row, pitch_};
  }

  PostOps<T> post_ops(Range rows) const {
    const T* const bias = operands_.bias ? operands_.bias + columns_.begin : nullptr;
    const Stored<T> residual = of(operands_.residual, rows);
    if (!writes_later_) {
      return {of(operands_.target, rows), layout_.target.row, columns_.size(), bias, residual,
              operands_.activation};
    }
    T* const band = finished_.data();
    if (residual) residual.read(band, finished_rows(rows));
    return {band, pitch_, columns_.size(), bias, residual ? band : nullptr, operands_.activation};
  }

  void write_finished(Range rows) const {
    const Stored<T> first = of(operands_.target, rows);
    if (layout_.target.column == 1) return first.write(finished_.data(), finished_rows(rows));
    for (int64_t i = 0; i < rows.size(); ++i) {
      (first + i * layout_.target.row)
          .write(&finished_[i * pitch_], {1, columns_.size(), layout_.target.column, 1});
    }
  }

  Right right_block(Range depth, T* buffer) const {
    if (layout_.prepacked) {
      const PackedMatrices<T> whole{operands_.right.wide(), layout_.shape.depth,
                                    layout_.shape.columns, paired_};
      return whole.part(0, depth.begin, columns_.begin);
    }
    const Strides& strides = layout_.right;
    const Stored<T> first = operands_.right + strides.at(depth.begin, columns_.begin);
    if (!blocking_.packs_right) return Right::row_major(first.wide(), strides.row);
    const Right packed = Right::packed(buffer, depth.size(), columns_.size(), paired_);
    const bool transposed = strides.column != 1;
    pack_panels(buffer, packed, first, transposed ? strides.column : strides.row, depth.size(),
                columns_.size(), transposed);
    return packed;
  }

  LeftMatrix<T> left_block(Range rows, Range depth, T* buffer) const {
    const Strides& strides = layout_.left;
    const Stored<T> first = operands_.left + strides.at(rows.begin, depth.begin);
    if (!blocking_.packs_left) return {first.wide(), strides.row >> paired_, strides.column};
    const bool transposed = strides.column != 1;
    return pack_rows(buffer, left_pitch_, first, transposed ? strides.column : strides.row,
                     rows.size(), depth.size(), transposed, paired_);
  }

  void enqueue(Stored<T> data, const Strides& strides, Range rows, Range columns) {
    const Stored<T> first = data + strides.at(rows.begin, columns.begin);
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
  const ProductOperands<T>& operands_;
  const Range rows_, columns_, depth_;
  const Split chunks_, bands_;
  const bool paired_;
  const int64_t left_pitch_, pitch_;
  // The microkernels write only whole rows of some types, so others go through a band.
  const bool writes_later_;
  const ScratchBuffer<T> finished_;
  Prefetcher prefetcher_;
};

}  // namespace

template <typename T>
void run_products(const ProductBlocking& blocking,
                  const std::function<ProductOperands<T>(int64_t)>& operands,
                  const Workers& workers) {
  const ProductShape& shape = blocking.layout.shape;
  // Only a lone product is cut along its depth.
  const PartialSums<T> partial(operands(0).target, shape.rows * shape.columns, blocking.depth.parts,
                               false);
  workers.for_each(blocking.items(), [&](int64_t item) {
    FlatIndex flat{item};
    const Range columns = blocking.columns[flat.next_coordinate(blocking.columns.parts)];
    const Range rows = blocking.rows[flat.next_coordinate(blocking.rows.parts)];
    const int64_t part = flat.next_coordinate(blocking.depth.parts);
    ProductOperands<T> own = operands(flat.rest);
    if (blocking.swapped) std::swap(own.left, own.right);
    if (blocking.depth.parts > 1) own.target = partial.stored(part);
    ProductItem<T>(blocking, own, rows, columns, blocking.depth[part]).run();
  });
  partial.add_up(workers);
}

#define JAXOPS_INSTANTIATE(T)                        \
  template void run_products(const ProductBlocking&, \
                             const std::function<ProductOperands<T>(int64_t)>&, const Workers&);
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)

}  // namespace jaxops::cpu

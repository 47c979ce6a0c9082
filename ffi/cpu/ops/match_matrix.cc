// match_matrix: the pairwise dot products of two ragged batches of sequences, and their gradients.
#include "ffi/common/calls/match_matrix.h"

#include "ffi/cpu/batch/row_partition.h"
#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

using Computed = MatchMatrixCall::Computed;

// A matrix for each t: element (row, column) is at data[t * step + row * down + column * across].
template <typename T>
struct BatchedMatrix {
  Stored<T> data;
  int64_t step, down, across;

  Stored<T> at(int64_t t, int64_t row, int64_t column) const {
    return data + (t * step + row * down + column * across);
  }
  BatchedMatrix transposed() const { return {data, step, across, down}; }
};

// c[t] = a[t] b[t] on the given rows, summed over t if `summed`. b is contiguous one way.
template <typename T>
void batched_multiply(const BatchedMatrix<T>& a, const BatchedMatrix<T>& b,
                      const BatchedMatrix<T>& c, int64_t count, bool summed, Range rows,
                      int64_t columns, int64_t depth) {
  constexpr int64_t kRows = 96, kColumns = 128, kDepth = 128;
  const ScratchBuffer<T> sums(kRows, kColumns),
      panels(RightMatrix<T>::packed_size(kDepth, kColumns)),
      lefts(a.data.converts() * kRows, kDepth);
  const void* packed = nullptr;
  const auto add_product = [&](int64_t t, int64_t row, int64_t column, ProductShape block) {
    for (int64_t k = 0; k < depth; k += kDepth) {
      block.depth = std::min(kDepth, depth - k);
      const auto right = RightMatrix<T>::packed(panels.data(), block.depth, block.columns);
      if (const Stored<T> from = b.at(t, k, column);
          std::exchange(packed, from.data()) != from.data()) {
        const bool transposed = b.across != 1;
        pack_panels(panels.data(), right, from, transposed ? b.across : b.down, block.depth,
                    block.columns, transposed);
      }
      LeftMatrix<T> left{a.at(t, row, k).wide(), a.down, a.across};
      for (int64_t i = 0; a.data.converts() && i < block.rows; ++i) {
        a.at(t, row + i, k).read(&lefts[i * kDepth], {1, block.depth, a.across, 1});
        left = {lefts.data(), kDepth, 1};
      }
      multiply<T>(block, left, right, sums.data(), round_up(block.columns, kLanes<T>), true);
    }
  };
  for (int64_t column = 0; column < columns; column += kColumns) {
    for (int64_t row = rows.begin; row < rows.end; row += kRows) {
      const ProductShape block{std::min(kRows, rows.end - row),
                               std::min(kColumns, columns - column), 0};
      const int64_t pitch = round_up(block.columns, kLanes<T>);
      for (int64_t out = 0; out < (summed ? 1 : count); ++out) {
        zero(sums.data(), block.rows * pitch);
        for (int64_t t = out; t < (summed ? count : out + 1); ++t)
          add_product(t, row, column, block);
        for (int64_t i = 0; i < block.rows; ++i) {
          c.at(out, row + i, column).write(&sums[i * pitch], {1, block.columns, c.across, 1});
        }
      }
    }
  }
}

// Left's or right's sequences, each as one column of pixels, with the matrices as their outputs.
ImageList sequences(const MatchMatrixCall& call, Computed side) {
  const bool left = side == Computed::kLeft;
  const auto length = [](const RaggedSizes& sizes, int64_t i) {
    return volume(checked_size(sizes, i));
  };
  const auto describe = [&](int64_t i) {
    const int64_t m = length(call.left_sizes, i), n = length(call.right_sizes, i);
    return Image{{1, left ? m : n, 1}, {1, m, n}};
  };
  return {left ? call.left_rows : call.right_rows,
          call.out_rows,
          call.left_sizes.images,
          {0, call.out_rows.members},
          describe};
}

template <Computed kComputed>
void run(const MatchMatrixCall& call, const Workers& workers) {
  const ImageList lefts = sequences(call, Computed::kLeft),
                  rights = sequences(call, Computed::kRight);
  const int64_t count = call.count(), depth = call.depth();
  const auto fill = [&](const ImageSlice& slice) {
    with_wide_type(call.result->type, [&](auto type) {
      using T = decltype(type);
      const Image left = lefts[slice.index], right = rights[slice.index];
      const int64_t m = left.output[1], n = left.output[2];
      const BatchedMatrix<T> l{Stored<T>(*call.left) + left.input_start * count * depth, depth,
                               count * depth, 1};
      const BatchedMatrix<T> r{Stored<T>(*call.right) + right.input_start * depth, 0, depth, 1};
      const BatchedMatrix<T> o{Stored<T>(*call.out) + left.output_start * count, 1, n * count,
                               count};
      if constexpr (kComputed == Computed::kOut) {
        batched_multiply(l, r.transposed(), o, count, false, slice.rows, n, depth);
      } else if constexpr (kComputed == Computed::kLeft) {
        batched_multiply(o, r, l, count, false, slice.rows, depth, n);
      } else {
        batched_multiply(o.transposed(), l, r, count, true, slice.rows, depth, m);
      }
    });
  };
  const RowPartition partition{/*rank=*/2, /*transposed=*/kComputed != Computed::kOut,
                               /*whole_pixels=*/true};
  partition.write(kComputed == Computed::kRight ? rights : lefts, *call.result, workers, fill);
}

template <Computed kComputed>
Plan plan(const Call& raw, const Context& context) {
  const MatchMatrixCall call(raw, kComputed);
  const Workers workers = context.workers.for_cost(double(call.out->shape.elements()) *
                                                   (1 + 0.1 * double(call.depth())));
  return {"gemm", [=] { run<kComputed>(call, workers); }};
}

const RegisterOp kOps[] = {{"match_matrix", plan<Computed::kOut>},
                           {"match_matrix_left_grad", plan<Computed::kLeft>},
                           {"match_matrix_right_grad", plan<Computed::kRight>}};

}  // namespace
}  // namespace jaxops::cpu

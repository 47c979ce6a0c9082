// The products of two ragged batches of sequences, and their gradients.
#include "ffi/common/calls/match_matrix.h"

#include "ffi/cpu/batch/row_partition.h"
#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

using Face = MatchMatrixCall::Face;

// A matrix for each t: element (row, column) is at data[t * step + row * down + column * across].
template <typename T>
struct Stack {
  T* data;
  int64_t step, down, across;

  T* at(int64_t t, int64_t row, int64_t column) const {
    return data + t * step + row * down + column * across;
  }
  Stack transposed() const { return {data, step, across, down}; }
};

// c[t] = a[t] b[t] on the given rows, summed over t if `summed`. b is contiguous one way.
template <typename T>
void multiply_stacks(const Stack<T>& a, const Stack<T>& b, const Stack<T>& c, int64_t count,
                     bool summed, Range rows, int64_t columns, int64_t depth) {
  constexpr int64_t kRows = 96, kColumns = 128, kDepth = 128;
  const Scratch<T> sums(kRows, kColumns), panels(RightMatrix<T>::packed_size(kDepth, kColumns));
  const T* packed = nullptr;
  const auto add_product = [&](int64_t t, int64_t row, int64_t column, ProductShape block) {
    for (int64_t k = 0; k < depth; k += kDepth) {
      block.depth = std::min(kDepth, depth - k);
      const auto right = RightMatrix<T>::packed(panels.data(), block.depth, block.columns);
      if (const T* from = b.at(t, k, column); std::exchange(packed, from) != from) {
        const bool transposed = b.across != 1;
        pack_panels(panels.data(), right, from, transposed ? b.across : b.down, block.depth,
                    block.columns, transposed);
      }
      multiply<T>(block, LeftMatrix<T>{a.at(t, row, k), a.down, a.across}, right, sums.data(),
                  round_up(block.columns, kLanes<T>), true);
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
          T* to = c.at(out, row + i, column);
          for (int64_t j = 0; j < block.columns; ++j) to[j * c.across] = sums[i * pitch + j];
        }
      }
    }
  }
}

// Left's or right's sequences, each as one column of pixels, with the matrices as their outputs.
Images sequences(const MatchMatrixCall& call, Face side) {
  const bool left = side == Face::kLeft;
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

template <Face kFace>
void run(const MatchMatrixCall& call, const Workers& workers) {
  const Images lefts = sequences(call, Face::kLeft), rights = sequences(call, Face::kRight);
  const int64_t count = call.count(), depth = call.depth();
  const auto fill = [&](const Slab& slab) {
    with_wide_type(call.result->type, [&](auto type) {
      using T = decltype(type);
      const Image left = lefts[slab.index], right = rights[slab.index];
      const int64_t m = left.output[1], n = left.output[2];
      const Stack<T> l{call.left->as<T>() + left.input_start * count * depth, depth, count * depth,
                       1};
      const Stack<T> r{call.right->as<T>() + right.input_start * depth, 0, depth, 1};
      const Stack<T> o{call.out->as<T>() + left.output_start * count, 1, n * count, count};
      if constexpr (kFace == Face::kOut) {
        multiply_stacks(l, r.transposed(), o, count, false, slab.rows, n, depth);
      } else if constexpr (kFace == Face::kLeft) {
        multiply_stacks(o, r, l, count, false, slab.rows, depth, n);
      } else {
        multiply_stacks(o.transposed(), l, r, count, true, slab.rows, depth, m);
      }
    });
  };
  const Slabs slabs{/*rank=*/2, /*transposed=*/kFace != Face::kOut, /*whole_pixels=*/true};
  slabs.write(kFace == Face::kRight ? rights : lefts, *call.result, workers, fill);
}

template <Face kFace>
Plan plan(const Call& raw, const Context& context) {
  const MatchMatrixCall call(raw, kFace);
  const Workers workers = context.workers.for_cost(double(call.out->shape.elements()) *
                                                   (1 + 0.1 * double(call.depth())));
  return {"gemm", [=] { run<kFace>(call, workers); }};
}

const RegisterOp kOps[] = {{"match_matrix", plan<Face::kOut>},
                           {"match_matrix_left_grad", plan<Face::kLeft>},
                           {"match_matrix_right_grad", plan<Face::kRight>}};

}  // namespace
}  // namespace jaxops::cpu

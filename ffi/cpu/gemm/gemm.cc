// GEMM microkernels, the loops that cover a block with them, and the packing of the right operand.
#include "ffi/cpu/gemm/gemm.h"

#include "ffi/cpu/vector/transpose.h"

namespace jaxops::cpu {
namespace {

// Each calls `step(value)` for each of `depth` columns, where `value(i)` is row i's, or
// `skip(count)` for columns of zeros.
template <int kRows, typename T, typename Step, typename Skip>
JAXOPS_INLINE void for_each_k(const LeftMatrix<T>& left, int64_t depth, Step&& step, Skip&&) {
  // Two bases and one index reach all six rows.
  const T *upper = left.data, *lower = upper + (kRows > 3 ? 3 : 0) * left.row_step;
#pragma GCC unroll 4
  for (int64_t k = depth; k > 0; --k) {
    step([&](auto i) JAXOPS_LAMBDA { return (i < 3 ? upper : lower)[i % 3 * left.row_step]; });
    upper += left.depth_step;
    lower += left.depth_step;
    asm("" : "+r"(upper), "+r"(lower));  // stops a register for each address, which spills
  }
}

template <int kRows, typename T, typename Step, typename Skip>
JAXOPS_INLINE void for_each_k(const LeftRows<T>& left, int64_t depth, Step&& step, Skip&& skip) {
  const int64_t end = left.offset + left.length;
  for (const T* const* starts = left.starts; depth > 0;
       depth -= left.length, starts += left.pitch) {
    const T* rows[kRows];
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA { rows[i] = starts[i]; });
    if (rows[kRows / 2] == left.zeros &&
        std::all_of(starts, starts + kRows, [&](const T* row) { return row == left.zeros; })) {
      skip(left.length);
      continue;
    }
    int64_t k = left.offset;
    do {
      step([&](auto i) JAXOPS_LAMBDA { return rows[i][k]; });
      asm("" : "+r"(k));
    } while (++k < end);
  }
}

template <int kRows, typename T, typename Step, typename Skip>
JAXOPS_INLINE void for_each_k(const LeftColumns<T>& left, int64_t depth, Step&& step, Skip&&) {
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const T* column = left.starts[k] + left.offset;
    asm("" : "+r"(column));
    step([&](auto i) JAXOPS_LAMBDA { return column[i]; });
  }
}

template <int kRows, int kVectors>
constexpr bool kInterleavesPrefetch = kRows * kVectors > 12;
constexpr int64_t kMaxLines = 256;

template <int kRows, int kVectors, typename T>
JAXOPS_INLINE void store_with_post_ops(Vec<T> (&tile)[kRows][kVectors], const PostOps<T>& post_ops,
                                       int64_t row) {
  const int64_t pitch = post_ops.pitch, last = post_ops.columns - (kVectors - 1) * kLanes<T>;
  const auto lanes = [=](int j) JAXOPS_LAMBDA { return j + 1 < kVectors ? kLanes<T> : last; };
  const auto each = [&](auto body) JAXOPS_LAMBDA {
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      unroll<kVectors>([&](auto j)
                           JAXOPS_LAMBDA { body(tile[i][j], i * pitch + j * kLanes<T>, j); });
    });
  };
  if (const T* const bias = post_ops.bias) {
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
      const Vec<T> offset = load(bias + j * kLanes<T>, lanes(j));
      unroll<kRows>([&](auto i) JAXOPS_LAMBDA { tile[i][j] += offset; });
    });
  }
  if (post_ops.residual) {
    const T* const residual = post_ops.residual + row * pitch;
    each([&](Vec<T>& sum, int64_t at, int j)
             JAXOPS_LAMBDA { sum += load(residual + at, lanes(j)); });
  }
  T* const target = post_ops.target + row * pitch;
  const Vec<T> low = splat(post_ops.low), high = splat(post_ops.high);
  each([&](Vec<T>& sum, int64_t at, int j)
           JAXOPS_LAMBDA { store(target + at, min(high, max(low, sum)), lanes(j)); });
}

template <int kRows, int kVectors, typename T, typename Left>
JAXOPS_INLINE void multiply_tile(int64_t depth, const Left& left, const T* right,
                                 int64_t right_step, T* sums, int64_t pitch, bool add,
                                 Prefetcher* prefetcher, int64_t lines, const PostOps<T>* post_ops,
                                 int64_t row) {
  // A large tile leaves issue slots free, so it prefetches one line in each step, not all up front.
  const char* wanted[kMaxLines];
  const char **next = wanted, **last = wanted;
  if (prefetcher && !kInterleavesPrefetch<kRows, kVectors>) prefetcher->fetch(lines);
  if (prefetcher && kInterleavesPrefetch<kRows, kVectors>)
    prefetcher->take(lines, [&](const char* line) JAXOPS_LAMBDA { *last++ = line; });
  Vec<T> tile[kRows][kVectors];
  const T* const written = post_ops ? post_ops->target + row * post_ops->pitch : sums;
  const int64_t written_pitch = post_ops ? post_ops->pitch : pitch;
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
      if (j * kVectorBytes % kCacheLine == 0)
        __builtin_prefetch(written + i * written_pitch + j * kLanes<T>, 1);
      tile[i][j] = Vec<T>{};
    });
  });
  for_each_k<kRows>(
      left, depth,
      [&](auto value) JAXOPS_LAMBDA {
        Vec<T> columns[kVectors];
        unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { columns[j] = load(right + j * kLanes<T>); });
        unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
          const T factor = value(i);
          unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
            tile[i][j] = multiply_add(tile[i][j], columns[j], factor);
          });
        });
        right += right_step;
        if (kInterleavesPrefetch<kRows, kVectors> && next < last) prefetch(*next++);
        asm("" : "+r"(right));
      },
      [&](int64_t count) JAXOPS_LAMBDA { right += count * right_step; });
  // Adding the earlier sums last, rather than starting from them, halves the rounding error's
  // growth.
  if (add) {
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      unroll<kVectors>([&](auto j)
                           JAXOPS_LAMBDA { tile[i][j] += load(sums + i * pitch + j * kLanes<T>); });
    });
  }
  if constexpr (!std::is_same_v<Left, LeftColumns<T>>) {
    if (post_ops) return store_with_post_ops(tile, *post_ops, row);
  }
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    unroll<kVectors>([&](auto j)
                         JAXOPS_LAMBDA { store(sums + i * pitch + j * kLanes<T>, tile[i][j]); });
  });
}

// The microkernel, on `tiles` tiles one below the other.
template <int kRows, int kVectors, typename T, typename Left>
[[gnu::noinline]] void multiply_tiles(int64_t tiles, int64_t depth, const Left& first,
                                      const T* right, int64_t right_step, T* sums, int64_t pitch,
                                      bool add, Prefetcher* prefetcher,
                                      const PostOps<T>* post_ops) {
  const int64_t products = kRows * kVectors * kLanes<T> * depth;
  const int64_t lines = !prefetcher ? 0
                        : kInterleavesPrefetch<kRows, kVectors>
                            ? prefetcher->share(products, std::min(depth, kMaxLines))
                            : prefetcher->share(products);
  for (int64_t row = 0; row < tiles * kRows; row += kRows) {
    multiply_tile<kRows, kVectors>(depth, first.below(row), right, right_step, sums + row * pitch,
                                   pitch, add, prefetcher, lines, post_ops, row);
  }
}

// The table of microkernels, indexed by rows and then by vectors.
template <typename T, typename Left, int... Index>
constexpr auto list_tile_kernels(std::integer_sequence<int, Index...>) {
  return std::array{
      &multiply_tiles<Index / kTileVectors + 1, Index % kTileVectors + 1, T, Left>...};
}

template <typename T, typename Left>
constexpr auto kTileKernels =
    list_tile_kernels<T, Left>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

template <typename T>
JAXOPS_INLINE void pack_square(T* to, int64_t to_pitch, const T* from, int64_t pitch, int64_t depth,
                               int64_t columns) {
  Vec<T> rows[kLanes<T>];
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
    rows[i] = i < columns ? load(from + i * pitch, depth) : Vec<T>{};
  });
  transpose<T>(rows);
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
    if (i < depth) store(to + i * to_pitch, rows[i]);
  });
}

}  // namespace

template <typename T, typename Left>
void multiply(const ProductShape& shape, const Left& left, const RightMatrix<T>& right, T* sums,
              int64_t pitch, bool add, Prefetcher* prefetcher, const PostOps<T>* post_ops) {
  // Two medium tiles are faster than a full one followed by a very short one.
  int64_t full = shape.rows / kTileRows, last = shape.rows % kTileRows, before_last = 0;
  if (full > 0 && last > 0 && last < 4) {
    --full;
    before_last = (kTileRows + last + 1) / 2;
    last = (kTileRows + last) / 2;
  }
  const T* panel = right.data;
  for (int64_t n = 0; n < shape.columns; n += kPanel<T>, panel += right.panel_step) {
    const int64_t vectors = std::min<int64_t>(ceil_div(shape.columns - n, kLanes<T>), kTileVectors);
    int64_t row = 0;
    const auto run = [&](int64_t tiles, int64_t rows) JAXOPS_LAMBDA {
      if (tiles == 0 || rows == 0) return;
      const PostOps<T> own = post_ops ? post_ops->from(row, n) : PostOps<T>{};
      kTileKernels<T, Left>[(rows - 1) * kTileVectors + vectors - 1](
          tiles, shape.depth, left.below(row), panel, right.depth_step, sums + row* pitch + n,
          pitch, add, prefetcher, post_ops ? & own : nullptr);
      row += tiles * rows;
    };
    run(full, kTileRows);
    run(1, before_last);
    run(1, last);
  }
}

template <typename T>
void pack_panels(T* to, const RightMatrix<T>& layout, const T* from, int64_t pitch, int64_t depth,
                 int64_t columns, bool transposed) {
  const int64_t panel_step = layout.panel_step, step = layout.depth_step;
  const auto column = [=](uint64_t n) { return to + n / kPanel<T> * panel_step + n % kPanel<T>; };
  if (!transposed) {
    for (int64_t k = 0; k < depth; ++k) {
      for_vectors<T>(columns, [=](int64_t n, auto lanes) JAXOPS_LAMBDA {
        store(column(n) + k * step, load(from + k * pitch + n, lanes));
      });
    }
    return;
  }
  for (int64_t n = 0; n < columns; n += kLanes<T>) {
    for (int64_t k = 0; k < depth; k += kLanes<T>) {
      const T* square = from + n * pitch + k;
      if (n + kLanes<T> <= columns && k + kLanes<T> <= depth) {
        pack_square(column(n) + k * step, step, square, pitch, kLanes<T>, kLanes<T>);
      } else {
        pack_square(column(n) + k * step, step, square, pitch, depth - k, columns - n);
      }
    }
  }
}

#define JAXOPS_INSTANTIATE_PRODUCT(T, Left)                                                       \
  template void multiply(const ProductShape&, const Left<T>&, const RightMatrix<T>&, T*, int64_t, \
                         bool, Prefetcher*, const PostOps<T>*);
#define JAXOPS_INSTANTIATE(T)                \
  JAXOPS_INSTANTIATE_PRODUCT(T, LeftMatrix)  \
  JAXOPS_INSTANTIATE_PRODUCT(T, LeftRows)    \
  JAXOPS_INSTANTIATE_PRODUCT(T, LeftColumns) \
  template void pack_panels(T*, const RightMatrix<T>&, const T*, int64_t, int64_t, int64_t, bool);
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)

}  // namespace jaxops::cpu

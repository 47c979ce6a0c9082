// GEMM microkernels for each shape of tile, and the loops that cover a block with them.
#include "ffi/cpu/gemm/gemm.h"

#include "ffi/cpu/vector/multiply_add.h"

namespace jaxops::cpu {
namespace {

// A last vector that would make a tile of its own joins the panel before it, in a wide tile.
constexpr int kWideVectors = kTileVectors + 1;
constexpr int kWideRows = (kRegisters - 1 - kWideVectors) / kWideVectors;
template <typename T>
constexpr bool kHasWideTile = std::is_same_v<T, float> && !kByLane;

// Unrolling the rarer tiles too would only lengthen the build.
template <int kRows, typename T>
constexpr bool kUnrolls = kRows >= kWideRows && std::is_same_v<T, float> && !kByLane;

// The compiler unrolls it. Unrolled by hand, GCC moves the sums between registers, and spills some.
template <bool kUnrolled, typename Body>
JAXOPS_INLINE void repeat(int64_t count, Body&& body) {
  if constexpr (kUnrolled) {
#pragma GCC unroll 4
    for (; count > 0; --count) body();
  } else {
    for (; count > 0; --count) body();
  }
}

// Where the CPU can, takes a vector of each row's values at a time, and multiplies by every lane.
// Returns how many of the `depth` values it took.
template <int kRows, typename T, typename Row, typename Step>
JAXOPS_INLINE int64_t for_lanes(Row&& row, int64_t depth, Step&& step) {
  int64_t k = 0;
  if constexpr (kByLane) {
    for (; k + kLanes<T> <= depth; k += kLanes<T>) {
      Vec<T> factors[kRows];
      unroll<kRows>([&](auto i) JAXOPS_LAMBDA { factors[i] = load(row(i) + k); });
      unroll<kLanes<T>>([&](auto lane) JAXOPS_LAMBDA {
        step([&](auto i) JAXOPS_LAMBDA { return factors[i]; }, lane);
      });
    }
  }
  return k;
}

// Each calls `step(value, lane)` for each of `depth` columns, where that lane of `value(i)` is row
// i's, or `skip(count)` for columns of zeros.
template <int kRows, typename T, typename Step, typename Skip>
JAXOPS_INLINE void for_each_k(const LeftMatrix<T>& left, int64_t depth, Step&& step, Skip&&) {
  const auto row = [&](int i) JAXOPS_LAMBDA { return left.data + i * left.row_step; };
  const int64_t taken = left.depth_step == 1 ? for_lanes<kRows, T>(row, depth, step) : 0;
  // Two bases and one index reach all six rows.
  const T *upper = left.data + taken, *lower = upper + (kRows > 3 ? 3 : 0) * left.row_step;
  const auto advance = [&]() JAXOPS_LAMBDA {
    step([&](auto i) JAXOPS_LAMBDA { return (i < 3 ? upper : lower)[i % 3 * left.row_step]; },
         Constant<0>());
    upper += left.depth_step;
    lower += left.depth_step;
    asm("" : "+r"(upper), "+r"(lower));  // stops a register for each address, which spills
  };
  repeat<kUnrolls<kRows, T>>(depth - taken, advance);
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
    const auto row = [&](int i) JAXOPS_LAMBDA { return rows[i] + left.offset; };
    int64_t k = left.offset + for_lanes<kRows, T>(row, left.length, step);
    repeat<false>(end - k, [&]() JAXOPS_LAMBDA {
      step([&](auto i) JAXOPS_LAMBDA { return rows[i][k]; }, Constant<0>());
      ++k;
      asm("" : "+r"(k));
    });
  }
}

template <int kRows, typename T, typename Step, typename Skip>
JAXOPS_INLINE void for_each_k(const LeftColumns<T>& left, int64_t depth, Step&& step, Skip&&) {
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const T* column = left.starts[k] + left.offset;
    asm("" : "+r"(column));
    step([&](auto i) JAXOPS_LAMBDA { return column[i]; }, Constant<0>());
  }
}

template <int kRows, int kVectors>
constexpr bool kInterleavesPrefetch = kRows * kVectors > 12;
constexpr int64_t kMaxLines = 256;

// The commonest post-ops are inline, and the others are a call for each column of the tile.
template <bool kPaired, int kRows, int kVectors, typename T>
JAXOPS_INLINE void store_with_post_ops(Vec<T> (&tile)[kRows][kVectors], const PostOps<T>& post_ops,
                                       int64_t row, int64_t column) {
  const Activation& activation = post_ops.activation;
  const bool is_plain = activation.kind == Activation::kIdentity;
  if (!std::is_same_v<T, float> || !(is_plain || activation.clamps()) ||
      post_ops.columns - column < kVectors * kLanes<T>) {
    // The later columns must outlast a call. Saving them here keeps that out of the inner loop.
    Vec<T> saved[kRows][kVectors];
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      unroll<kVectors - 1>([&](auto j) JAXOPS_LAMBDA { saved[i][j + 1] = tile[i][j + 1]; });
    });
    return unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
      if constexpr (j > 0) asm("" : "+m"(saved));
      const auto of = [&](int i) JAXOPS_LAMBDA {
        return (j > 0 ? saved : tile)[std::min(i, kRows - 1)][j];
      };
      const int64_t first = column + j * kLanes<T>;
      post_ops.finish(post_ops, row, first, kRows,
                      std::min<int64_t>(post_ops.columns - first, kLanes<T>), of(0), of(1), of(2),
                      of(3), of(4), of(5));
    });
  }
  const int64_t pitch = post_ops.pitch, first = row * pitch + column;
  const auto each = [&](auto body) JAXOPS_LAMBDA {
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { body(tile[i][j], i * pitch + j * kLanes<T>); });
    });
  };
  if (const T* const bias = post_ops.bias) {
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
      const Vec<T> offset = load(bias + column + j * kLanes<T>);
      unroll<kRows>([&](auto i) JAXOPS_LAMBDA { tile[i][j] += offset; });
    });
  }
  if (post_ops.residual) {
    with_reader<kPaired>(post_ops.residual, [&](auto read) JAXOPS_LAMBDA {
      each([&](Vec<T>& sum, int64_t at) JAXOPS_LAMBDA { sum += read(first + at, kLanes<T>); });
    });
  }
  if (!is_plain) each([&](Vec<T>& sum, int64_t) JAXOPS_LAMBDA { sum = max(Vec<T>{}, sum); });
  if (activation.kind == Activation::kRelu6)
    each([&](Vec<T>& sum, int64_t) JAXOPS_LAMBDA { sum = min(splat(T(6)), sum); });
  with_writer<kPaired>(post_ops.target, [&](auto write) JAXOPS_LAMBDA {
    each([&](Vec<T>& sum, int64_t at) JAXOPS_LAMBDA { write(first + at, sum, kLanes<T>); });
  });
}

// What the tiles of one panel share. `right` and `sums` start at its `column`.
template <typename T, typename Left>
struct PanelProduct {
  const Left& left;
  RightMatrix<T> right;
  int64_t depth;
  T* sums;
  int64_t pitch, column;
  bool add;
  Prefetcher* prefetcher;
  const PostOps<T>* post_ops;
};

template <bool kPaired, int kLane = 0, typename V, typename Factors>
JAXOPS_INLINE V multiply_step(V sum, V vector, Factors factors) {
  if constexpr (kPaired) {
    return multiply_add_pairs<kLane>(sum, vector, factors);
  } else {
    return multiply_add<kLane>(sum, vector, factors);
  }
}

template <int kRows, int kVectors, bool kPaired, typename T, typename Left>
JAXOPS_INLINE void multiply_tile(const PanelProduct<T, Left>& panel, int64_t row, int64_t lines) {
  // A large tile leaves issue slots free, so it prefetches one line in each step, not all up front.
  const char* wanted[kMaxLines];
  const char **next = wanted, **last = wanted;
  if (lines && !kInterleavesPrefetch<kRows, kVectors>) panel.prefetcher->fetch(lines);
  if (lines && kInterleavesPrefetch<kRows, kVectors>)
    panel.prefetcher->take(lines, [&](const char* line) JAXOPS_LAMBDA { *last++ = line; });
  Vec<T> tile[kRows][kVectors];
  const PostOps<T>* const post_ops = panel.post_ops;
  const int64_t written_pitch = post_ops ? post_ops->pitch : panel.pitch;
  const int64_t bytes = kPaired && post_ops ? post_ops->target.value_bytes() : sizeof(T);
  const char* const written =
      (post_ops ? static_cast<char*>(post_ops->target.data()) + panel.column * bytes
                : reinterpret_cast<char*>(panel.sums)) +
      row * written_pitch * bytes;
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
      if (j * kVectorBytes % kCacheLine == 0)
        __builtin_prefetch(written + (i * written_pitch + j * kLanes<T>)*bytes, 1);
      tile[i][j] = Vec<T>{};
    });
  });
  const T* right = panel.right.data;
  const int64_t right_step = panel.right.depth_step, next_panel = panel.right.panel_step;
  for_each_k<kRows>(
      panel.left.below(row), panel.depth,
      [&](auto value, auto lane) JAXOPS_LAMBDA {
        const auto column = [&](int j) JAXOPS_LAMBDA {
          return load(right + (j < kTileVectors ? j * kLanes<T> : next_panel));
        };
        // The operand that is held takes the registers that the tile leaves.
        if constexpr (std::is_same_v<decltype(value(Constant<0>())), Vec<T>>) {
          unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
            const Vec<T> loaded = column(j);
            unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
              tile[i][j] =
                  multiply_step<kPaired, decltype(lane)::value>(tile[i][j], loaded, value(i));
            });
          });
        } else {
          Vec<T> columns[kVectors];
          unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { columns[j] = column(j); });
          unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
            const T factor = value(i);
            unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
              tile[i][j] = multiply_step<kPaired>(tile[i][j], columns[j], factor);
            });
          });
        }
        right += right_step;
        if (kInterleavesPrefetch<kRows, kVectors> && next < last) prefetch(*next++);
        asm("" : "+r"(right));
      },
      [&](int64_t count) JAXOPS_LAMBDA { right += count * right_step; });
  const int64_t pitch = panel.pitch;
  const auto sums = [&](int i, int j)
                        JAXOPS_LAMBDA { return panel.sums + (row + i) * pitch + j * kLanes<T>; };
  // Adding the earlier sums last, rather than starting from them, halves the rounding error's
  // growth.
  if (panel.add) {
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { tile[i][j] += load(sums(i, j)); });
    });
  }
  if constexpr (!std::is_same_v<Left, LeftColumns<T>>) {
    if (post_ops) return store_with_post_ops<kPaired>(tile, *post_ops, row, panel.column);
  }
  T* const first = sums(0, 0);
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    unroll<kVectors>([&](auto j)
                         JAXOPS_LAMBDA { store(first + i * pitch + j * kLanes<T>, tile[i][j]); });
  });
}

// The microkernel, on the tiles that cover these rows of a panel.
template <int kRows, int kVectors, bool kPaired, typename T, typename Left>
[[gnu::noinline]] void multiply_tiles(const PanelProduct<T, Left>& panel, Range rows) {
  const int64_t products = kRows * kVectors * kLanes<T> * panel.depth << kPaired;
  const int64_t lines = !panel.prefetcher ? 0
                        : kInterleavesPrefetch<kRows, kVectors>
                            ? panel.prefetcher->share(products, std::min(panel.depth, kMaxLines))
                            : panel.prefetcher->share(products);
  for (int64_t row = rows.begin; row < rows.end; row += kRows)
    multiply_tile<kRows, kVectors, kPaired>(panel, row, lines);
}

// The table of microkernels, indexed by rows and then by vectors.
template <bool kPaired, typename T, typename Left, int... Index>
constexpr auto list_tile_kernels(std::integer_sequence<int, Index...>) {
  return std::array{
      &multiply_tiles<Index / kTileVectors + 1, Index % kTileVectors + 1, kPaired, T, Left>...};
}

template <bool kPaired, typename T, typename Left>
constexpr auto kTileKernels = list_tile_kernels<kPaired, T, Left>(
    std::make_integer_sequence<int, kTileRows * kTileVectors>{});

template <bool kPaired, typename T, typename Left>
void multiply_panel(const PanelProduct<T, Left>& panel, Range rows, int64_t vectors) {
  // Two medium tiles are faster than a full one followed by a very short one.
  int64_t full = rows.size() / kTileRows, last = rows.size() % kTileRows, before_last = 0;
  if (full > 0 && last > 0 && last < 4) {
    --full;
    before_last = (kTileRows + last + 1) / 2;
    last = (kTileRows + last) / 2;
  }
  const auto run = [&](int64_t tiles, int64_t height) JAXOPS_LAMBDA {
    if (tiles == 0 || height == 0) return;
    const int64_t first = std::exchange(rows.begin, rows.begin + tiles * height);
    kTileKernels<kPaired, T, Left>[(height - 1) * kTileVectors + vectors - 1](panel,
                                                                              {first, rows.begin});
  };
  run(full, kTileRows);
  run(1, before_last);
  run(1, last);
}

template <bool kPaired, typename T, typename Left>
void multiply_panels(PanelProduct<T, Left> panel, const ProductShape& shape) {
  Range rows{0, shape.rows};
  for (int64_t vectors = ceil_div(shape.columns, kLanes<T>); vectors > 0; vectors -= kTileVectors) {
    if constexpr (kHasWideTile<T>) {
      if (vectors == kWideVectors) {
        rows.begin = shape.rows / kWideRows * kWideRows;
        multiply_tiles<kWideRows, kWideVectors, kPaired>(panel, {0, rows.begin});
      }
    }
    multiply_panel<kPaired>(panel, rows, std::min<int64_t>(vectors, kTileVectors));
    panel.right.data += panel.right.panel_step, panel.sums += kPanel<T>, panel.column += kPanel<T>;
  }
}

}  // namespace

template <typename T, typename Left>
void multiply(const ProductShape& shape, const Left& left, const RightMatrix<T>& right, T* sums,
              int64_t pitch, bool add, Prefetcher* prefetcher, const PostOps<T>* post_ops) {
  const int64_t steps = count_steps(shape.depth, right.paired);
  const PanelProduct<T, Left> panel{left, right, steps, sums, pitch, 0, add, prefetcher, post_ops};
  if constexpr (std::is_same_v<T, float> && !std::is_same_v<Left, LeftColumns<T>>) {
    if (right.paired) return multiply_panels<true>(panel, shape);
  }
  multiply_panels<false>(panel, shape);
}

#define JAXOPS_INSTANTIATE_PRODUCT(T, Left)                                                       \
  template void multiply(const ProductShape&, const Left<T>&, const RightMatrix<T>&, T*, int64_t, \
                         bool, Prefetcher*, const PostOps<T>*);
#define JAXOPS_INSTANTIATE(T)               \
  JAXOPS_INSTANTIATE_PRODUCT(T, LeftMatrix) \
  JAXOPS_INSTANTIATE_PRODUCT(T, LeftRows)   \
  JAXOPS_INSTANTIATE_PRODUCT(T, LeftColumns)
JAXOPS_INSTANTIATE(float)
JAXOPS_INSTANTIATE(double)

}  // namespace jaxops::cpu

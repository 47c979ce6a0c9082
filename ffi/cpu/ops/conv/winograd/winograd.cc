// Winograd convolution: forward, input gradient and kernel gradient. transforms.h has the algebra.
//
// A window is split into 2-D subkernels, one for each depth tap and each phase of the strides,
// whose products add up in the Winograd domain. So a 4x4 window at stride 2 is four 2x2 subkernels.
#include <cmath>
#include <numeric>

#include "ffi/cpu/ops/conv/blocking.h"
#include "ffi/cpu/ops/conv/direct/direct.h"
#include "ffi/cpu/ops/conv/weight_packing.h"
#include "ffi/cpu/ops/conv/winograd/tiles.h"
#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kWidth = kLanes<float>;
using Right = RightMatrix<float>;

// Narrow groups are transformed together, so that whole cache lines are used.
int64_t groups_at_once(const Layer& layer) {
  return std::max<int64_t>(64 / std::max(layer.group_sources(), layer.group_targets()), 1);
}

// Calls `body(channels, column)` for an item's target channels, whose groups each start at a
// whole vector in the transformed domain.
template <typename Body>
void for_target_channels(const Layer& layer, Range groups, Range within, Body&& body) {
  const int64_t size = layer.group_targets();
  for (int64_t g = 0; g < groups.size(); ++g) {
    body(within.shifted((groups.begin + g) * size), g * round_up(within.size(), kWidth));
  }
}

std::vector<Subconv> find_subkernels(const Subconv& subconv) {
  std::vector<Subconv> subkernels;
  for (int64_t depth = 0; depth < subconv.taps[0]; ++depth) {
    for (int64_t row = 0; row < std::min(subconv.source_step[1], subconv.taps[1]); ++row) {
      for (int64_t column = 0; column < std::min(subconv.source_step[2], subconv.taps[2]);
           ++column) {
        subkernels.push_back(subconv.subkernel({depth, row, column}));
      }
    }
  }
  return subkernels;
}

// F(side x side, taps x taps)
struct TileShape {
  int64_t side, taps;

  constexpr int64_t span() const { return side + taps - 1; }
  constexpr int64_t points() const { return span() * span(); }
  // Only the last tap uses the last point along an axis, so a subkernel without that tap skips it.
  int64_t points_along(const Subconv& subkernel, int axis) const {
    return span() - (subkernel.taps[axis] < taps);
  }
  bool uses(const Subconv& subkernel, int64_t point) const {
    return point / span() < points_along(subkernel, 1) &&
           point % span() < points_along(subkernel, 2);
  }
};

constexpr int64_t kMaxPoints = 36;

// The channels along one side of a block of the transformed kernel, which takes up to twice the
// cache budget. Smaller blocks would fit better, but each transforms the tiles again.
int64_t block_side(const Layer& layer) {
  const double side = std::sqrt(double(layer.machine.cache_budget_bytes()) * 2 / (kMaxPoints * 4));
  return std::max<int64_t>(std::llround(side / 64) * 64, 32);
}

PackedMatrices<float> packed_matrices(const Layer& layer, const float* data) {
  return {data, layer.group_sources(), layer.group_targets()};
}

// Block sizes for the forward pass and the input gradient.
struct WinogradTiling {
  TargetBlocking<float> blocking;
  Split sources;
  int64_t subkernels, block_targets, blocks_per_part, point_size;
  TransformedBuffer transformed_x, products;

  WinogradTiling(const Layer& layer, TileShape tile_shape, int64_t subkernels, int64_t tiles,
                 int64_t workers)
      : blocking(layer, tiles, limits(layer, tile_shape, subkernels, tiles), workers),
        subkernels(subkernels) {
    const bool shared = layer.packed || blocking.shares_kernel();
    sources = Split::at_most(layer.group_sources(), block_side(layer) / (shared ? 1 : 2), 16);
    // A block that is transformed on demand must stay in L2.
    block_targets = shared ? round_up(blocking.targets.largest(), kPanel<float>) : kPanel<float>;
    blocks_per_part = ceil_div(blocking.targets.largest(), block_targets);
    const int64_t columns = std::min(block_targets, blocking.targets.largest());
    point_size = round_up(Right::packed_size(sources.largest(), columns), 32) + 16;
    const int64_t rows = blocking.rows.largest(), groups = blocking.groups.largest();
    transformed_x = TransformedBuffer::shaped(rows, groups * sources.largest());
    products =
        TransformedBuffer::shaped(rows, groups * round_up(blocking.targets.largest(), kWidth));
  }

  static BlockLimits limits(const Layer& layer, TileShape tile_shape, int64_t subkernels,
                            int64_t tiles) {
    const Caches& caches = layer.machine.caches;
    const double vectors = double(tile_shape.points() * subkernels * layer.group_sources()) *
                           double(layer.target_channels()) / kWidth;
    // A transformed kernel that would not stay in the last cache, or in the kept scratch, is never
    // held whole: each large block of tiles transforms it again.
    const bool fits = layer.packed ||
                      vectors * kVectorBytes <= double(std::min<int64_t>(caches.l3 / 2, 32 << 20));
    // One that exceeds only L2 is still better read once, if the tiles are few enough.
    constexpr int64_t kRows = 4 * kTileRows;
    const int64_t side = block_side(layer);
    const int64_t large =
        std::max(layer.machine.cache_budget_bytes() / (kMaxPoints * 64 * 4), kRows);
    const int64_t few_tiles =
        exceeds_l2(layer, vectors / 4 / double(layer.groups)) ? large : 2 * kRows;
    if (layer.packed) {
      // A kernel that exceeds L2 is read again for each block of tiles, so those are larger.
      const bool kernel_exceeds_l2 = exceeds_l2(layer, vectors / 2);
      return {kernel_exceeds_l2 ? 2 * kRows : kRows, kernel_exceeds_l2 ? large : 0,
              groups_at_once(layer), 2 * side};
    }
    return {fits ? kRows : large, few_tiles, groups_at_once(layer),
            fits && tiles > few_tiles ? 2 * side : side, fits};
  }

  // A step is one subkernel and one part of the source channels.
  int64_t steps() const { return subkernels * sources.parts; }
  int64_t kernel_blocks(const Layer& layer) const {
    return layer.groups * blocking.targets.parts * steps() * blocks_per_part;
  }
  Range targets_of(int64_t part, int64_t block) const {
    const Range all = blocking.targets[part];
    const int64_t first = std::min(all.begin + block * block_targets, all.end);
    return {first, std::min(first + block_targets, all.end)};
  }
};

// Block sizes for the kernel gradient. An item sums one block of the kernel over part of the tiles.
struct WinogradKernelGradTiling {
  static constexpr int64_t kTiles = 48;

  Split groups, sources, targets, subkernels;
  int64_t parts;
  TransformedBuffer transformed_x, transformed_dy, sums;

  WinogradKernelGradTiling(const Layer& layer, int64_t subkernel_count, int64_t tiles,
                           int64_t workers)
      : groups(Split::at_most(layer.groups, groups_at_once(layer))),
        // With few tiles, transforming them again costs less than sums that leave the cache.
        sources(Split::at_most(layer.group_sources(), block_side(layer) / (tiles <= kTiles ? 2 : 1),
                               16)),
        targets(Split::at_most(layer.group_targets(), block_side(layer), kPanel<float>)),
        // Subkernels in one item share the transform of dy.
        subkernels(Split::at_most(subkernel_count,
                                  2 * block_side(layer) / (groups.largest() * sources.largest()))) {
    if (tiles < 2 * kTiles) {
      subkernels.balance(blocks() / subkernels.parts, workers);
      targets.balance(blocks() / targets.parts, workers);
    }
    parts = count_parts(tiles, 16 * kTiles, blocks(), workers);
    const int64_t rows = std::min(kTiles, ceil_div(tiles, parts));
    const int64_t columns = groups.largest() * round_up(targets.largest(), kWidth);
    transformed_x =
        TransformedBuffer::shaped(rows, padded_pitch<float>(groups.largest() * sources.largest()));
    transformed_dy = TransformedBuffer::shaped(rows, padded_pitch<float>(columns));
    sums = TransformedBuffer::shaped(subkernels.largest() * sources.largest(), columns);
  }

  int64_t blocks() const { return subkernels.parts * groups.parts * sources.parts * targets.parts; }
};

template <int kSide, int kTaps>
struct Winograd {
  using Tiles = WinogradTiles<kSide, kTaps>;
  static constexpr TileShape kTileShape{kSide, kTaps};
  static constexpr int kPoints = kTileShape.points(), kSubkernelTaps = kTaps * kTaps;

  // S E_r w: for each point, the block's matrix in panels. `cold` says that the part has not been
  // prefetched.
  static void transform_kernel(const ConvProblem<float>& problem, const KernelPart& part, bool cold,
                               float* to, int64_t point_size) {
    constexpr int64_t kRows = 16;
    const Right layout = Right::packed(to, part.sources.size(), part.targets.size());
    const int64_t down = ceil_div(part.sources.size(), kRows);
    const int64_t across = ceil_div(part.targets.size(), kPanel<float>);
    // Sub-blocks are visited in the kernel's memory order, which runs along the output channels.
    const auto square = [&](int64_t index) {
      const bool by_rows = !problem.layer.is_input_grad();
      const int64_t k = part.sources.begin + (by_rows ? index / across : index % down) * kRows;
      const int64_t n =
          part.targets.begin + (by_rows ? index % across : index / down) * kPanel<float>;
      return KernelPart{part.subconv,
                        part.taps,
                        part.group,
                        {k, std::min(k + kRows, part.sources.end)},
                        {n, std::min(n + kPanel<float>, part.targets.end)}};
    };
    alignas(64) float staged[kSubkernelTaps][kRows * kPanel<float>];
    Prefetcher prefetcher;
    for (int64_t index = 0; index < down * across; ++index) {
      const KernelPart now = square(index);
      // Whole vectors along the targets are read where they lie, and anything else from a copy.
      const bool in_place = !problem.layer.is_input_grad() && now.targets.size() % kWidth == 0 &&
                            !problem.w.converts();
      const int64_t pitch = in_place ? TapMatrix<float>(problem, now, 0).pitch : layout.depth_step;
      const float* from[kTaps][kTaps] = {};  // null for a tap that the subkernel lacks
      for (int64_t i = 0, tap = 0; i < part.subconv->taps[1]; ++i) {
        for (int64_t j = 0; j < part.subconv->taps[2]; ++j, ++tap) {
          const TapMatrix<float> matrix(problem, now, tap);
          if (!in_place) matrix.pack(staged[tap], layout);
          from[i][j] = in_place ? matrix.data.wide() : staged[tap];
        }
      }
      prefetcher.clear();
      if (cold && index + 1 < down * across)
        prefetch_kernel(prefetcher, problem, square(index + 1));
      float* panel = to +
                     (now.targets.begin - part.targets.begin) / kPanel<float> * layout.panel_step +
                     (now.sources.begin - part.sources.begin) * layout.depth_step;
      for (int64_t row = 0; row < now.sources.size(); ++row) {
        for (int64_t column = 0; column < now.targets.size(); column += kWidth) {
          prefetcher.fetch(ceil_div(kSubkernelTaps * kVectorBytes, 64));
          const int64_t at = row * pitch + column;
          PointCursor out{panel + row * layout.depth_step + column, point_size};
          transform_square<FilterTransform<Tiles::kSpan, kTaps, true>>(
              [&](auto i, auto j)
                  JAXOPS_LAMBDA { return from[i][j] ? load(from[i][j] + at) : Vec<float>{}; },
              [&](auto, auto, Vec<float> value) JAXOPS_LAMBDA { store(out.next(), value); });
        }
      }
    }
  }

  // A matrix for each group, subkernel and point.
  static void pack(const ConvProblem<float>& problem, float* to) {
    const Layer& layer = problem.layer;
    const Subconv subconv(layer, problem.images);
    const int64_t size = packed_matrices(layer, to).matrix_size();
    for (int64_t group = 0; group < layer.groups; ++group) {
      for (const Subconv& subkernel : find_subkernels(subconv)) {
        const KernelPart all{&subkernel,
                             {0, volume(subkernel.taps)},
                             group,
                             {0, layer.group_sources()},
                             {0, layer.group_targets()}};
        transform_kernel(problem, all, true, std::exchange(to, to + kPoints * size), size);
      }
    }
  }

  static void run_subconv(const ConvProblem<float>& problem, const Subconv& subconv,
                          const Workers& workers) {
    const Layer& layer = problem.layer;
    const PositionGrid grid = Tiles::make_grid(problem.images, subconv);
    if (grid.size() == 0) return;
    const std::vector<Subconv> subkernels = find_subkernels(subconv);
    const WinogradTiling tiling(layer, kTileShape, subkernels.size(), grid.size(), workers.count());
    const TargetBlocking<float>& blocking = tiling.blocking;
    const int64_t steps = tiling.steps();
    const PackedMatrices<float> packed = packed_matrices(layer, problem.packed);
    // A kernel that exceeds L2 is prefetched one point ahead, in place of the pixels.
    const bool streams_kernel =
        packed.data &&
        exceeds_l2(layer, double(kPoints * tiling.subkernels * packed.matrix_size()) / kWidth / 2);
    const KernelBlocks<float> kernel(
        problem, tiling.kernel_blocks(layer), packed.data ? 0 : kPoints * tiling.point_size,
        !packed.data && blocking.shares_kernel(), workers,
        [&](int64_t index) {
          FlatIndex flat{index};
          const int64_t block = flat.next_coordinate(tiling.blocks_per_part);
          const Range sources = tiling.sources[flat.next_coordinate(tiling.sources.parts)];
          const Subconv& subkernel = subkernels[flat.next_coordinate(tiling.subkernels)];
          const Range targets =
              tiling.targets_of(flat.next_coordinate(blocking.targets.parts), block);
          return KernelPart{&subkernel, {0, volume(subkernel.taps)}, flat.rest, sources, targets};
        },
        [&](const KernelPart& part, float* to) {
          transform_kernel(problem, part, blocking.shares_kernel(), to, tiling.point_size);
        });

    std::vector<std::atomic<bool>> needs_fallback(grid.size());

    workers.for_ranges(blocking.items(), 1, [&](Range items) {
      const ScratchBuffer<float> x_buffer(kPoints, tiling.transformed_x.point_step);
      const ScratchBuffer<float> product_buffer(kPoints, tiling.products.point_step);
      const ScratchBuffer<float> kernel_buffer(kernel.private_size());
      const TransformedBuffer transformed_x = tiling.transformed_x.in(x_buffer);
      const TransformedBuffer products = tiling.products.in(product_buffer);
      Tiles tiles(problem, subconv, grid, std::max(transformed_x.pitch, products.pitch));
      // The first subkernel has the most taps, so a point that it skips is never written.
      for (int point = 0; point < kPoints; ++point) {
        if (!kTileShape.uses(subkernels[0], point))
          zero(products.at(point, 0), products.point_step);
      }
      Prefetcher prefetcher;
      for (int64_t index = items.begin; index < items.end; ++index) {
        const auto [rows, groups, part] = blocking[index];
        const Range targets = blocking.targets[part];
        tiles.select(rows);
        prefetcher.clear();
        tiles.enqueue_prefetch(prefetcher, rows, 0, {},
                               channels_of(groups, layer.group_targets(), targets));
        if (index + 1 < items.end && blocking[index + 1].target_part == 0) {
          const auto next = blocking[index + 1];
          tiles.enqueue_prefetch(
              prefetcher, next.rows, subconv.taps[0] - 1,
              channels_of(next.groups, layer.group_sources(), {0, layer.group_sources()}), {});
        }
        prefetcher.pace(kPoints * rows.size() * groups.size() * targets.size() * tiling.subkernels *
                        layer.group_sources());
        for (int64_t step = 0; step < steps; ++step) {
          const Range sources = tiling.sources[step % tiling.sources.parts];
          const Subconv& subkernel = subkernels[step / tiling.sources.parts];
          tiles.transform_source(subkernel, channels_of(groups, layer.group_sources(), sources),
                                 transformed_x);
          for (int64_t i = 0; i < groups.size() * tiling.blocks_per_part; ++i) {
            const int64_t g = i / tiling.blocks_per_part, block = i % tiling.blocks_per_part;
            const Range columns = tiling.targets_of(part, block);
            const int64_t column = (groups.begin + g) * blocking.targets.parts + part;
            const ProductShape shape{rows.size(), columns.size(), sources.size()};
            const float* matrices =
                packed.data
                    ? nullptr
                    : kernel.get((column * steps + step) * tiling.blocks_per_part + block,
                                 kernel_buffer.data(), prefetcher, kPoints * shape.products());
            const int64_t first =
                g * round_up(targets.size(), kWidth) + columns.begin - targets.begin;
            for (int point = 0; point < kPoints; ++point) {
              if (!kTileShape.uses(subkernel, point)) continue;
              const int64_t matrix =
                  ((groups.begin + g) * tiling.subkernels + step / tiling.sources.parts) * kPoints +
                  point;
              if (streams_kernel && point + 1 < kPoints) {
                prefetcher.clear();
                packed.enqueue_prefetch(prefetcher, matrix + 1, sources, columns);
                prefetcher.pace(shape.products());
              }
              multiply(shape,
                       LeftMatrix<float>{transformed_x.at(point, 0, g * sources.size()),
                                         transformed_x.pitch, 1},
                       packed.data ? packed.part(matrix, sources.begin, columns.begin)
                                   : Right::packed(matrices + point * tiling.point_size,
                                                   sources.size(), columns.size()),
                       products.at(point, 0, first), products.pitch, step > 0, &prefetcher);
            }
          }
        }
        std::atomic<bool>* const flags = &needs_fallback[rows.begin];
        for_target_channels(layer, groups, targets, [&](Range channels, int64_t column) {
          tiles.write_target(channels, products, column, flags);
        });
      }
    });
    run_fallback(problem, subconv, grid, needs_fallback, workers);
  }

  static void run_fallback(const ConvProblem<float>& problem, const Subconv& subconv,
                           const PositionGrid& grid,
                           const std::vector<std::atomic<bool>>& needs_fallback,
                           const Workers& workers) {
    constexpr int64_t kOutputs = kSide * kSide;
    std::vector<int64_t> chosen;
    for (int64_t tile = 0; tile < grid.size(); ++tile) {
      if (needs_fallback[tile].load(std::memory_order_relaxed)) chosen.push_back(tile);
    }
    count_fallback_tiles(chosen.size(), grid.size());
    if (chosen.empty()) return;
    const auto find_runs = [&](Range range, std::vector<PixelRun>& runs) {
      Tiles tiles(problem, subconv, grid, 0);
      runs.clear();
      for (int64_t i = range.begin / kOutputs; i * kOutputs < range.end; ++i) {
        const Range own = range.shifted(-i * kOutputs);
        tiles.select({chosen[i], chosen[i] + 1});
        tiles.add_runs({not_negative(own.begin), std::min(own.end, kOutputs)}, runs);
      }
    };
    run_direct_on_subset(problem.for_direct(), subconv,
                         {int64_t(chosen.size()) * kOutputs, find_runs}, workers);
  }

  // E_r^T S of the sums from `first` on, to one subkernel of `dw`.
  static void write_kernel_grad(const Layer& layer, const Subconv& subkernel, float* first,
                                const TransformedBuffer& sums, Range sources, Range channels,
                                float* dw, bool add) {
    float* taps[kTaps][kTaps] = {};  // null for a tap that the subkernel lacks
    for (int64_t i = 0, tap = 0; i < subkernel.taps[1]; ++i) {
      for (int64_t j = 0; j < subkernel.taps[2]; ++j, ++tap) {
        taps[i][j] = dw + subkernel.kernel_tap(tap) * layer.group_sources() * layer.output_channels;
      }
    }
    for (int64_t k = 0; k < sources.size(); ++k) {
      const int64_t row = (sources.begin + k) * layer.output_channels + channels.begin;
      for_vectors<float>(channels.size(), [&](int64_t n, auto lanes) JAXOPS_LAMBDA {
        PointCursor in{first + k * sums.pitch + n, sums.point_step};
        transform_square<OutputTransform<Tiles::kSpan, kTaps, true>>(
            [&](auto, auto) JAXOPS_LAMBDA { return load(in.next()); },
            [&](auto j, auto i, Vec<float> value) JAXOPS_LAMBDA {
              if (!taps[i][j]) return;
              float* to = taps[i][j] + row + n;
              store(to, add ? value + load(to, lanes) : value, lanes);
            });
      });
    }
  }

  static void run_kernel_gradient(const ConvProblem<float>& problem, const Workers& workers) {
    const Layer& layer = problem.layer;
    const Subconv subconv(layer, problem.images);
    const PositionGrid grid = Tiles::make_grid(problem.images, subconv);
    const std::vector<Subconv> all_subkernels = find_subkernels(subconv);
    const WinogradKernelGradTiling tiling(layer, all_subkernels.size(), grid.size(),
                                          workers.count());
    const PartialSums<float> partial(problem.w, layer.kernel_size(), tiling.parts);

    std::vector<double> error_scale(tiling.parts * tiling.blocks());

    workers.for_each(tiling.parts * tiling.blocks(), [&](int64_t item) {
      FlatIndex flat{item};
      const Range targets = tiling.targets[flat.next_coordinate(tiling.targets.parts)];
      const Range sources = tiling.sources[flat.next_coordinate(tiling.sources.parts)];
      const Range groups = tiling.groups[flat.next_coordinate(tiling.groups.parts)];
      const Range subkernels = tiling.subkernels[flat.next_coordinate(tiling.subkernels.parts)];
      const int64_t part = flat.rest;
      const ScratchBuffer<float> x_buffer(kPoints, tiling.transformed_x.point_step);
      const ScratchBuffer<float> dy_buffer(kPoints, tiling.transformed_dy.point_step);
      const ScratchBuffer<float> sum_buffer(kPoints, tiling.sums.point_step);
      const TransformedBuffer transformed_x = tiling.transformed_x.in(x_buffer),
                              sums = tiling.sums.in(sum_buffer);
      const TransformedBuffer transformed_dy = tiling.transformed_dy.in(dy_buffer);
      Tiles tiles(problem, subconv, grid, std::max(transformed_x.pitch, transformed_dy.pitch));
      const Range all = Range{0, grid.size()}.part(part, tiling.parts);
      const Split blocks = Split::at_most(all.size(), tiling.kTiles);
      const Range inputs = channels_of(groups, layer.group_sources(), sources);
      const int64_t last_depth = (subkernels.end - 1) * subconv.taps[0] / all_subkernels.size();
      Prefetcher prefetcher;
      for (int64_t block = 0; block < blocks.parts; ++block) {
        prefetcher.clear();
        if (block + 1 < blocks.parts) {
          tiles.enqueue_prefetch(prefetcher, blocks[block + 1].shifted(all.begin), last_depth,
                                 inputs, channels_of(groups, layer.group_targets(), targets));
        }
        tiles.select(blocks[block].shifted(all.begin));
        for_target_channels(layer, groups, targets, [&](Range channels, int64_t column) {
          tiles.transform_dy(channels, transformed_dy, column);
        });
        const ProductShape shape{sources.size(), targets.size(), blocks[block].size()};
        prefetcher.pace(kPoints * subkernels.size() * groups.size() * shape.products());
        for (int64_t p = 0; p < subkernels.size(); ++p) {
          const Subconv& subkernel = all_subkernels[subkernels.begin + p];
          const int64_t row = p * sources.size();
          error_scale[item] +=
              tiles.template transform_source<true>(subkernel, inputs, transformed_x) /
              double(subkernels.size());
          // A skipped point's sums hold garbage, which reaches only taps that the subkernel lacks.
          for (int point = 0; point < kPoints; ++point) {
            for (int64_t g = 0; g < groups.size() && kTileShape.uses(subkernel, point); ++g) {
              const int64_t column = g * round_up(targets.size(), kWidth);
              multiply(shape,
                       LeftMatrix<float>{transformed_x.at(point, 0, g * sources.size()), 1,
                                         transformed_x.pitch},
                       Right::row_major(transformed_dy.at(point, 0, column), transformed_dy.pitch),
                       sums.at(point, row, column), sums.pitch, block % kBlocksPerSum > 0,
                       &prefetcher);
            }
          }
          if ((block + 1) % kBlocksPerSum != 0 && block + 1 < blocks.parts) continue;
          for_target_channels(layer, groups, targets, [&](Range channels, int64_t column) {
            write_kernel_grad(layer, subkernel, sums.at(0, row, column), sums, sources, channels,
                              partial[part], block >= kBlocksPerSum);
          });
        }
      }
    });
    partial.add_up(workers);
    // The mean over the kernel's blocks, of the sum over all tiles.
    const double square =
        std::accumulate(error_scale.begin(), error_scale.end(), 0.0) / double(tiling.blocks());
    const bool falls_back = kernel_grad_needs_fallback(problem, std::sqrt(square));
    count_fallback_tiles(falls_back * grid.size(), grid.size());
    if (falls_back) direct<float>().run(problem, workers);
  }

  static void run(const ConvProblem<float>& problem, const Workers& workers) {
    if (problem.layer.is_kernel_grad() ? has_integer_like_operands(problem)
                                       : kernel_needs_exact_results(problem)) {
      const int64_t tiles = ceil_div(problem.images.output_pixels(), kSide * kSide);
      count_fallback_tiles(tiles, tiles);
      return direct<float>().run(problem.for_direct(), workers);
    }
    if (problem.layer.is_kernel_grad()) return run_kernel_gradient(problem, workers);
    for_subconvs<float>(problem, workers, [&](const std::vector<Subconv>& subconvs) {
      for (const Subconv& subconv : subconvs) run_subconv(problem, subconv, workers);
    });
  }
};

// The taps along either side of the layer's largest subkernel, or 0 if Winograd does not apply.
int64_t subkernel_taps(const Layer& layer) {
  for (int axis = 1; axis < 3; ++axis) {
    if (layer.strides[axis] > 1 && layer.dilation[axis] > 1) return 0;
  }
  const int64_t taps = ceil_div(layer.window[2], layer.strides[2]);
  return ceil_div(layer.window[1], layer.strides[1]) == taps ? taps : 0;
}

Estimate estimate_subconv(const Layer& layer, TileShape tile_shape, const Subconv& subconv,
                          const Spatial& count, int64_t workers) {
  const auto along = [&](int axis) {
    const int64_t dilation = subconv.tap_step[axis];
    if (!layer.ragged) return double(count_tiles(count[axis], tile_shape.side, dilation));
    // A ragged image's last tile is half empty, on average.
    return (double(count[axis]) + double((tile_shape.side - 1) * dilation) / 2) /
           double(tile_shape.side);
  };
  const double tiles = double(layer.images * count[0]) * along(1) * along(2);
  const int64_t rows = std::max<int64_t>(int64_t(tiles), 1);
  const std::vector<Subconv> subkernels = find_subkernels(subconv);
  double used = 0;
  for (const Subconv& subkernel : subkernels)
    used += double(tile_shape.points_along(subkernel, 1) * tile_shape.points_along(subkernel, 2));
  const double groups = double(layer.groups), sources = double(layer.group_sources());
  const double points = double(tile_shape.points()),
               all_points = points * double(subkernels.size());
  const double source_vectors = std::ceil(groups * sources / kWidth);
  const double target_vectors = groups * double(ceil_div(layer.group_targets(), kWidth));
  const double kernel_vectors = sources * target_vectors;

  Estimate estimate;
  Work& work = estimate.work;
  const auto transforms = [&](int64_t group_parts, int64_t source_passes, int64_t target_passes) {
    const double transformed_x = tiles * all_points * double(source_passes);
    const double collected = tiles * points * double(target_passes);
    work.add(Cost::kTransform, transformed_x * source_vectors + collected * target_vectors);
    work.add(Cost::kTransformTile, (transformed_x + collected) / points * double(group_parts));
  };
  if (layer.is_kernel_grad()) {
    const WinogradKernelGradTiling tiling(layer, subkernels.size(), rows, workers);
    const double blocks =
        double(tiling.parts * ceil_div(ceil_div(rows, tiling.parts), tiling.kTiles));
    const double parts = double(tiling.sources.parts);
    work = product_work<float>(used * groups * blocks * parts, sources / parts,
                               layer.group_targets(), tiles / blocks);
    transforms(tiling.groups.parts, tiling.targets.parts,
               tiling.sources.parts * tiling.subkernels.parts);
    work.add(Cost::kTransformKernel, all_points * kernel_vectors * double(tiling.parts));
    const int64_t own =
        tiling.transformed_x.point_step + tiling.transformed_dy.point_step + tiling.sums.point_step;
    work.add(Cost::kFarVector,
             exceeds_l2(layer, points * double(own) / kWidth / 2) * blocks * used * kernel_vectors);
    estimate.workspace_bytes =
        4 * (workers * tile_shape.points() * own + (tiling.parts - 1) * layer.kernel_size());
    estimate.work_items = tiling.parts * tiling.blocks();
    return estimate;
  }
  const WinogradTiling tiling(layer, tile_shape, subkernels.size(), rows, workers);
  const TargetBlocking<float>& blocking = tiling.blocking;
  const bool shared = blocking.shares_kernel();
  const double blocks = double(blocking.rows.parts), parts = double(tiling.sources.parts);
  work = product_work<float>(used * groups * blocks * parts, tiles / blocks, layer.group_targets(),
                             sources / parts);
  transforms(blocking.groups.parts, blocking.targets.parts, 1);
  const int64_t own = tiling.transformed_x.point_step + tiling.products.point_step;
  estimate.workspace_bytes = 4 * tile_shape.points() * workers * own;
  estimate.work_items = blocking.items();
  if (layer.packed) {
    // A model's kernels together outgrow the caches, so each comes from memory once.
    const double growth = used - double(volume(subconv.taps));
    work.add(Cost::kMemoryLine, growth * kernel_vectors * kVectorBytes / kCacheLine);
    work.add(Cost::kFarVector,
             exceeds_l2(layer, used * kernel_vectors) * blocks * used * kernel_vectors);
    return estimate;
  }
  work.add(Cost::kTransformKernel, all_points * kernel_vectors * (shared ? 1 : blocks));
  work.add(layer.is_input_grad() ? Cost::kPackTransposed : Cost::kPack,
           double(volume(subconv.taps)) * kernel_vectors * (shared ? 1 : blocks));
  work.add(Cost::kFarVector, (shared && exceeds_l2(layer, used * kernel_vectors)) * (blocks + 2) *
                                 used * kernel_vectors);
  const int64_t kernel = (shared ? tiling.kernel_blocks(layer) : workers) * tiling.point_size;
  estimate.workspace_bytes += 4 * tile_shape.points() * kernel;
  return estimate;
}

// The algorithm of one tile size, for subkernels of any of these sizes.
template <int kSide, int... kTaps>
ConvAlgorithm<float> winograd(const char* name) {
  const auto estimate = [](const Layer& layer, int64_t workers) -> std::optional<Estimate> {
    constexpr int64_t kMaxSubkernels = 1024;
    const int64_t taps = subkernel_taps(layer);
    if (layer.precision == Precision::kHighest || layer.channels_first ||
        ((taps != kTaps) && ...) || layer.taps() > kMaxSubkernels * taps * taps) {
      return std::nullopt;
    }
    Estimate total = sum_over_subconvs(layer, [&](const Subconv& subconv, const Spatial& count) {
      return estimate_subconv(layer, {kSide, taps}, subconv, count, workers);
    });
    // With very few channels, many tiles would fall back by chance.
    total.reliable = std::min(layer.group_sources(), layer.group_targets()) >= 4;
    return total;
  };
  const auto run = [](const ConvProblem<float>& problem, const Workers& workers) {
    ((subkernel_taps(problem.layer) == kTaps ? Winograd<kSide, kTaps>::run(problem, workers)
                                             : void()),
     ...);
  };
  const auto packed_size = [](const Layer& layer) -> int64_t {
    const int64_t taps = subkernel_taps(layer);
    if (((taps != kTaps) && ...)) return 0;
    const auto phases = [&](int axis) { return std::min(layer.strides[axis], layer.window[axis]); };
    return checked_product(layer.groups, layer.window[0], phases(1), phases(2),
                           TileShape{kSide, taps}.points(),
                           packed_matrices(layer, nullptr).matrix_size());
  };
  const auto pack = [](const ConvProblem<float>& problem, float* to) {
    ((subkernel_taps(problem.layer) == kTaps ? Winograd<kSide, kTaps>::pack(problem, to) : void()),
     ...);
  };
  // The fallback needs the plain kernel, so that is kept too.
  return {name, "kernel to the Winograd domain", estimate, run, nullptr,
          1,    {packed_size, pack, true},       true};
}

}  // namespace

ConvAlgorithm<float> winograd4() { return winograd<4, 2, 3>("winograd4"); }
ConvAlgorithm<float> winograd3() { return winograd<3, 3>("winograd3"); }
ConvAlgorithm<float> winograd2() { return winograd<2, 3, 5>("winograd2"); }

}  // namespace jaxops::cpu

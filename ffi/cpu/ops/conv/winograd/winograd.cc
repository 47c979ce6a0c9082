// Winograd convolution in all three directions. See winograd_transforms.h for the algebra.
//
// A window is a sum of planes: one for each depth tap and each phase of the strides. Their products
// add up in the transformed domain. So a 4x4 window at stride 2 is four 2x2 planes.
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

std::vector<Pass> find_planes(const Pass& pass) {
  std::vector<Pass> planes;
  for (int64_t depth = 0; depth < pass.taps[0]; ++depth) {
    for (int64_t row = 0; row < std::min(pass.source_step[1], pass.taps[1]); ++row) {
      for (int64_t column = 0; column < std::min(pass.source_step[2], pass.taps[2]); ++column) {
        planes.push_back(pass.plane({depth, row, column}));
      }
    }
  }
  return planes;
}

// F(side x side, taps x taps)
struct Form {
  int64_t side, taps;

  constexpr int64_t span() const { return side + taps - 1; }
  constexpr int64_t points() const { return span() * span(); }
  // The last point along an axis is the last tap's alone, so a plane without that tap skips it.
  int64_t points_along(const Pass& plane, int axis) const {
    return span() - (plane.taps[axis] < taps);
  }
  bool uses(const Pass& plane, int64_t point) const {
    return point / span() < points_along(plane, 1) && point % span() < points_along(plane, 2);
  }
};

constexpr int64_t kMostPoints = 36;

// The channels along one side of a block of the transformed kernel, which takes up to twice the
// near memory. Smaller blocks would fit, but each transforms the tiles again.
int64_t block_side(const Layer& layer) {
  const double side = std::sqrt(double(layer.machine.near_bytes()) * 2 / (kMostPoints * 4));
  return std::max<int64_t>(std::llround(side / 64) * 64, 32);
}

PackedMatrices<float> packed_matrices(const Layer& layer, const float* data) {
  return {data, layer.group_sources(), layer.group_targets()};
}

// For the forward pass and the input gradient.
struct TargetTiling {
  TargetBlocking<float> blocking;
  Split sources;
  int64_t planes, block_targets, blocks_per_part, point_size;
  Transformed spread, products;

  TargetTiling(const Layer& layer, Form form, int64_t planes, int64_t tiles, int64_t workers)
      : blocking(layer, tiles, limits(layer, form, planes, tiles), workers), planes(planes) {
    const bool shared = layer.packed || blocking.shares_kernel();
    sources = Split::at_most(layer.group_sources(), block_side(layer) / (shared ? 1 : 2), 16);
    // A block that is transformed on demand must stay in the second-level cache.
    block_targets = shared ? round_up(blocking.targets.largest(), kPanel<float>) : kPanel<float>;
    blocks_per_part = ceil_div(blocking.targets.largest(), block_targets);
    const int64_t columns = std::min(block_targets, blocking.targets.largest());
    point_size = round_up(Right::packed_size(sources.largest(), columns), 32) + 16;
    const int64_t rows = blocking.rows.largest(), groups = blocking.groups.largest();
    spread = Transformed::shaped(rows, groups * sources.largest());
    products = Transformed::shaped(rows, groups * round_up(blocking.targets.largest(), kWidth));
  }

  static BlockLimits limits(const Layer& layer, Form form, int64_t planes, int64_t tiles) {
    const Caches& caches = layer.machine.caches;
    const double vectors = double(form.points() * planes * layer.group_sources()) *
                           double(layer.target_channels()) / kWidth;
    // A transformed kernel that would not stay in the last cache, or in the kept scratch, is never
    // held whole: each large block of tiles transforms it again.
    const bool fits = layer.packed || vectors * kVectorBytes <=
                                          double(std::min<int64_t>(caches.third / 2, 32 << 20));
    // One that is merely far is still better read once, if the tiles are few enough.
    constexpr int64_t kRows = 4 * kTileRows;
    const int64_t side = block_side(layer);
    const int64_t large = std::max(layer.machine.near_bytes() / (kMostPoints * 64 * 4), kRows);
    const int64_t few_tiles = is_far(layer, vectors / 4 / double(layer.groups)) ? large : 2 * kRows;
    if (layer.packed) {
      // A far kernel is read again for each block of tiles, so those are larger.
      const bool far = is_far(layer, vectors / 2);
      return {far ? 2 * kRows : kRows, far ? large : 0, groups_at_once(layer), 2 * side};
    }
    return {fits ? kRows : large, few_tiles, groups_at_once(layer),
            fits && tiles > few_tiles ? 2 * side : side, fits};
  }

  // A step is one plane and one part of the source channels.
  int64_t steps() const { return planes * sources.parts; }
  int64_t kernel_blocks(const Layer& layer) const {
    return layer.groups * blocking.targets.parts * steps() * blocks_per_part;
  }
  Range targets_of(int64_t part, int64_t block) const {
    const Range all = blocking.targets[part];
    const int64_t first = std::min(all.begin + block * block_targets, all.end);
    return {first, std::min(first + block_targets, all.end)};
  }
};

// For the kernel gradient: an item sums one block of the kernel over one part of the tiles.
struct KernelTiling {
  static constexpr int64_t kTiles = 48;

  Split groups, sources, targets, planes;
  int64_t parts;
  Transformed spread, evaluated, sums;

  KernelTiling(const Layer& layer, int64_t plane_count, int64_t tiles, int64_t workers)
      : groups(Split::at_most(layer.groups, groups_at_once(layer))),
        // Few tiles are cheap to transform again, beside sums that leave the cache.
        sources(Split::at_most(layer.group_sources(), block_side(layer) / (tiles <= kTiles ? 2 : 1),
                               16)),
        targets(Split::at_most(layer.group_targets(), block_side(layer), kPanel<float>)),
        // Planes that go together share the transform of dy.
        planes(Split::at_most(plane_count,
                              2 * block_side(layer) / (groups.largest() * sources.largest()))) {
    if (tiles < 2 * kTiles) {
      planes.balance(blocks() / planes.parts, workers);
      targets.balance(blocks() / targets.parts, workers);
    }
    parts = count_parts(tiles, 16 * kTiles, blocks(), workers);
    const int64_t rows = std::min(kTiles, ceil_div(tiles, parts));
    const int64_t columns = groups.largest() * round_up(targets.largest(), kWidth);
    spread = Transformed::shaped(rows, spread_pitch<float>(groups.largest() * sources.largest()));
    evaluated = Transformed::shaped(rows, spread_pitch<float>(columns));
    sums = Transformed::shaped(planes.largest() * sources.largest(), columns);
  }

  int64_t blocks() const { return planes.parts * groups.parts * sources.parts * targets.parts; }
};

template <int kSide, int kTaps>
struct Winograd {
  using Tiles = WinogradTiles<kSide, kTaps>;
  using Transforms = typename Tiles::Transforms;
  static constexpr Form kForm{kSide, kTaps};
  static constexpr int kPoints = kForm.points(), kPlaneTaps = kTaps * kTaps;

  // S E_r w: for each point, the block's matrix in panels. With `cold`, nobody has fetched the
  // part.
  static void transform_kernel(const Problem<float>& problem, const KernelPart& part, bool cold,
                               float* to, int64_t point_size) {
    constexpr int64_t kRows = 16;
    const Right layout = Right::packed(to, part.sources.size(), part.targets.size());
    const int64_t down = ceil_div(part.sources.size(), kRows);
    const int64_t across = ceil_div(part.targets.size(), kPanel<float>);
    // Squares follow the kernel's memory, which runs along the output channels.
    const auto square = [&](int64_t index) {
      const bool by_rows = !problem.layer.backward();
      const int64_t k = part.sources.begin + (by_rows ? index / across : index % down) * kRows;
      const int64_t n =
          part.targets.begin + (by_rows ? index % across : index / down) * kPanel<float>;
      return KernelPart{part.pass,
                        part.taps,
                        part.group,
                        {k, std::min(k + kRows, part.sources.end)},
                        {n, std::min(n + kPanel<float>, part.targets.end)}};
    };
    alignas(64) float staged[kPlaneTaps][kRows * kPanel<float>];
    Lookahead ahead;
    for (int64_t index = 0; index < down * across; ++index) {
      const KernelPart now = square(index);
      // Whole vectors along the targets are read where they lie, and anything else from a copy.
      const bool in_place = !problem.layer.backward() && now.targets.size() % kWidth == 0;
      const int64_t pitch = in_place ? problem.layer.output_channels : layout.depth_step;
      const float* from[kTaps][kTaps] = {};  // null for a tap that the plane lacks
      for (int64_t i = 0, tap = 0; i < part.pass->taps[1]; ++i) {
        for (int64_t j = 0; j < part.pass->taps[2]; ++j, ++tap) {
          const TapMatrix<float> matrix(problem, now, tap);
          if (!in_place) matrix.pack(staged[tap], layout);
          from[i][j] = in_place ? matrix.data : staged[tap];
        }
      }
      ahead.clear();
      if (cold && index + 1 < down * across) expect_kernel(ahead, problem, square(index + 1));
      float* panel = to +
                     (now.targets.begin - part.targets.begin) / kPanel<float> * layout.panel_step +
                     (now.sources.begin - part.sources.begin) * layout.depth_step;
      for (int64_t row = 0; row < now.sources.size(); ++row) {
        for (int64_t column = 0; column < now.targets.size(); column += kWidth) {
          ahead.fetch(ceil_div(kPlaneTaps * kVectorBytes, 64));
          const int64_t at = row * pitch + column;
          PointCursor out{panel + row * layout.depth_step + column, point_size};
          transform_square<typename Transforms::template Evaluate<kTaps, true>>(
              [&](auto i, auto j)
                  JAXOPS_LAMBDA { return from[i][j] ? load(from[i][j] + at) : Vec<float>{}; },
              [&](auto, auto, Vec<float> value) JAXOPS_LAMBDA { store(out.next(), value); });
        }
      }
    }
  }

  // A matrix for each group, plane and point.
  static void pack(const Problem<float>& problem, float* to) {
    const Layer& layer = problem.layer;
    const Pass pass(layer, problem.images);
    const int64_t size = packed_matrices(layer, to).matrix_size();
    for (int64_t group = 0; group < layer.groups; ++group) {
      for (const Pass& plane : find_planes(pass)) {
        const KernelPart all{&plane,
                             {0, volume(plane.taps)},
                             group,
                             {0, layer.group_sources()},
                             {0, layer.group_targets()}};
        transform_kernel(problem, all, true, std::exchange(to, to + kPoints * size), size);
      }
    }
  }

  static void run_pass(const Problem<float>& problem, const Pass& pass, const Workers& workers) {
    const Layer& layer = problem.layer;
    const Grid grid = Tiles::make_grid(problem.images, pass);
    if (grid.size() == 0) return;
    const std::vector<Pass> planes = find_planes(pass);
    const TargetTiling tiling(layer, kForm, planes.size(), grid.size(), workers.count());
    const TargetBlocking<float>& blocking = tiling.blocking;
    const int64_t steps = tiling.steps();
    const PackedMatrices<float> packed = packed_matrices(layer, problem.packed);
    // A far kernel is fetched a point ahead, in place of the pixels.
    const bool streams =
        packed.data &&
        is_far(layer, double(kPoints * tiling.planes * packed.matrix_size()) / kWidth / 2);
    const KernelBlocks<float> kernel(
        problem, tiling.kernel_blocks(layer), packed.data ? 0 : kPoints * tiling.point_size,
        !packed.data && blocking.shares_kernel(), workers,
        [&](int64_t index) {
          Digits digits{index};
          const int64_t block = digits.take(tiling.blocks_per_part);
          const Range sources = tiling.sources[digits.take(tiling.sources.parts)];
          const Pass& plane = planes[digits.take(tiling.planes)];
          const Range targets = tiling.targets_of(digits.take(blocking.targets.parts), block);
          return KernelPart{&plane, {0, volume(plane.taps)}, digits.rest, sources, targets};
        },
        [&](const KernelPart& part, float* to) {
          transform_kernel(problem, part, blocking.shares_kernel(), to, tiling.point_size);
        });

    std::vector<std::atomic<bool>> doubts(grid.size());

    workers.for_ranges(blocking.items(), 1, [&](Range items) {
      const Scratch<float> spread_room(kPoints, tiling.spread.point_step);
      const Scratch<float> product_room(kPoints, tiling.products.point_step);
      const Scratch<float> kernel_room(kernel.private_size());
      const Transformed spread = tiling.spread.in(spread_room);
      const Transformed products = tiling.products.in(product_room);
      Tiles tiles(problem, pass, grid, std::max(spread.pitch, products.pitch));
      // The first plane has the most taps, so a point that it skips is never written.
      for (int point = 0; point < kPoints; ++point) {
        if (!kForm.uses(planes[0], point)) zero(products.at(point, 0), products.point_step);
      }
      Lookahead ahead;
      for (int64_t index = items.begin; index < items.end; ++index) {
        const auto [rows, groups, part] = blocking[index];
        const Range targets = blocking.targets[part];
        tiles.select(rows);
        ahead.clear();
        tiles.expect(ahead, rows, 0, {}, channels_of(groups, layer.group_targets(), targets));
        if (index + 1 < items.end && blocking[index + 1].target_part == 0) {
          const auto next = blocking[index + 1];
          tiles.expect(ahead, next.rows, pass.taps[0] - 1,
                       channels_of(next.groups, layer.group_sources(), {0, layer.group_sources()}),
                       {});
        }
        ahead.pace(kPoints * rows.size() * groups.size() * targets.size() * tiling.planes *
                   layer.group_sources());
        for (int64_t step = 0; step < steps; ++step) {
          const Range sources = tiling.sources[step % tiling.sources.parts];
          const Pass& plane = planes[step / tiling.sources.parts];
          tiles.spread_source(plane, channels_of(groups, layer.group_sources(), sources), spread);
          for (int64_t i = 0; i < groups.size() * tiling.blocks_per_part; ++i) {
            const int64_t g = i / tiling.blocks_per_part, block = i % tiling.blocks_per_part;
            const Range columns = tiling.targets_of(part, block);
            const int64_t column = (groups.begin + g) * blocking.targets.parts + part;
            const ProductShape shape{rows.size(), columns.size(), sources.size()};
            const float* matrices =
                packed.data ? nullptr
                            : kernel.get((column * steps + step) * tiling.blocks_per_part + block,
                                         kernel_room.data(), ahead, kPoints * shape.products());
            const int64_t first =
                g * round_up(targets.size(), kWidth) + columns.begin - targets.begin;
            for (int point = 0; point < kPoints; ++point) {
              if (!kForm.uses(plane, point)) continue;
              const int64_t matrix =
                  ((groups.begin + g) * tiling.planes + step / tiling.sources.parts) * kPoints +
                  point;
              if (streams && point + 1 < kPoints) {
                ahead.clear();
                packed.expect(ahead, matrix + 1, sources, columns);
                ahead.pace(shape.products());
              }
              multiply(shape,
                       LeftMatrix<float>{spread.at(point, 0, g * sources.size()), spread.pitch, 1},
                       packed.data ? packed.part(matrix, sources.begin, columns.begin)
                                   : Right::packed(matrices + point * tiling.point_size,
                                                   sources.size(), columns.size()),
                       products.at(point, 0, first), products.pitch, step > 0, &ahead);
            }
          }
        }
        std::atomic<bool>* const flags = &doubts[rows.begin];
        for_target_channels(layer, groups, targets, [&](Range channels, int64_t column) {
          tiles.collect_target(channels, products, column, flags);
        });
      }
    });
    redo(problem, pass, grid, doubts, workers);
  }

  static void redo(const Problem<float>& problem, const Pass& pass, const Grid& grid,
                   const std::vector<std::atomic<bool>>& doubts, const Workers& workers) {
    constexpr int64_t kOutputs = kSide * kSide;
    std::vector<int64_t> chosen;
    for (int64_t tile = 0; tile < grid.size(); ++tile) {
      if (doubts[tile].load(std::memory_order_relaxed)) chosen.push_back(tile);
    }
    count_tiles_redone(chosen.size(), grid.size());
    if (chosen.empty()) return;
    const auto find_runs = [&](Range range, std::vector<Run>& runs) {
      Tiles tiles(problem, pass, grid, 0);
      runs.clear();
      for (int64_t i = range.begin / kOutputs; i * kOutputs < range.end; ++i) {
        const Range own = range.shifted(-i * kOutputs);
        tiles.select({chosen[i], chosen[i] + 1});
        tiles.add_runs({not_negative(own.begin), std::min(own.end, kOutputs)}, runs);
      }
    };
    run_directly(problem.unpacked(), pass, {int64_t(chosen.size()) * kOutputs, find_runs}, workers);
  }

  // E_r^T S of the sums from `first` on, to a plane of the kernel `dw`.
  static void collect_kernel(const Layer& layer, const Pass& plane, float* first,
                             const Transformed& sums, Range sources, Range channels, float* dw,
                             bool add) {
    float* taps[kTaps][kTaps] = {};  // null for a tap that the plane lacks
    for (int64_t i = 0, tap = 0; i < plane.taps[1]; ++i) {
      for (int64_t j = 0; j < plane.taps[2]; ++j, ++tap) {
        taps[i][j] = dw + plane.kernel_tap(tap) * layer.group_sources() * layer.output_channels;
      }
    }
    for (int64_t k = 0; k < sources.size(); ++k) {
      const int64_t row = (sources.begin + k) * layer.output_channels + channels.begin;
      for_vectors<float>(channels.size(), [&](int64_t n, auto lanes) JAXOPS_LAMBDA {
        PointCursor in{first + k * sums.pitch + n, sums.point_step};
        transform_square<typename Transforms::template Collect<kTaps, true>>(
            [&](auto, auto) JAXOPS_LAMBDA { return load(in.next()); },
            [&](auto j, auto i, Vec<float> value) JAXOPS_LAMBDA {
              if (!taps[i][j]) return;
              float* to = taps[i][j] + row + n;
              store(to, add ? value + load(to, lanes) : value, lanes);
            });
      });
    }
  }

  static void run_kernel_gradient(const Problem<float>& problem, const Workers& workers) {
    const Layer& layer = problem.layer;
    const Pass pass(layer, problem.images);
    const Grid grid = Tiles::make_grid(problem.images, pass);
    const std::vector<Pass> all_planes = find_planes(pass);
    const KernelTiling tiling(layer, all_planes.size(), grid.size(), workers.count());
    const PartialSums<float> partial(problem.w, layer.kernel_size(), tiling.parts);

    std::vector<double> mixed(tiling.parts * tiling.blocks());

    workers.for_each(tiling.parts * tiling.blocks(), [&](int64_t item) {
      Digits digits{item};
      const Range targets = tiling.targets[digits.take(tiling.targets.parts)];
      const Range sources = tiling.sources[digits.take(tiling.sources.parts)];
      const Range groups = tiling.groups[digits.take(tiling.groups.parts)];
      const Range planes = tiling.planes[digits.take(tiling.planes.parts)];
      const int64_t part = digits.rest;
      const Scratch<float> spread_room(kPoints, tiling.spread.point_step);
      const Scratch<float> evaluated_room(kPoints, tiling.evaluated.point_step);
      const Scratch<float> sum_room(kPoints, tiling.sums.point_step);
      const Transformed spread = tiling.spread.in(spread_room), sums = tiling.sums.in(sum_room);
      const Transformed evaluated = tiling.evaluated.in(evaluated_room);
      Tiles tiles(problem, pass, grid, std::max(spread.pitch, evaluated.pitch));
      const Range all = Range{0, grid.size()}.part(part, tiling.parts);
      const Split blocks = Split::at_most(all.size(), tiling.kTiles);
      const Range inputs = channels_of(groups, layer.group_sources(), sources);
      const int64_t last_depth = (planes.end - 1) * pass.taps[0] / all_planes.size();
      Lookahead ahead;
      for (int64_t block = 0; block < blocks.parts; ++block) {
        ahead.clear();
        if (block + 1 < blocks.parts) {
          tiles.expect(ahead, blocks[block + 1].shifted(all.begin), last_depth, inputs,
                       channels_of(groups, layer.group_targets(), targets));
        }
        tiles.select(blocks[block].shifted(all.begin));
        for_target_channels(layer, groups, targets, [&](Range channels, int64_t column) {
          tiles.spread_target(channels, evaluated, column);
        });
        const ProductShape shape{sources.size(), targets.size(), blocks[block].size()};
        ahead.pace(kPoints * planes.size() * groups.size() * shape.products());
        for (int64_t p = 0; p < planes.size(); ++p) {
          const Pass& plane = all_planes[planes.begin + p];
          const int64_t row = p * sources.size();
          mixed[item] +=
              tiles.template spread_source<true>(plane, inputs, spread) / double(planes.size());
          // A skipped point's sums hold junk, which reaches only the taps that the plane lacks.
          for (int point = 0; point < kPoints; ++point) {
            for (int64_t g = 0; g < groups.size() && kForm.uses(plane, point); ++g) {
              const int64_t column = g * round_up(targets.size(), kWidth);
              multiply(shape,
                       LeftMatrix<float>{spread.at(point, 0, g * sources.size()), 1, spread.pitch},
                       Right::row_major(evaluated.at(point, 0, column), evaluated.pitch),
                       sums.at(point, row, column), sums.pitch, block % kBlocksPerSum > 0, &ahead);
            }
          }
          if ((block + 1) % kBlocksPerSum != 0 && block + 1 < blocks.parts) continue;
          for_target_channels(layer, groups, targets, [&](Range channels, int64_t column) {
            collect_kernel(layer, plane, sums.at(0, row, column), sums, sources, channels,
                           partial[part], block >= kBlocksPerSum);
          });
        }
      }
    });
    partial.add_up(workers);
    // The mean over the kernel's blocks, of the sum over all tiles.
    const double square =
        std::accumulate(mixed.begin(), mixed.end(), 0.0) / double(tiling.blocks());
    const bool doubtful = is_doubtful_gradient(problem, std::sqrt(square));
    count_tiles_redone(doubtful * grid.size(), grid.size());
    if (doubtful) direct<float>().run(problem, workers);
  }

  static void run(const Problem<float>& problem, const Workers& workers) {
    if (problem.layer.sums_pixels() ? is_count(problem) : is_hand_made(problem)) {
      const int64_t tiles = ceil_div(problem.images.output_pixels(), kSide * kSide);
      count_tiles_redone(tiles, tiles);
      return direct<float>().run(problem.unpacked(), workers);
    }
    if (problem.layer.sums_pixels()) return run_kernel_gradient(problem, workers);
    for_passes<float>(problem, workers, [&](const std::vector<Pass>& passes) {
      for (const Pass& pass : passes) run_pass(problem, pass, workers);
    });
  }
};

// The taps along either side of the layer's largest plane, or 0 if no square form fits it.
int64_t plane_taps(const Layer& layer) {
  for (int axis = 1; axis < 3; ++axis) {
    if (layer.strides[axis] > 1 && layer.dilation[axis] > 1) return 0;
  }
  const int64_t taps = ceil_div(layer.window[2], layer.strides[2]);
  return ceil_div(layer.window[1], layer.strides[1]) == taps ? taps : 0;
}

Estimate estimate_pass(const Layer& layer, Form form, const Pass& pass, const Spatial& count,
                       int64_t workers) {
  const auto along = [&](int axis) {
    const int64_t dilation = pass.tap_step[axis];
    if (!layer.ragged) return double(count_tiles(count[axis], form.side, dilation));
    // A ragged image's last tile is half empty, on average.
    return (double(count[axis]) + double((form.side - 1) * dilation) / 2) / double(form.side);
  };
  const double tiles = double(layer.images * count[0]) * along(1) * along(2);
  const int64_t rows = std::max<int64_t>(int64_t(tiles), 1);
  const std::vector<Pass> planes = find_planes(pass);
  double used = 0;
  for (const Pass& plane : planes)
    used += double(form.points_along(plane, 1) * form.points_along(plane, 2));
  const double groups = double(layer.groups), sources = double(layer.group_sources());
  const double points = double(form.points()), all_points = points * double(planes.size());
  const double source_vectors = std::ceil(groups * sources / kWidth);
  const double target_vectors = groups * double(ceil_div(layer.group_targets(), kWidth));
  const double kernel_vectors = sources * target_vectors;

  Estimate estimate;
  Work& work = estimate.work;
  const auto transforms = [&](int64_t group_parts, int64_t source_passes, int64_t target_passes) {
    const double spread = tiles * all_points * double(source_passes);
    const double collected = tiles * points * double(target_passes);
    work.add(Cost::kTransform, spread * source_vectors + collected * target_vectors);
    work.add(Cost::kTransformTile, (spread + collected) / points * double(group_parts));
  };
  if (layer.sums_pixels()) {
    const KernelTiling tiling(layer, planes.size(), rows, workers);
    const double blocks =
        double(tiling.parts * ceil_div(ceil_div(rows, tiling.parts), tiling.kTiles));
    const double parts = double(tiling.sources.parts);
    work = product_work<float>(used * groups * blocks * parts, sources / parts,
                               layer.group_targets(), tiles / blocks);
    transforms(tiling.groups.parts, tiling.targets.parts,
               tiling.sources.parts * tiling.planes.parts);
    work.add(Cost::kTransformKernel, all_points * kernel_vectors * double(tiling.parts));
    const int64_t own =
        tiling.spread.point_step + tiling.evaluated.point_step + tiling.sums.point_step;
    work.add(Cost::kFarVector,
             is_far(layer, points * double(own) / kWidth / 2) * blocks * used * kernel_vectors);
    estimate.workspace_bytes =
        4 * (workers * form.points() * own + (tiling.parts - 1) * layer.kernel_size());
    estimate.work_items = tiling.parts * tiling.blocks();
    return estimate;
  }
  const TargetTiling tiling(layer, form, planes.size(), rows, workers);
  const TargetBlocking<float>& blocking = tiling.blocking;
  const bool shared = blocking.shares_kernel();
  const double blocks = double(blocking.rows.parts), parts = double(tiling.sources.parts);
  work = product_work<float>(used * groups * blocks * parts, tiles / blocks, layer.group_targets(),
                             sources / parts);
  transforms(blocking.groups.parts, blocking.targets.parts, 1);
  const int64_t own = tiling.spread.point_step + tiling.products.point_step;
  estimate.workspace_bytes = 4 * form.points() * workers * own;
  estimate.work_items = blocking.items();
  if (layer.packed) {
    // A model's kernels together outgrow the caches, so each comes from memory once.
    const double growth = used - double(volume(pass.taps));
    work.add(Cost::kMemoryLine, growth * kernel_vectors * kVectorBytes / kCacheLine);
    work.add(Cost::kFarVector,
             is_far(layer, used * kernel_vectors) * blocks * used * kernel_vectors);
    return estimate;
  }
  work.add(Cost::kTransformKernel, all_points * kernel_vectors * (shared ? 1 : blocks));
  work.add(layer.backward() ? Cost::kPackTransposed : Cost::kPack,
           double(volume(pass.taps)) * kernel_vectors * (shared ? 1 : blocks));
  work.add(Cost::kFarVector,
           (shared && is_far(layer, used * kernel_vectors)) * (blocks + 2) * used * kernel_vectors);
  const int64_t kernel = (shared ? tiling.kernel_blocks(layer) : workers) * tiling.point_size;
  estimate.workspace_bytes += 4 * form.points() * kernel;
  return estimate;
}

// The algorithm of one tile size, for planes of any of these sizes.
template <int kSide, int... kTaps>
Algorithm<float> winograd(const char* name) {
  const auto estimate = [](const Layer& layer, int64_t workers) -> std::optional<Estimate> {
    constexpr int64_t kMostPlanes = 1024;
    const int64_t taps = plane_taps(layer);
    if (layer.precision == Precision::kHighest || layer.channels_first ||
        ((taps != kTaps) && ...) || layer.taps() > kMostPlanes * taps * taps) {
      return std::nullopt;
    }
    Estimate total = sum_over_passes(layer, [&](const Pass& pass, const Spatial& count) {
      return estimate_pass(layer, {kSide, taps}, pass, count, workers);
    });
    // With very few channels, chance alone would put many tiles in doubt.
    total.reliable = std::min(layer.group_sources(), layer.group_targets()) >= 4;
    return total;
  };
  const auto run = [](const Problem<float>& problem, const Workers& workers) {
    ((plane_taps(problem.layer) == kTaps ? Winograd<kSide, kTaps>::run(problem, workers) : void()),
     ...);
  };
  const auto packed_size = [](const Layer& layer) -> int64_t {
    const int64_t taps = plane_taps(layer);
    if (((taps != kTaps) && ...)) return 0;
    const auto phases = [&](int axis) { return std::min(layer.strides[axis], layer.window[axis]); };
    return checked_product(layer.groups, layer.window[0], phases(1), phases(2),
                           Form{kSide, taps}.points(),
                           packed_matrices(layer, nullptr).matrix_size());
  };
  const auto pack = [](const Problem<float>& problem, float* to) {
    ((plane_taps(problem.layer) == kTaps ? Winograd<kSide, kTaps>::pack(problem, to) : void()),
     ...);
  };
  // What is in doubt runs directly, on the plain kernel.
  return {name, "kernel to the Winograd domain", estimate, run, nullptr,
          1,    {packed_size, pack, true}};
}

}  // namespace

Algorithm<float> winograd4() { return winograd<4, 2, 3>("winograd4"); }
Algorithm<float> winograd3() { return winograd<3, 3>("winograd3"); }
Algorithm<float> winograd2() { return winograd<2, 3, 5>("winograd2"); }

}  // namespace jaxops::cpu

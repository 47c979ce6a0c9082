// Direct convolution as an indirect GEMM: the patches, read in place, times the packed kernel, a
// block at a time. It supports every channels-last layer.
#include "ffi/cpu/ops/conv/direct/direct.h"

#include "ffi/cpu/ops/conv/direct/indirection.h"
#include "ffi/cpu/ops/conv/direct/pointwise.h"
#include "ffi/cpu/ops/conv/weight_packing.h"
#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

// The K block size of the GEMM. A microkernel's step is long enough for L2 to feed it, so a panel
// need only fit well within L2. The upper limit keeps rounding errors small.
template <typename T>
int64_t panel_depth(const Layer& layer) {
  return std::clamp<int64_t>(layer.machine.caches.l2 / 8 / (kPanel<T> * sizeof(T)), 16, 512);
}

// Narrow groups are taken together, so that whole cache lines are used.
int64_t groups_at_once(const Layer& layer) { return ceil_div(64, layer.group_targets()); }

// The most source channels that some groups' chunks span.
int64_t chunk_channels(const Layer& layer, const Split& groups, const PatchChunk& chunk) {
  return channels_of({0, groups.largest()}, layer.group_sources(), {0, chunk.channels.size()})
      .size();
}

// Block sizes for the forward pass and the input gradient.
template <typename T>
struct DirectTiling {
  PatchChunks chunks;
  TargetBlocking<T> blocking;
  int64_t group_pitch, sum_pitch, block_size;
  bool in_place;  // Summing straight into the target lets its cache misses overlap the arithmetic.

  DirectTiling(const Layer& layer, const Subconv& subconv, int64_t rows, int64_t workers)
      : chunks(layer, subconv, panel_depth<T>(layer)),
        blocking(layer, rows, limits(layer, rows, chunks.largest().depth()), workers),
        group_pitch(round_up(blocking.targets.largest(), kLanes<T>)),
        sum_pitch(padded_pitch<T>(blocking.groups.largest() * group_pitch)),
        block_size(RightMatrix<T>::packed_size(chunks.largest().depth(), group_pitch)),
        in_place(subconv.has_contiguous_target() && layer.group_targets() % kLanes<T> == 0 &&
                 !layer.types.converts()) {}

  static BlockLimits limits(const Layer& layer, int64_t rows, int64_t depth) {
    // Enough rows to repay fetching a panel, and more where a row is little work.
    const int64_t row_work = depth * ceil_div(layer.target_channels(), kLanes<T>);
    const int64_t block_rows = (row_work < 128 ? 32 : 16) * kTileRows;
    // A block of sums takes an eighth of the cache budget. All rows make one block as long as that
    // leaves room for 128 columns.
    const int64_t sums = layer.machine.cache_budget_bytes() / 8 / sizeof(T);
    const int64_t few_rows = std::max(sums / 128, block_rows);
    int64_t targets = sums / (rows <= few_rows ? few_rows : block_rows);
    // A kernel that exceeds L2 needs room there for two blocks: one in use, one being prefetched.
    if (layer.packed && exceeds_l2(layer, double(layer.kernel_size()) / kLanes<T>)) {
      targets = std::min<int64_t>(targets, layer.machine.caches.l2 / 4 / sizeof(T) / depth);
    }
    return {block_rows, few_rows, groups_at_once(layer), targets};
  }

  int64_t kernel_blocks() const {
    return blocking.groups.size * blocking.targets.parts * chunks.size();
  }
  int64_t workspace(const Layer& layer, int64_t workers) const {
    return (layer.packed               ? 0
            : blocking.shares_kernel() ? kernel_blocks()
                                       : workers) *
               block_size +
           workers * blocking.rows.largest() * (chunks.largest().depth() + sum_pitch);
  }
};

template <typename T>
int64_t packed_size(const Layer& layer) {
  return checked_product(layer.groups, direct_matrices<T>(layer, nullptr).matrix_size());
}

template <typename T>
void pack(const ConvProblem<T>& problem, T* to) {
  const Layer& layer = problem.layer;
  const PackedMatrices<T> matrices = direct_matrices<T>(layer, to);
  for (int64_t group = 0; group < layer.groups; ++group) {
    pack_panels(to + group * matrices.matrix_size(), matrices.part(group, 0, 0),
                problem.w + group * matrices.columns, layer.output_channels, matrices.depth,
                matrices.columns, false);
  }
}

// If `whole`, `positions` is all of the sub-convolution's positions, in order.
template <typename T>
void run_subconv(const ConvProblem<T>& problem, const Subconv& subconv,
                 const PositionSubset& positions, bool whole, const Workers& workers) {
  const Layer& layer = problem.layer;
  if (positions.size == 0) return;
  const DirectTiling<T> tiling(layer, subconv, positions.size, workers.count());
  const PatchChunks& chunks = tiling.chunks;
  const TargetBlocking<T>& blocking = tiling.blocking;
  const int64_t group_sources = layer.group_sources(), group_targets = layer.group_targets();
  const PackedMatrices<T> packed = direct_matrices(layer, problem.packed);
  const auto rows_of = [&](const PatchChunk& chunk) {
    return Range{0, chunk.depth()}.shifted(chunk.taps.begin * group_sources + chunk.channels.begin);
  };
  const KernelBlocks<T> kernel(
      problem, tiling.kernel_blocks(), packed.data ? 0 : tiling.block_size,
      !packed.data && blocking.shares_kernel(), workers,
      [&](int64_t block) {
        const PatchChunk chunk = chunks[block % chunks.size()];
        const int64_t column = block / chunks.size();
        return KernelPart{&subconv, chunk.taps, column / blocking.targets.parts, chunk.channels,
                          blocking.targets[column % blocking.targets.parts]};
      },
      [&](const KernelPart& part, T* to) {
        const auto layout =
            RightMatrix<T>::packed(to, part.taps.size() * part.sources.size(), part.targets.size());
        for (int64_t tap = part.taps.begin; tap < part.taps.end; ++tap) {
          TapMatrix<T>(problem, part, tap).pack(to, layout);
          to += part.sources.size() * layout.depth_step;
        }
      });
  const int64_t target_width = layer.target_channels();
  const bool in_place = whole && tiling.in_place;
  const Epilogue<T>& epilogue = problem.epilogue;
  const bool fuses_post_ops = whole && subconv.has_contiguous_target() &&
                              PostOps<T>::takes(problem.target(), layer.paired) &&
                              PostOps<T>::takes(epilogue.residual, layer.paired);
  const PostOps<T> all_post_ops(problem.target(), target_width, target_width, epilogue.bias,
                                epilogue.residual, epilogue.activation);

  // A kernel that exceeds L2 is prefetched one chunk ahead, in place of the pixels.
  const bool streams_kernel = packed.data && layer.groups == 1 &&
                              exceeds_l2(layer, double(layer.kernel_size()) / kLanes<T>);

  // A piece's first block is not prefetched, so a prepacked kernel is split into few pieces.
  const int64_t all = blocking.items(), few = std::min(all, std::max(2 * workers.count(), all / 8));
  const int64_t pieces = workers.pieces(packed.data ? few : all);
  workers.for_each(pieces, [&](int64_t piece) {
    const Range items = Range{0, all}.part(piece, pieces);
    IndirectionBuffer<T> patches(problem, subconv, chunks.largest(), blocking.rows.largest(),
                                 chunk_channels(layer, blocking.groups, chunks.largest()));
    const ScratchBuffer<T> tile(in_place ? 0 : blocking.rows.largest(), tiling.sum_pitch);
    const ScratchBuffer<T> buffer(kernel.private_size());
    std::vector<PixelRun> runs, next_runs;
    Prefetcher prefetcher;
    positions.find_runs(blocking[items.begin].rows, next_runs);
    for (int64_t index = items.begin; index < items.end; ++index) {
      const auto [rows, groups, target_part] = blocking[index];
      const Range targets = blocking.targets[target_part];
      runs.swap(next_runs);
      prefetcher.clear();
      if (index + 1 < items.end) {
        const auto next = blocking[index + 1];
        const Range sources = channels_of(next.groups, group_sources, {0, group_sources});
        const Range results =
            channels_of(next.groups, group_targets, blocking.targets[next.target_part]);
        positions.find_runs(next.rows, next_runs);
        for (const PixelRun& run : next_runs) {
          if (next.target_part == 0 && !problem.cached.source)
            subconv.prefetch_source(prefetcher, problem.source(), sources, run, subconv.last_tap());
          if (!problem.cached.target)
            subconv.prefetch_target(prefetcher, problem.target(), results, run);
          if (epilogue.residual)
            subconv.prefetch_target(prefetcher, epilogue.residual, results, run);
        }
      }
      int64_t height = 0;
      for (const PixelRun& run : runs) height += run.length;
      if (height == 0) continue;
      prefetcher.pace(height * groups.size() * targets.size() * volume(subconv.taps) * group_sources
                      << layer.paired);
      T* const sums = in_place ? problem.target().wide() + rows.begin * target_width +
                                     groups.begin * group_targets + targets.begin
                               : tile.data();
      const int64_t pitch = in_place ? target_width : tiling.sum_pitch;
      const int64_t group_pitch = in_place ? group_targets : tiling.group_pitch;
      for (int64_t c = 0; c < chunks.size(); ++c) {
        const PatchChunk chunk = chunks[c];
        const ProductShape shape{height, targets.size(), chunk.depth() << layer.paired};
        if (const bool is_last = c + 1 == chunks.size(); streams_kernel) {
          prefetcher.clear();
          if (index + is_last < items.end) {
            packed.enqueue_prefetch(prefetcher, 0, rows_of(chunks[is_last ? 0 : c + 1]),
                                    blocking.targets[blocking[index + is_last].target_part]);
          }
          prefetcher.pace(shape.products());
        }
        if (chunk.channels.begin == 0 || problem.source().converts())
          patches.locate(runs, chunk, channels_of(groups, group_sources, chunk.channels));
        for (int64_t group = groups.begin; group < groups.end; ++group) {
          const int64_t block = (group * blocking.targets.parts + target_part) * chunks.size() + c;
          auto right = packed.data
                           ? packed.part(group, rows_of(chunk).begin, targets.begin)
                           : RightMatrix<T>::packed(
                                 kernel.get(block, buffer.data(), prefetcher, shape.products()),
                                 shape.depth, shape.columns);
          right.paired = layer.paired;
          const PostOps<T> post_ops =
              all_post_ops.part(rows.begin, group * group_targets + targets.begin, targets.size());
          const bool finishes =
              fuses_post_ops && c + 1 == chunks.size() && !(in_place && epilogue.empty());
          multiply(shape, patches.rows(chunk, group * group_sources + chunk.channels.begin), right,
                   sums + (group - groups.begin) * group_pitch, pitch, c > 0, &prefetcher,
                   finishes ? &post_ops : nullptr);
        }
      }
      for (int64_t group = groups.begin; group < groups.end && !fuses_post_ops; ++group) {
        const Range channels = targets.shifted(group * group_targets);
        const T* from = sums + (group - groups.begin) * group_pitch;
        for (const PixelRun& run : runs) {
          problem.epilogue.apply({problem.target(), target_width, run.target, run.length,
                                  subconv.target_step[2], channels},
                                 from, pitch);
          from += run.length * pitch;
        }
      }
    }
  });
}

// Block sizes for the kernel gradient. An item sums one block of the kernel over part of the
// pixels.
template <typename T>
struct DirectKernelGradTiling {
  Split groups, targets;
  int64_t block_rows;
  PatchChunks chunks;
  int64_t parts, sum_pitch;
  bool copies_x;  // if its pixels are too far apart to stay in L1
  bool packs_dy;  // if its rows end inside a vector or would crowd into a few cache sets

  DirectKernelGradTiling(const Layer& layer, const Subconv& subconv, int64_t rows, int64_t workers)
      : groups(Split::at_most(layer.groups, groups_at_once(layer))),
        targets(Split::at_most(layer.group_targets(), 256, kPanel<T>)),
        block_rows(std::max<int64_t>(panel_depth<T>(layer) / 4, 8)),
        // The sums take up to a quarter of L2.
        chunks(layer, subconv,
               layer.machine.caches.l2 / 4 / sizeof(T) /
                   (groups.largest() * round_up(targets.largest(), kLanes<T>))) {
    // With few pixels, reading them twice costs less than partial sums of the whole kernel.
    if (rows < 4 * block_rows) targets.balance(chunks.size() * groups.parts, workers);
    parts = count_parts(rows, 16 * block_rows, blocks(), workers);
    sum_pitch = padded_pitch<T>(targets.largest());
    const int64_t width = layer.output_channels;
    packs_dy = layer.types.y != Storage::kWide || layer.group_targets() % kLanes<T> != 0 ||
               (width > kPanel<T> && width * sizeof(T) % 256 == 0);
    copies_x = chunks.largest().segment_length() >= 32 && targets.largest() > kPanel<T> &&
               !layer.machine.hides_l2_latency() && layer.types.x == Storage::kWide;
  }

  int64_t blocks() const { return chunks.size() * groups.parts * targets.parts; }
  int64_t group_sums() const { return chunks.largest().depth() * sum_pitch; }
  int64_t panels_size() const { return RightMatrix<T>::packed_size(block_rows, targets.largest()); }
  int64_t workspace(const Layer& layer, int64_t workers) const {
    return (parts - 1) * layer.kernel_size() +
           workers * (panels_size() + groups.largest() * group_sums());
  }
};

template <typename T>
void run_kernel_gradient(const ConvProblem<T>& problem, const Workers& workers) {
  const Layer& layer = problem.layer;
  const Subconv subconv(layer, problem.images);
  const PositionGrid positions = subconv.positions();
  const DirectKernelGradTiling<T> tiling(layer, subconv, positions.size(), workers.count());
  const PartialSums<T> partial(problem.w, layer.kernel_size(), tiling.parts);
  const int64_t width = layer.output_channels, group_sums = tiling.group_sums();
  const int64_t group_sources = layer.group_sources(), group_targets = layer.group_targets();

  workers.for_each(tiling.parts * tiling.blocks(), [&](int64_t item) {
    const int64_t part = item / tiling.blocks(),
                  column = item % tiling.blocks() / tiling.chunks.size();
    const PatchChunk chunk = tiling.chunks[item % tiling.chunks.size()];
    const Range groups = tiling.groups[column / tiling.targets.parts];
    const Range targets = tiling.targets[column % tiling.targets.parts];
    const Range pixels = Range{0, positions.size()}.part(part, tiling.parts);
    const Split row_blocks = Split::at_most(pixels.size(), tiling.block_rows);
    IndirectionBuffer<T> patches(problem, subconv, chunk, tiling.block_rows,
                                 chunk_channels(layer, tiling.groups, chunk));
    const ScratchBuffer<T> panels(tiling.panels_size()), sums(groups.size(), group_sums);
    const Range sources = channels_of(groups, group_sources, chunk.channels);
    const Spatial last_tap = subconv.tap_at(chunk.taps.end - 1);
    const Range results = channels_of(groups, group_targets, targets);
    const int64_t segments = chunk.segments(), length = chunk.segment_length();
    const int64_t copy_pitch = padded_pitch<T>(length);
    const ScratchBuffer<T> copied(tiling.copies_x ? tiling.block_rows : 0, copy_pitch);
    const auto flush_sums = [&](bool add) {
      T* first = partial[part] + (chunk.taps.begin * group_sources + chunk.channels.begin) * width;
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        for (int64_t k = 0; k < chunk.depth(); ++k) {
          T* to = first + k * width + group * group_targets + targets.begin;
          const T* from = &sums[(group - groups.begin) * group_sums + k * tiling.sum_pitch];
          add ? accumulate(to, from, targets.size()) : copy(to, from, targets.size());
        }
      }
    };
    std::vector<PixelRun> runs, next_runs;
    Prefetcher prefetcher;
    subconv.find_runs(positions, row_blocks[0].shifted(pixels.begin), next_runs);
    for (int64_t block = 0; block < row_blocks.parts; ++block) {
      const Range rows = row_blocks[block].shifted(pixels.begin);
      runs.swap(next_runs);
      prefetcher.clear();
      if (block + 1 < row_blocks.parts) {
        subconv.find_runs(positions, row_blocks[block + 1].shifted(pixels.begin), next_runs);
        for (const PixelRun& run : next_runs) {
          subconv.prefetch_source(prefetcher, problem.x, sources, run, last_tap);
          subconv.prefetch_target(prefetcher, problem.y, results, run);
        }
      }
      prefetcher.pace(rows.size() * groups.size() * targets.size() * chunk.depth());
      patches.locate(runs, chunk, sources);
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        const Stored<T> dy =
            problem.y + (rows.begin * width + group * group_targets + targets.begin);
        auto right = RightMatrix<T>::row_major(dy.wide(), width);
        if (tiling.packs_dy) {
          right = RightMatrix<T>::packed(panels.data(), rows.size(), targets.size());
          pack_panels(panels.data(), right, dy, width, rows.size(), targets.size(), false);
        }
        for (int64_t segment = 0; segment < segments; ++segment) {
          const auto multiply_by = [&](const auto& left) {
            multiply(
                {length, targets.size(), rows.size()}, left, right,
                &sums[(group - groups.begin) * group_sums + segment * length * tiling.sum_pitch],
                tiling.sum_pitch, block % kBlocksPerSum > 0, &prefetcher);
          };
          const auto x = patches.columns(segment, group * group_sources + chunk.channels.begin);
          for (int64_t k = 0; k < rows.size() && tiling.copies_x; ++k) {
            copy(&copied[k * copy_pitch], x.starts[k] + x.offset, length);
          }
          tiling.copies_x ? multiply_by(LeftMatrix<T>{copied.data(), 1, copy_pitch})
                          : multiply_by(x);
        }
      }
      if ((block + 1) % kBlocksPerSum == 0 || block + 1 == row_blocks.parts) {
        flush_sums(block >= kBlocksPerSum);
      }
    }
  });
  partial.add_up(workers);
}

template <typename T>
std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  if (layer.channels_first) return std::nullopt;
  if (!layer.paired && is_product(layer, layer.typical_images()))
    return estimate_product<T>(layer, false, workers);
  const double groups = double(layer.groups);
  const double vectors = groups * double(ceil_div(layer.group_targets(), kLanes<T>));
  return sum_over_subconvs(layer, [&](const Subconv& subconv, const Spatial& count) {
    const int64_t rows = layer.images * volume(count);
    const double runs = double(rows / count[2]),
                 depth = double(volume(subconv.taps) * layer.group_sources());
    const bool widens = (layer.is_input_grad() ? layer.types.y : layer.types.x) != Storage::kWide;
    const double widened = widens * double(rows) * groups * depth / kLanes<T>;
    Work work;
    int64_t workspace, items;
    if (layer.is_kernel_grad()) {
      const DirectKernelGradTiling<T> tiling(layer, subconv, rows, workers);
      const PatchChunk chunk = tiling.chunks.largest();
      const double blocks = double(ceil_div(rows, tiling.block_rows));
      const double length = double(chunk.segment_length());
      work = product_work<T>(groups * blocks * depth / length, length, layer.group_targets(),
                             double(rows) / blocks);
      // A tile of few rows is bound by multiply-add latency, as one that is one vector wide is.
      work.add(Cost::kThinStep, not_negative(kTileRows - chunk.segment_length()) * double(rows) *
                                    groups * depth / length);
      work.add(tiling.chunks.locate_work(double(rows), runs + blocks),
               double(tiling.groups.parts * tiling.targets.parts));
      work.add(Cost::kCopy, tiling.packs_dy * double(rows * tiling.chunks.size()) * vectors);
      work.add(Cost::kCopy,
               tiling.copies_x * double(rows * tiling.targets.parts) * groups * depth / kLanes<T>);
      work.add(Cost::kCopy, widened * double(tiling.targets.parts));
      work.add(Cost::kPack, double(tiling.parts) * depth * vectors);
      workspace = tiling.workspace(layer, workers);
      items = tiling.parts * tiling.blocks();
    } else {
      const DirectTiling<T> tiling(layer, subconv, rows, workers);
      const TargetBlocking<T>& blocking = tiling.blocking;
      const double chunks = double(tiling.chunks.size()), blocks = double(blocking.rows.parts);
      // Tiles skip lines of padding, unless they straddle a line that is not.
      const double straddling = (kTileRows - 1.0) / double(count[1] * count[2]);
      const double valid =
          subconv.valid_fraction(0) * std::min(subconv.valid_fraction(1) + straddling, 1.0);
      work = product_work<T>(groups * blocks * chunks, double(rows) / blocks, layer.group_targets(),
                             valid * depth / chunks);
      work.add(tiling.chunks.locate_work(double(rows), runs + blocks), double(blocking.columns()));
      work.add(Cost::kCopy, !(tiling.in_place || layer.paired) * double(rows) * vectors);
      work.add(Cost::kCopy, widened * double(blocking.targets.parts));
      const double packings = layer.packed ? 0 : blocking.shares_kernel() ? 1 : blocks;
      work.add(layer.is_input_grad() ? Cost::kPackTransposed : Cost::kPack,
               packings * depth * vectors);
      work.add(Cost::kFarVector, exceeds_l2(layer, depth * vectors) * blocks * depth * vectors);
      workspace = tiling.workspace(layer, workers);
      items = blocking.items();
    }
    return Estimate{work, workspace * int64_t(sizeof(T)), items};
  });
}

template <typename T>
void run(const ConvProblem<T>& problem, const Workers& workers) {
  if (!problem.layer.paired && is_product(problem.layer, problem.images)) {
    const int64_t pixels = problem.images.output_pixels();
    return run_product(
        problem, block_product<T>(problem.layer, pixels, problem.packed, false, workers.count()),
        workers);
  }
  if (problem.layer.is_kernel_grad()) return run_kernel_gradient(problem, workers);
  for_subconvs<T>(problem, workers, [&](const std::vector<Subconv>& subconvs) {
    for (const Subconv& subconv : subconvs) {
      const PositionGrid grid = subconv.positions();
      const auto find_runs = [&](Range range, std::vector<PixelRun>& runs) {
        subconv.find_runs(grid, range, runs);
      };
      run_subconv(problem, subconv, {grid.size(), find_runs}, true, workers);
    }
  });
}

template <typename T>
Runner<T> prepare(const Layer& layer, int64_t workers, bool) {
  return prepare_product<T>(layer, false, workers, run<T>);
}

}  // namespace

void run_direct_on_subset(const ConvProblem<float>& problem, const Subconv& subconv,
                          const PositionSubset& subset, const Workers& workers) {
  run_subconv(problem, subconv, subset, false, workers);
}

template <typename T>
ConvAlgorithm<T> direct() {
  return {"direct",
          "kernel to panels",
          estimate<T>,
          run<T>,
          prepare<T>,
          1,
          {packed_size<T>, pack<T>, false},
          true};
}

template ConvAlgorithm<float> direct();
template ConvAlgorithm<double> direct();

}  // namespace jaxops::cpu

// Convolution vectorised over pixels, for channels-first data or channels too few to fill a vector.
// It supports every layer. planes.h describes how a block of the image is laid out.
#include <cmath>

#include "ffi/cpu/ops/conv/planar/planes.h"
#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

constexpr int kSums = kTileRows * kTileVectors;  // vectors in registers

// The most vectors of positions in a tile of this many target channels: a power of two.
constexpr int widest_tile(int rows) { return kSums / rows >= 8 ? 8 : kSums / rows >= 4 ? 4 : 2; }

// Block sizes: how many channels are copied together, and how many pixels then fit in cache.
template <typename T>
struct PlanarTiling {
  Split groups, sources, targets;
  PlaneLayout layout;

  static PlanarTiling make(const Layer& layer, const Subconv& subconv, const Spatial& count,
                           int64_t workers) {
    const int64_t cache = layer.machine.caches.l2 / sizeof(T), taps = volume(subconv.taps);
    const int64_t inputs = layer.group_sources(), outputs = layer.group_targets();
    const int64_t longest = layer.machine.caches.l1 / 2 / sizeof(T);
    // Several groups are taken together: channels last, to fill whole vectors, and channels first,
    // if the images are small.
    int64_t together =
        layer.channels_first ? longest / volume(count) : 32 / std::max(inputs, outputs);
    int64_t most_sources = inputs, most_targets = 16 * kTileRows;
    if (layer.is_kernel_grad()) {  // each weight's sum is a vector, and they all stay in cache
      const int64_t pairs = std::max<int64_t>(cache / 4 / kLanes<T> / taps, 1);
      most_targets = std::min(outputs, std::max<int64_t>(int64_t(std::sqrt(pairs)), kTileVectors));
      most_sources = pairs / most_targets;
      together = std::min(together, pairs / (inputs * outputs));
    }
    const Split sources = Split::at_most(inputs, most_sources);
    const Split targets =
        Split::at_most(outputs, most_targets, layer.is_kernel_grad() ? 1 : kTileRows);
    const Split groups =
        Split::at_most(layer.groups, sources.parts * targets.parts > 1 ? 1 : together);
    const int64_t phases = PlaneLayout(subconv, longest, count).phases();
    const int64_t planes = groups.largest() * (phases * sources.largest() + targets.largest());
    int64_t positions = std::min(cache / 3 / planes, longest);
    // Each worker needs a few blocks.
    const int64_t wanted = ceil_div(workers > 1 ? 2 * workers : 1, layer.images * groups.parts);
    if (wanted > 1) positions = std::min(positions, volume(count) / wanted);
    return {groups, sources, targets, {subconv, std::max<int64_t>(positions / 64, 1) * 64, count}};
  }

  PlaneBuffers<T> planes(const ConvProblem<T>& problem, const Subconv& subconv) const {
    return {problem, subconv, layout, groups.largest() * sources.largest(),
            groups.largest() * targets.largest()};
  }
  int64_t kernel_blocks() const { return groups.parts * sources.parts * targets.parts; }
  int64_t parts(int64_t blocks, int64_t workers) const {
    return count_parts(blocks, 4, kernel_blocks(), workers);
  }
};

// The positions of a typical image of the batch, from which the block sizes are chosen.
Spatial typical_count(const Layer& layer, const Subconv& subconv) {
  Spatial count = subconv.view(layer.typical_images()[0]).count;
  for (int64_t& size : count) size = std::max<int64_t>(size, 1);
  return count;
}

// Some rows of the kernel's matrix, for up to kTileRows target channels.
template <typename T>
struct FilterBlock {
  const T* source;
  const int64_t* offsets;
  int64_t depth;
  const T* weights;  // the channels' are side by side
  const T* bias;     // or null
  bool add;
  T* target;
  int64_t plane_size;
};

template <int kRows, int kVectors, typename T>
JAXOPS_INLINE void filter_tile(const FilterBlock<T>& filter, int64_t at) {
  Vec<T> tile[kRows][kVectors];
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    const Vec<T> start = filter.bias ? splat(sum_from(filter.bias[i])) : Vec<T>{};
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { tile[i][j] = start; });
  });
  const T *weights = filter.weights, *source = filter.source + at;
  for (int64_t k = 0; k < filter.depth; ++k, weights += kRows) {
    const T* from = source + filter.offsets[k];
    asm("" : "+r"(from));
    Vec<T> values[kVectors];
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA {
      values[j] = load(from + j * kLanes<T>);
      if constexpr (kRows > 1) keep_in_register(values[j]);
    });
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      const Vec<T> weight = splat(weights[i]);
      unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { tile[i][j] += weight * values[j]; });
    });
  }
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    T* to = filter.target + i * filter.plane_size + at;
    if (filter.add) {
      unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { tile[i][j] += load(to + j * kLanes<T>); });
    }
    unroll<kVectors>([&](auto j) JAXOPS_LAMBDA { store(to + j * kLanes<T>, tile[i][j]); });
  });
}

template <int kRows, typename T>
[[gnu::noinline]] void filter_span(const FilterBlock<T> filter, int64_t vectors,
                                   Prefetcher& prefetcher) {
  constexpr int kWidest = widest_tile(kRows);
  const int64_t lines = prefetcher.share(kRows * kWidest * kLanes<T> * filter.depth);
  int64_t at = 0;
  for (; vectors >= kWidest; vectors -= kWidest, at += kWidest * kLanes<T>) {
    prefetcher.fetch(lines);
    filter_tile<kRows, kWidest>(filter, at);
  }
  unroll<3>([&](auto halvings) JAXOPS_LAMBDA {
    if constexpr (constexpr int kVectors = kWidest >> (halvings + 1); kVectors > 0) {
      if (!(vectors & kVectors)) return;
      filter_tile<kRows, kVectors>(filter, at);
      at += kVectors * kLanes<T>;
    }
  });
}

// Splits a group's target channels into tiles, and its sums into parts that fit in L1.
struct FilterBlocking {
  Split targets, depths;

  template <typename T>
  static FilterBlocking make(const Layer& layer, int64_t targets, int64_t depth) {
    const int64_t deepest = layer.machine.caches.l1 / (kPanel<T> * sizeof(T));
    return {Split::at_most(targets, kTileRows),
            Split::at_most(depth, targets > kTileRows ? deepest : 1024)};
  }
};

// Gives each tile of target channels its weights in the order that it reads them.
template <typename T>
void pack_weights(const ConvProblem<T>& problem, const Subconv& subconv, const Split& target_parts,
                  T* to, const Workers& workers) {
  const Layer& layer = problem.layer;
  const int64_t inputs = layer.group_sources(), taps = volume(subconv.taps);
  const int64_t width = layer.output_channels, tap_size = layer.kernel_size() / layer.taps();
  const int64_t source_step = layer.is_input_grad() ? 1 : width,
                target_step = layer.is_input_grad() ? width : 1;
  const ScratchBuffer<int64_t> tap_starts(taps);
  for (int64_t tap = 0; tap < taps; ++tap) tap_starts[tap] = subconv.kernel_tap(tap) * tap_size;
  const Workers packers = workers.for_cost(2 * double(layer.kernel_size()));
  packers.for_ranges(layer.groups * target_parts.parts, 1, [&](Range range) {
    for (int64_t item = range.begin; item < range.end; ++item) {
      const int64_t group = item / target_parts.parts;
      const Range targets = target_parts[item % target_parts.parts];
      const Split tiles = Split::at_most(targets.size(), kTileRows);
      T* next = to + (group * layer.group_targets() + targets.begin) * taps * inputs;
      for (int64_t tile = 0; tile < tiles.parts; ++tile) {
        const Range rows = tiles[tile].shifted(targets.begin);
        for (int64_t tap = 0; tap < taps; ++tap) {
          const T* from = problem.w.wide() + tap_starts[tap] + group * (width / layer.groups);
          for (int64_t c = 0; c < inputs; ++c) {
            for (int64_t o = rows.begin; o < rows.end; ++o)
              *next++ = from[c * source_step + o * target_step];
          }
        }
      }
    }
  });
}

template <typename T>
void run_subconv(const ConvProblem<T>& problem, const Subconv& subconv, const Workers& workers) {
  const Layer& layer = problem.layer;
  const auto tiling =
      PlanarTiling<T>::make(layer, subconv, typical_count(layer, subconv), workers.count());
  const PositionGrid blocks = tiling.layout.blocks(problem.images);
  const int64_t inputs = layer.group_sources(), outputs = layer.group_targets();
  const int64_t depth = volume(subconv.taps) * inputs, group_parts = tiling.groups.parts;
  const ScratchBuffer<T> weights(depth, layer.target_channels());
  pack_weights(problem, subconv, tiling.targets, weights.data(), workers);

  workers.for_ranges(blocks.size() * group_parts, 1, [&](Range items) {
    PlaneBuffers<T> planes = tiling.planes(problem, subconv);
    Prefetcher prefetcher;
    PlanarBlock next = tiling.layout.block(blocks, items.begin / group_parts);
    for (int64_t item = items.begin; item < items.end; ++item) {
      const PlanarBlock block = next;
      const Range groups = tiling.groups[item % group_parts];
      planes.read_source(block, channels_of(groups, inputs, {0, inputs}));
      prefetcher.clear();
      planes.prefetch_target(prefetcher, block, channels_of(groups, outputs, {0, outputs}));
      if (item + 1 < items.end) {
        const int64_t part = (item + 1) % group_parts;
        if (part == 0) next = tiling.layout.block(blocks, (item + 1) / group_parts);
        planes.prefetch_source(prefetcher, next,
                               channels_of(tiling.groups[part], inputs, {0, inputs}));
      }
      prefetcher.pace(block.rows * block.columns * groups.size() * outputs * depth);
      const int64_t* offsets = planes.offsets(block, inputs);
      for (int64_t part = 0; part < tiling.targets.parts; ++part) {
        const Range targets = tiling.targets[part];
        const auto blocking = FilterBlocking::make<T>(layer, targets.size(), depth);
        for (int64_t g = 0; g < groups.size(); ++g) {
          const int64_t first = (groups.begin + g) * outputs + targets.begin;
          for (int64_t d = 0; d < blocking.depths.parts; ++d) {
            const Range ks = blocking.depths[d];
            for (int64_t tile = 0; tile < blocking.targets.parts; ++tile) {
              const Range rows = blocking.targets[tile];
              const T* bias = problem.epilogue.bias;
              const FilterBlock<T> filter{
                  planes.source(g * inputs),
                  offsets + ks.begin,
                  ks.size(),
                  &weights[(first + rows.begin) * depth + ks.begin * rows.size()],
                  bias && d == 0 ? bias + first + rows.begin : nullptr,
                  d > 0,
                  planes.target(g * targets.size() + rows.begin),
                  planes.target_size()};
              unroll<kTileRows>([&](auto last) JAXOPS_LAMBDA {
                if (rows.size() == last + 1)
                  filter_span<last + 1>(filter, ceil_div(block.length(), kLanes<T>), prefetcher);
              });
            }
          }
        }
        planes.write_target(block, channels_of(groups, outputs, targets));
      }
    }
  });
}

// One block's share of some weights' gradients: a row for each offset, a column for each target.
template <typename T>
struct KernelGradBlock {
  const T* source;
  const int64_t* offsets;
  const T* dy;
  int64_t plane_size;
  const T* valid;  // masks the gaps between lines, where inf in x times dy's 0 would give NaN
  int64_t length;
  Vec<T>* sums;
  int64_t pitch;
};

template <int kRows, int kColumns, typename T>
[[gnu::noinline]] void correlate_tile(const KernelGradBlock<T>& block, int64_t row,
                                      int64_t column) {
  Vec<T> tile[kRows][kColumns] = {};
  const T* from[kRows];
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA { from[i] = block.source + block.offsets[row + i]; });
  const T *dy = block.dy + column * block.plane_size, *valid = block.valid;
  const int64_t plane_size = block.plane_size, length = block.length;
  for (int64_t at = 0; at < length; at += kLanes<T>, dy += kLanes<T>) {
    asm("" : "+r"(at), "+r"(dy));
    const Mask<Vec<T>> keep = bit_cast<Mask<Vec<T>>>(load(valid + at));
    Vec<T> factors[kColumns];
    unroll<kColumns>([&](auto j) JAXOPS_LAMBDA { factors[j] = load(dy + j * plane_size); });
    unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
      const Vec<T> value = bit_cast<Vec<T>>(bit_cast<Mask<Vec<T>>>(load(from[i] + at)) & keep);
      unroll<kColumns>([&](auto j) JAXOPS_LAMBDA { tile[i][j] += value * factors[j]; });
    });
  }
  unroll<kRows>([&](auto i) JAXOPS_LAMBDA {
    Vec<T>* to = block.sums + (row + i) * block.pitch + column;
    unroll<kColumns>([&](auto j) JAXOPS_LAMBDA { to[j] += tile[i][j]; });
  });
}

template <typename T>
void correlate(const KernelGradBlock<T>& block, int64_t depth, int64_t targets,
               Prefetcher& prefetcher) {
  const int64_t lines =
      prefetcher.share(kTileRows * std::min<int64_t>(targets, kTileVectors) * block.length);
  for (int64_t column = 0; column < targets; column += kTileVectors) {
    unroll<kTileVectors>([&](auto last) JAXOPS_LAMBDA {
      if (std::min<int64_t>(targets - column, kTileVectors) != last + 1) return;
      int64_t row = 0;
      for (; row + kTileRows <= depth; row += kTileRows) {
        prefetcher.fetch(lines);
        correlate_tile<kTileRows, last + 1>(block, row, column);
      }
      if (row + 3 <= depth) correlate_tile<3, last + 1>(block, std::exchange(row, row + 3), column);
      for (; row < depth; ++row) correlate_tile<1, last + 1>(block, row, column);
    });
  }
}

template <typename T>
void mark_valid_positions(const PlanarBlock& block, T* valid) {
  const Vec<T> all_ones = bit_cast<Vec<T>>(~Mask<Vec<T>>{});
  for (int64_t line = 0; line < block.rows; ++line, valid += block.pitch) {
    for (int64_t i = 0; i < block.columns; i += kLanes<T>) store(valid + i, all_ones);
    zero(valid + block.columns, round_up(block.pitch - block.columns + 1, kLanes<T>));
  }
}

template <typename T>
void run_kernel_gradient(const ConvProblem<T>& problem, const Workers& workers) {
  const Layer& layer = problem.layer;
  const Subconv subconv(layer, problem.images);
  const auto tiling =
      PlanarTiling<T>::make(layer, subconv, typical_count(layer, subconv), workers.count());
  const PositionGrid blocks = tiling.layout.blocks(problem.images);
  const int64_t parts = tiling.parts(blocks.size(), workers.count());
  const int64_t inputs = layer.group_sources(), outputs = layer.group_targets();
  const PartialSums<T> partial(problem.w, layer.kernel_size(), parts);

  workers.for_ranges(parts * tiling.kernel_blocks(), 1, [&](Range items) {
    PlaneBuffers<T> planes = tiling.planes(problem, subconv);
    const ScratchBuffer<T> valid(planes.target_size());
    const ScratchBuffer<Vec<T>> sums(tiling.groups.largest(), layer.taps(),
                                     tiling.sources.largest(), tiling.targets.largest());
    Prefetcher prefetcher;
    std::pair<int64_t, int64_t> marked{};
    for (int64_t item = items.begin; item < items.end; ++item) {
      FlatIndex flat{item};
      const Range targets = tiling.targets[flat.next_coordinate(tiling.targets.parts)];
      const Range sources = tiling.sources[flat.next_coordinate(tiling.sources.parts)];
      const Range groups = tiling.groups[flat.next_coordinate(tiling.groups.parts)];
      const Range own = Range{0, blocks.size()}.part(flat.rest, parts);
      const Range x_channels = channels_of(groups, inputs, sources);
      const Range dy_channels = channels_of(groups, outputs, targets);
      const int64_t depth = layer.taps() * sources.size(), group_sums = depth * targets.size();
      const auto flush_sums = [&, dw = partial[flat.rest]](bool add) {
        const Vec<T>* from = sums.data();
        for (int64_t group = groups.begin; group < groups.end; ++group) {
          for (int64_t tap = 0; tap < layer.taps(); ++tap) {
            for (int64_t c = sources.begin; c < sources.end; ++c) {
              T* to = dw + (tap * inputs + c) * layer.output_channels + group * outputs;
              for (int64_t o = targets.begin; o < targets.end; ++o) {
                to[o] = (add ? to[o] : 0) + sum_lanes(*from++)[0];
              }
            }
          }
        }
      };
      PlanarBlock next = tiling.layout.block(blocks, own.begin);
      for (int64_t done = 0; done < own.size(); ++done) {
        if (done % kBlocksPerSum == 0)
          std::fill_n(sums.data(), groups.size() * group_sums, Vec<T>{});
        const PlanarBlock block = next;
        planes.read_source(block, x_channels);
        planes.read_target(block, dy_channels);
        const std::pair shape(block.rows, block.columns);
        if (std::exchange(marked, shape) != shape) mark_valid_positions(block, valid.data());
        prefetcher.clear();
        if (done + 1 < own.size()) {
          next = tiling.layout.block(blocks, own.begin + done + 1);
          planes.prefetch_source(prefetcher, next, x_channels);
          planes.prefetch_target(prefetcher, next, dy_channels);
        }
        prefetcher.pace(block.length() * groups.size() * group_sums);
        const int64_t* offsets = planes.offsets(block, sources.size());
        // A piece of the planes stays in L1 while all its weights are summed.
        const Split pieces =
            Split::at_most(block.length(), layer.machine.caches.l1 / sizeof(T) / 16, kLanes<T>);
        for (int64_t g = 0; g < groups.size(); ++g) {
          for (int64_t piece = 0; piece < pieces.parts; ++piece) {
            const auto [first, end] = pieces[piece];
            correlate<T>({planes.source(g * sources.size()) + first, offsets,
                          planes.target(g * targets.size()) + first, planes.target_size(),
                          &valid[first], end - first, &sums[g * group_sums], targets.size()},
                         depth, targets.size(), prefetcher);
          }
        }
        if ((done + 1) % kBlocksPerSum == 0 || done + 1 == own.size())
          flush_sums(done >= kBlocksPerSum);
      }
    }
  });
  partial.add_up(workers);
}

template <typename T>
void run(const ConvProblem<T>& problem, const Workers& workers) {
  if (problem.layer.is_kernel_grad()) return run_kernel_gradient(problem, workers);
  for_subconvs<T>(problem, workers, [&](const std::vector<Subconv>& subconvs) {
    for (const Subconv& subconv : subconvs) run_subconv(problem, subconv, workers);
  });
}

template <typename T>
std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  return sum_over_subconvs(layer, [&](const Subconv& subconv, const Spatial& count) {
    const auto tiling = PlanarTiling<T>::make(layer, subconv, count, workers);
    const PlaneLayout& layout = tiling.layout;
    const PlanarBlock block = layout.block(subconv.view(0), {});
    const auto [rows, columns] = layout.cut(count);
    const int64_t all_blocks = layer.images * count[0] * rows.parts * columns.parts;
    // In units of the first block, which is the largest.
    const double blocks =
        double(layer.images) * double(volume(count)) / double(block.rows * block.columns);
    const bool sums = layer.is_kernel_grad();
    const double vectors = double(ceil_div(block.length(), kLanes<T>));
    const int64_t outputs = layer.group_targets();
    const double reads = double(volume(subconv.taps) * layer.source_channels());
    const double weights = reads * double(outputs), parts = double(tiling.groups.parts);
    Work each;
    each.add(Cost::kPlaneMultiplyAdd, vectors * weights);
    each.add(Cost::kPlaneLoad,
             vectors * reads * double(ceil_div(outputs, sums ? kTileVectors : kTileRows)));
    each.add(Cost::kPlaneSum, sums ? weights : vectors * double(layer.target_channels()));
    // Each weight is read once for a tile, however narrow.
    each.add(Cost::kThinStep, !sums * weights);
    each.add(Cost::kPlaneBlock, double(sums ? tiling.kernel_blocks() : tiling.groups.parts));
    each.add(
        PlaneBuffers<T>::copy_work(
            layer, layer.source_channels(), tiling.groups.largest() * tiling.sources.largest(),
            block.rows + layout[1].halo, block.pitch, subconv.source_step[2]),
        parts * double(layout.phases() * tiling.sources.parts * (sums ? tiling.targets.parts : 1)));
    each.add(PlaneBuffers<T>::copy_work(
                 layer, layer.target_channels(), tiling.groups.largest() * tiling.targets.largest(),
                 block.rows, block.pitch, subconv.target_step[2] > 1 ? kMaxExtent : 1),
             parts * double(tiling.targets.parts * tiling.sources.parts));
    Estimate estimate;
    estimate.work.add(each, blocks);
    const int64_t kernels = sums ? tiling.parts(all_blocks, workers) : 1;
    estimate.work.add(sums ? Cost::kPlaneTotal : Cost::kPlaneValue, weights * double(kernels));
    const double planes =
        double(tiling.groups.largest()) * (double(layout.phases() * tiling.sources.largest()) *
                                               double(layout.plane_size(layout[1].halo)) +
                                           double(tiling.targets.largest() * layout.plane_size(0)));
    const double bytes = sizeof(T) * (double(workers) * planes + double(kernels) * weights);
    estimate.workspace_bytes = int64_t(std::min(bytes, 0x1p60));
    estimate.work_items =
        sums ? kernels * tiling.kernel_blocks() : all_blocks * tiling.groups.parts;
    return estimate;
  });
}

}  // namespace

template <typename T>
ConvAlgorithm<T> planar() {
  return {"planar", "", estimate<T>, run<T>};
}

template ConvAlgorithm<float> planar();
template ConvAlgorithm<double> planar();

}  // namespace jaxops::cpu

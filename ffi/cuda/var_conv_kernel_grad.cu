// The kernel gradient of ragged convolution, as one implicit matrix product over the whole batch:
//
//   dw[m = (tap, c), n] = sum over rows of x[row under the tap, c] * dy[row, n]
//
// The rows are split between blocks, whose partial sums a last launch adds in a fixed order.
#include "ffi/cuda/device/column_block.cuh"
#include "ffi/cuda/partial_sums.h"
#include "ffi/cuda/ragged/method.cuh"
#include "ffi/cuda/ragged/strip.cuh"

namespace jaxops::cuda {
namespace {

constexpr int64_t kMinRowsPerSplit = 256;
constexpr int kTileBands = 3, kMostExtraRows = 8;
constexpr int band_lines(int size) { return size == 2 ? 64 : 32; }
constexpr int tile_columns(int size) { return size == 0 ? 32 : 64; }

// Each band has a panel of A. If the window is three taps wide, a band takes one of those, and all
// read the same strip. Eight more values in a row put the rows that are read together in
// different banks.
template <typename T, int kSize>
struct KernelGradTileLayout {
  static constexpr Fastest kFastest = Fastest::kLine;
  static constexpr int kBands = kTileBands, kBandLines = band_lines(kSize),
                       kN = tile_columns(kSize);
  static constexpr int kK = kBandLines * sizeof(T) > 128 ? 16 : 32, kMasks = kTileStages * kK;
  static constexpr int kPitchA = kBandLines + 8, kPitchB = kN + 8, kPanel = kK * kPitchA;
  static constexpr int kSizeA = kBands * kPanel, kSizeB = kK * kPitchB;
};

template <typename T>
struct KernelGradProduct {
  const T *x, *dy;
  Wide<T>* partials;  // (members, splits, taps * inputs, groups * outputs)
  RaggedIndex index;
  int64_t groups, inputs, outputs, splits;  // the channels are each group's
  Divisor x_channels;                       // as they lie in memory
  int64_t dy_channels;

  struct Range {
    int64_t begin, end;
  };

  // The real rows are shared out, so spare capacity leaves no block idle.
  JAXOPS_DEVICE Range rows_of(int64_t member, int64_t split) const {
    const int32_t real_rows = index.written.real_rows(member);
    const int64_t share = round_up(ceil_div(real_rows, splits), 32);
    return {split * share, smaller<int64_t>((split + 1) * share, real_rows)};
  }
  JAXOPS_DEVICE int64_t window_size() const { return index.lattice.size() * inputs; }
  JAXOPS_DEVICE int64_t in_x(int64_t member, int64_t row, int64_t group) const {
    return ((member * index.source_rows + row) * groups + group) * x_channels.value;
  }
  JAXOPS_DEVICE int64_t in_dy(int64_t member, int64_t row, int64_t group) const {
    return ((member * index.rows + row) * groups + group) * dy_channels;
  }
  JAXOPS_DEVICE Wide<T>* partial(int64_t member, int64_t split, int64_t m, int64_t group) const {
    return partials + (((member * splits + split) * window_size() + m) * groups + group) * outputs;
  }
};

struct TapChannel {
  uint32_t tap, channel;
};

template <typename Shape, typename T = typename Shape::Value>
__global__ void __launch_bounds__(Shape::kBlockThreads, 2)
    tiled(const KernelGradProduct<T> p, const Strip strip, int64_t tiles_down) {
  constexpr int kLanes = Shape::kLanes, kLines = Shape::kBandLines, kK = Shape::kK;
  constexpr int kOwnRows = kK * Shape::kM / kLanes / Shape::kBlockThreads;
  const Lattice& lattice = p.index.lattice;
  int64_t member = blockIdx.x;
  const int64_t left = peel(member, ceil_div(p.outputs, Shape::kN)) * Shape::kN;
  const uint32_t tile = uint32_t(peel(member, tiles_down));
  const int64_t group = peel(member, p.groups), split = peel(member, p.splits);
  const auto rows = p.rows_of(member, split);
  const int32_t real_rows = p.index.written.real_rows(member);
  const Anchor* anchors = p.index.anchors + member * p.index.rows;
  const bool shared = strip.taps > 1;
  const auto line_at = [&](int m) -> TapChannel {
    const uint32_t flat = shared ? tile * kLines + m % kLines : tile * Shape::kM + m;
    const uint32_t taps = p.x_channels.quotient(flat);
    return {shared ? taps * kTileBands + m / kLines : taps, flat - taps * p.x_channels.value};
  };

  // A thread fetches the same pack of m from several rows.
  const int across = (shared ? kLines : Shape::kM) / kLanes, down = Shape::kBlockThreads / across;
  const int own_row = threadIdx.x / across, own_m = threadIdx.x % across * kLanes;
  const int own_place = own_m / kLines * Shape::kPanel + own_m % kLines;
  const TapChannel own = line_at(own_m);
  const Position steps = lattice.position(own.tap);

  const auto fill = [&](int step) {
    const int64_t first = rows.begin + int64_t(step) * kK;
    // All the anchors are requested before the first copy waits for one.
    int32_t sources[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int64_t end =
          smaller<int64_t>(first + kK + strip.extra_rows, shared ? real_rows : rows.end);
      sources[i] = lattice.row(strip.anchor(anchors, first, own_row + i * down, 0, end), steps);
    }
    if (threadIdx.x < kK) {
      const int64_t row = first + threadIdx.x;
      Shape::masks()[step % kTileStages * kK + threadIdx.x] =
          row < rows.end ? strip.mask(anchors[row]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int k = own_row + i * down;
      if (k >= kK + strip.extra_rows) continue;
      fetch(Shape::stage_a(step) + own_place + k * Shape::kPitchA, p.x,
            p.in_x(member, sources[i], group) + own.channel,
            sources[i] >= 0 && own.tap < lattice.size());
    }
    for (int at = threadIdx.x * kLanes; at < kK * Shape::kN; at += Shape::kBlockThreads * kLanes) {
      const int k = at / Shape::kN, n = at % Shape::kN;
      fetch(Shape::stage_b(step) + k * Shape::kPitchB + n, p.dy,
            p.in_dy(member, first + k, group) + left + n,
            first + k < rows.end && left + n < p.outputs);
    }
  };
  const auto add = [&](int step, WarpSums<Shape>& sums) {
    const int band = sums.band();
    const int a =
        Shape::stage_a(step) + (shared ? strip.shift(band) * Shape::kPitchA : band * Shape::kPanel);
    const uint32_t* masks = Shape::masks() + step % kTileStages * kK;
    sums.add(
        [&](int m, int k) {
          return Shape::unless_masked(a + k * Shape::kPitchA + m, masks[k], band);
        },
        [&](int n, int k) { return Shape::stage_b(step) + k * Shape::kPitchB + n; });
  };
  const auto* sums =
      multiply_tile<Shape>(int(ceil_div(not_negative(rows.end - rows.begin), kK)), fill, add);

  const Wide<T> filler = p.index.images.filler(member);
#pragma unroll 2
  for (int at = threadIdx.x; at < Shape::kM * Shape::kN; at += Shape::kBlockThreads) {
    const int m = at / Shape::kN, n = at % Shape::kN;
    const TapChannel line = line_at(m);
    if (line.tap >= lattice.size() || line.channel >= p.inputs || left + n >= p.outputs) continue;
    p.partial(member, split, line.tap * p.inputs + line.channel, group)[left + n] =
        sums[m * Shape::kPitchC + n] + filler;
  }
}

// A block takes `columns` output channels for one value of the window or, if the groups have one
// channel each, that many packs of them.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 1) direct(const KernelGradProduct<T> p, int columns) {
  const ColumnBlock block(columns);
  int64_t member = blockIdx.x;
  int64_t group =
      (peel(member, ceil_div(p.groups * p.outputs, columns * N)) * columns + block.column) * N;
  const int64_t n = peel(group, p.outputs);
  const uint32_t m = uint32_t(peel(member, p.window_size()));
  const int64_t split = peel(member, p.splits);
  const auto rows = p.rows_of(member, split);
  const Position steps = p.index.lattice.position(p.x_channels.quotient(m));
  LongSum<Wide<T>, N> sum;
  sum += Pack<Wide<T>, N>::of(p.index.images.filler(member));
  for (int64_t row = rows.begin + block.slice; row < rows.end && group < p.groups;
       row += block.slices) {
    const int32_t from = p.index.lattice.row(p.index.anchors[member * p.index.rows + row], steps);
    if (from < 0) continue;
    sum += load_wide<N>(p.x + p.in_x(member, from, group) + p.x_channels.remainder(m)) *
           load_wide<N>(p.dy + p.in_dy(member, row, group) + n);
  }
  const auto whole = block.reduce(sum.value());
  if (block.slice == 0 && group < p.groups) store(p.partial(member, split, m, group) + n, whole);
}

// `start(device, product, blocks)` launches the main kernel, which has `tiles` blocks in a split.
template <typename Start>
Plan plan_splits(const VarConvCall& conv, Method method, int64_t tiles, Start start) {
  // Every split writes a copy of the kernel, so the tiles, which are large, get fewer.
  const int64_t wanted = method == Method::kDirect ? kBlocksToFillGpu : kBlocksToFillGpu / 2;
  const int64_t splits =
      smaller(conv.window.output.capacity / kMinRowsPerSplit + 1, ceil_div(wanted, tiles));
  const int64_t size = conv.w->shape.elements(), partials = checked_product(size, splits);
  const int64_t inputs = conv.input_channels / conv.groups,
                outputs = conv.output_channels / conv.groups;
  const auto run = [=](const Device& device) {
    with_float_type(conv.type, [&](auto zero) {
      using T = decltype(zero);
      const KernelGradProduct<T> product{conv.x->as<T>(),
                                         conv.y->as<T>(),
                                         device.allocate<Wide<T>>(partials),
                                         RaggedIndex(device, {conv.window, false}),
                                         conv.groups,
                                         inputs,
                                         outputs,
                                         splits,
                                         Divisor(inputs),
                                         outputs};
      start(device, zero, product, tiles * splits);
      sum_partials(device, conv.type, product.partials, conv.w->data, conv.members, splits,
                   size / conv.members);
    });
  };
  return {name_of(method), run, "",
          checked_product(partials, sum_size_of(conv.type)) +
              IndexPlan{conv.window, false}.workspace_bytes(),
          tiles * splits};
}

Plan plan_direct(const VarConvCall& conv) {
  const bool packed = is_packed_depthwise(conv);
  const int64_t packs = conv.output_channels / (packed ? pack_size(conv.type) : 1);
  const int columns = power_of_two_for(packs, kWarp);
  const int64_t tiles = conv.w->shape.elements() / conv.output_channels * ceil_div(packs, columns);
  return plan_splits(conv, Method::kDirect, tiles,
                     [=](const Device& device, auto zero, const auto& product, int64_t blocks) {
                       using T = decltype(zero);
                       launch(device, packed ? direct<T, kPackSize<T>> : direct<T, 1>,
                              column_grid<T, kPackSize<T>>(blocks), product, columns);
                     });
}

Plan plan_tiled(const VarConvCall& conv, Method method, const Settings& settings) {
  const PackedFactor x(*conv.x, conv.groups), dy(*conv.y, conv.groups);
  const int64_t lines = conv.window.taps() * x.padded;
  const auto padded_lines = [&](int size) {
    return round_up(lines, kTileBands * band_lines(size));
  };
  // The largest that stays about three quarters full.
  const bool wide =
      3 * round_up(dy.channels, tile_columns(1)) <= 4 * round_up(dy.channels, tile_columns(0));
  const bool tall = 3 * padded_lines(2) < 4 * padded_lines(1);
  const int size = tile_to_use(!wide ? 0 : !tall ? 1 : 2, method, conv.type, settings);
  const int64_t tiles_down = ceil_div(lines, kTileBands * band_lines(size));
  const int64_t tiles = checked_product(conv.members, conv.groups, tiles_down,
                                        ceil_div(dy.channels, tile_columns(size)));
  const Strip strip = conv.window.axes[2].taps == kTileBands
                          ? Strip::of({conv.window, false}, kMostExtraRows)
                          : Strip{};
  Plan plan = plan_splits(
      conv, method, tiles, [=](const Device& device, auto zero, auto product, int64_t blocks) {
        using T = decltype(zero);
        product.x = static_cast<const T*>(x.prepare(device));
        product.dy = static_cast<const T*>(dy.prepare(device));
        product.x_channels = Divisor(x.padded);
        product.dy_channels = dy.padded;
        with_tile<T, KernelGradTileLayout>(method, size, [&](auto shape) {
          launch(device, tiled<decltype(shape)>, shape.grid(blocks), product, strip, tiles_down);
        });
      });
  const bool copies_x = x.workspace_bytes(), copies_y = dy.workspace_bytes();
  plan.reorders = copies_x && copies_y ? "x, y" : copies_x ? "x" : copies_y ? "y" : "";
  plan.workspace_bytes += x.workspace_bytes() + dy.workspace_bytes();
  return plan;
}

Plan plan(const Call& call, const Settings& settings) {
  const VarConvCall conv(call, Direction::kKernelGrad);
  if (conv.w->bytes() == 0) return nothing_to_do();
  expect_countable(conv.window.taps(), conv.input_channels / conv.groups);
  const Method method = choose_method(conv);
  return method == Method::kDirect ? plan_direct(conv) : plan_tiled(conv, method, settings);
}

const RegisterOp kBackward("var_conv_kernel_grad", plan);

}  // namespace
}  // namespace jaxops::cuda

// Ragged convolution and its input gradient, as one implicit matrix product over the whole batch:
//
//   result[row, n] = sum over k = (tap, c) of source[row under the tap, c] * weights[tap, c, n]
//
// The gradient is the same product with a transposed index and transposed weights. Its rows are
// sorted by phase, so a tile multiplies only the taps that reach them.
#include "ffi/cuda/device/activations.cuh"
#include "ffi/cuda/ragged/method.cuh"
#include "ffi/cuda/ragged/strip.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kTileRows = 128, kMostExtraRows = 16;
constexpr int64_t kMostPhases = 1024;
constexpr int tile_columns(int size) { return 32 << size; }

// A line is four packs of k. A fifth makes the pitch odd, so any eight lines are in eight banks.
template <typename T, int kSize>
struct ConvTileLayout {
  static constexpr Fastest kFastest = Fastest::kDepth;
  static constexpr int kBands = 4, kBandLines = kTileRows / kBands, kN = tile_columns(kSize);
  static constexpr int kK = 4 * kPackSize<T>, kPitch = 5 * kPackSize<T>, kMasks = kTileRows;
  static constexpr int kSizeA = (kTileRows + kMostExtraRows) * kPitch, kSizeB = kN * kPitch;
};

template <typename T>
struct ConvProduct {
  const T *source, *weights;
  T* result;
  RaggedIndex index;
  Epilogue<T> epilogue;
  int64_t groups, reads, writes;                 // the channels are each group's
  int64_t group_pitch, read_pitch, write_pitch;  // in the weights as they were given

  JAXOPS_DEVICE int64_t in_weights(int64_t member, int64_t tap, int64_t group, int64_t c,
                                   int64_t n) const {
    return (member * index.lattice.size() + tap) * groups * reads * writes + group * group_pitch +
           c * read_pitch + n * write_pitch;
  }

  template <int N>
  JAXOPS_DEVICE void finish(const Pack<Wide<T>, N>& sums, int64_t member, int64_t row,
                            int64_t channel, bool spare, Lanes<N> lanes = {}) const {
    const int64_t at = (member * index.rows + row) * groups * writes + channel;
    lanes.write(result + at,
                spare ? Pack<Wide<T>, N>::of(index.images.filler(member))
                      : epilogue.apply(sums, member * groups * writes + channel, at, lanes));
  }
};

// The weights as (members, groups, taps, packs of c, n, lanes).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    pack_weights(const ConvProduct<T> p, int64_t packs, T* packed) {
  constexpr int N = kPackSize<T>;
  int64_t member = global_thread();
  if (member >= packs) return;
  const int64_t n = peel(member, p.writes), c = peel(member, ceil_div(p.reads, N)) * N;
  const int64_t tap = peel(member, p.index.lattice.size()), group = peel(member, p.groups);
  const T* first = p.weights + p.in_weights(member, tap, group, c, n);
  Pack<T, N> values = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (c + i < p.reads) values[i] = first[i * p.read_pitch];
  }
  store(packed + global_thread() * N, values);
}

// The slots of one tile, all of one phase. As in batch/chunks.cuh, a phase's tiles are numbered
// from start / kTileRows + phase.
struct Slots {
  int32_t phase_begin, phase_end;
  int64_t top;
  bool spare;

  static JAXOPS_HOST_DEVICE int64_t tiles(int64_t rows, int64_t phases) {
    return rows / kTileRows + phases + 1;
  }

  JAXOPS_DEVICE Slots(const RaggedIndex& index, int64_t member, int64_t tile) {
    const auto first_tile = [&](int64_t phase) {
      return index.phase_start(member, phase) / kTileRows + phase;
    };
    const int64_t phase =
        last_where(index.phases + 1, [&](int64_t i) { return first_tile(i) <= tile; });
    phase_begin = index.phase_start(member, phase);
    phase_end = index.phase_start(member, phase + 1);
    top = phase_begin + (tile - first_tile(phase)) * kTileRows;
    spare = phase == index.phases;
  }
};

// Walks one thread's packs of k, without dividing.
struct Depth {
  Position counts;
  int packs;  // of a tap
  Position steps = {};
  int pack = 0;

  JAXOPS_DEVICE bool is_inside() const { return steps[0] < counts[0]; }
  JAXOPS_DEVICE void advance(int by) {
    for (pack += by; pack >= packs; pack -= packs) {
      if (++steps.along[2] < counts[2]) continue;
      steps.along[2] = 0;
      if (++steps.along[1] < counts[1]) continue;
      steps.along[1] = 0;
      ++steps.along[0];
    }
  }
};

// `p.source` has `packs` packs in each group, and `p.weights` are packed.
template <typename Shape, typename T = typename Shape::Value>
__global__ void __launch_bounds__(
    Shape::kBlockThreads, Shape::kN > 64 || Shape::kEngine == Engine::kFusedMultiplyAdds ? 1 : 2)
    tiled(const ConvProduct<T> p, const Strip strip, const Divisor sharing, int packs,
          bool packed_writes) {
  constexpr int kLanes = Shape::kLanes, kDown = Shape::kBlockThreads / 4;
  constexpr int kOwnRows = ceil_div(kTileRows + kMostExtraRows, kDown);
  const Lattice& lattice = p.index.lattice;
  int64_t member = blockIdx.x;
  const int64_t left = peel(member, ceil_div(p.writes, Shape::kN)) * Shape::kN;
  const int64_t group = peel(member, p.groups);
  const int64_t tile = peel(member, Slots::tiles(p.index.rows, p.index.phases));
  const Slots slots(p.index, member, tile);
  if (slots.top >= slots.phase_end) return;
  const int rows = int(smaller<int64_t>(slots.phase_end - slots.top, kTileRows));
  const int columns = int(smaller<int64_t>(p.writes - left, Shape::kN));

  // Eight threads fill two lines at once, which miss each other's banks if they are four apart.
  const int own_pack = threadIdx.x % 4;
  const int own_line = threadIdx.x / kWarp * 8 + threadIdx.x % kWarp / 8 + threadIdx.x % 8 / 4 * 4;
  const int own_place = own_line * Shape::kPitch + own_pack * kLanes;
  const Anchor* all_anchors = p.index.anchors + member * p.index.rows;
  Anchor anchors[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    anchors[i] = strip.anchor(all_anchors, slots.top, own_line + i * kDown, slots.phase_begin,
                              slots.phase_end);
  }
  if (threadIdx.x < kTileRows) {
    Shape::masks()[threadIdx.x] =
        strip.mask(all_anchors[slots.top + smaller<int>(threadIdx.x, rows - 1)]);
  }

  // The taps that share a strip are the innermost steps.
  const uint32_t first_tap = all_anchors[slots.top].first_tap;
  Depth depth{lattice.counts(first_tap), packs};
  depth.counts.along[2] /= strip.taps;
  const int strips = (depth.counts[0] * depth.counts[1] * depth.counts[2] * packs + 3) / 4;
  depth.advance(own_pack);
  const T* source = p.source + (member * p.index.source_rows * p.groups + group) * packs * kLanes;
  const T* weights =
      p.weights + ((member * p.groups + group) * lattice.size() * packs * p.writes + left) * kLanes;

  const auto fill = [&](int step) {
    const int turn = sharing.quotient(step), along = step - turn * strip.taps;
    if (along == 0) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        if (own_line + i * kDown >= kTileRows + strip.extra_rows) continue;
        const int32_t row = lattice.row(anchors[i], depth.steps);
        fetch(Shape::stage_a(turn) + own_place + i * kDown * Shape::kPitch, source,
              (int64_t(row) * p.groups * packs + depth.pack) * kLanes,
              row >= 0 && depth.is_inside());
      }
    }
    const uint32_t k = (lattice.tap(first_tap, depth.steps) + along) * packs + depth.pack;
#pragma unroll
    for (int i = 0; i < ceil_div(Shape::kN, kDown); ++i) {
      const int n = own_line + i * kDown;
      if (n >= Shape::kN) continue;
      fetch(Shape::stage_b(step) + own_place + i * kDown * Shape::kPitch, weights,
            (k * p.writes + n) * kLanes, n < columns && depth.is_inside());
    }
    if (along == strip.taps - 1) depth.advance(4);
  };
  const auto add = [&](int step, WarpSums<Shape>& sums) {
    const int turn = sharing.quotient(step), along = step - turn * strip.taps;
    const int top = sums.band() * Shape::kBandLines;
    const int a = Shape::stage_a(turn) + (top + strip.shift(along)) * Shape::kPitch;
    sums.add(
        [&](int m, int k) {
          return Shape::unless_masked(a + m * Shape::kPitch + k, Shape::masks()[top + m], along);
        },
        [&](int n, int k) { return Shape::stage_b(step) + n * Shape::kPitch + k; });
  };
  const auto* sums = multiply_tile<Shape>(strips * strip.taps, fill, add);

#pragma unroll 1
  for (int at = threadIdx.x * kLanes; at < rows * Shape::kN; at += Shape::kBlockThreads * kLanes) {
    const int m = at / Shape::kN, n = at % Shape::kN;
    if (n >= columns) continue;
    p.finish(load<kLanes>(sums + m * Shape::kPitchC + n), member,
             p.index.row_in(member, slots.top + m), group * p.writes + left + n, slots.spare,
             {columns - n, packed_writes});
  }
}

// A thread has one channel of a row or, if the groups have one channel each, a pack of them.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 1) direct(const ConvProduct<T> p, int64_t threads) {
  int64_t member = global_thread();
  if (member >= threads) return;
  const int64_t n = peel(member, p.writes), group = peel(member, p.groups / N) * N;
  const Anchor anchor = p.index.anchors[member];
  const int64_t row = peel(member, p.index.rows);
  const int64_t weights = p.in_weights(member, 0, group, 0, n);
  Pack<Wide<T>, N> sum = {};
  p.index.lattice.for_taps(anchor, [&](uint32_t tap, int32_t from) {
    const int64_t in_source = ((member * p.index.source_rows + from) * p.groups + group) * p.reads;
    const int64_t in_weights = weights + tap * p.groups * p.reads * p.writes;
#pragma unroll 1
    for (int c = 0; c < p.reads; ++c) {
      sum += load_wide<N>(p.source + in_source + c) *
             load_wide<N>(p.weights + in_weights + c * p.read_pitch);
    }
  });
  p.finish(sum, member, row, group * p.writes + n, row >= p.index.written.real_rows(member));
}

const Tensor& source_of(const VarConvCall& conv) {
  return conv.direction == Direction::kForward ? *conv.x : *conv.y;
}

template <typename T>
ConvProduct<T> product_of(const Device& device, const VarConvCall& conv, int64_t phases) {
  const bool forward = conv.direction == Direction::kForward;
  return {source_of(conv).as<T>(),
          conv.w->as<T>(),
          conv.result().as<T>(),
          RaggedIndex(device, {conv.window, !forward, phases}),
          {conv.bias ? conv.bias->as<T>() : nullptr,
           conv.residual ? conv.residual->as<T>() : nullptr, Activator<Wide<T>>(conv.activation)},
          conv.groups,
          source_of(conv).shape.dim(-1) / conv.groups,
          conv.result().shape.dim(-1) / conv.groups,
          conv.output_channels / conv.groups,
          forward ? conv.output_channels : 1,
          forward ? 1 : conv.output_channels};
}

Plan plan_direct(const VarConvCall& conv, const IndexPlan& index) {
  const bool packed = is_packed_depthwise(conv);
  const int64_t threads = conv.result().shape.elements() / (packed ? pack_size(conv.type) : 1);
  const auto run = [=](const Device& device) {
    with_packs(conv.type, packed, [&](auto zero, auto lanes) {
      using T = decltype(zero);
      launch(device, direct<T, decltype(lanes)::value>, thread_for_each(threads),
             product_of<T>(device, conv, 1), threads);
    });
  };
  return {name_of(Method::kDirect), run, "", index.workspace_bytes(),
          thread_for_each(threads).blocks};
}

Plan plan_tiled(const VarConvCall& conv, const IndexPlan& index, Method method,
                const Settings& settings) {
  const PackedFactor source(source_of(conv), conv.groups);
  const int64_t writes = conv.result().shape.dim(-1) / conv.groups, phases = index.phases;
  const auto blocks_with = [&](int size) {
    return checked_product(conv.members, Slots::tiles(index.rows(), phases), conv.groups,
                           ceil_div(writes, tile_columns(size)));
  };
  // The widest that stays three quarters full, and leaves enough blocks.
  int size = 2;
  while (size > 0 &&
         (3 * round_up(writes, tile_columns(size)) > 4 * round_up(writes, tile_columns(0)) ||
          blocks_with(size) < kBlocksToFillGpu / 8)) {
    --size;
  }
  size = tile_to_use(size, method, conv.type, settings);
  const int64_t blocks = blocks_with(size), packs = source.padded / pack_size(conv.type);
  const int64_t weight_packs =
      checked_product(conv.members, conv.window.taps(), packs, conv.groups * writes);
  const Strip strip = Strip::of(index, kMostExtraRows);
  const auto run = [=](const Device& device) {
    with_float_type(conv.type, [&](auto zero) {
      using T = decltype(zero);
      ConvProduct<T> p = product_of<T>(device, conv, phases);
      T* weights = device.allocate<T>(weight_packs * kPackSize<T>);
      launch(device, pack_weights<T>, thread_for_each(weight_packs), p, weight_packs, weights);
      p.weights = weights;
      p.source = static_cast<const T*>(source.prepare(device));
      const bool packed_writes =
          writes % kPackSize<T> == 0 && aligned(p.result, p.epilogue.bias, p.epilogue.residual);
      with_tile<T, ConvTileLayout>(method, size, [&](auto shape) {
        launch(device, tiled<decltype(shape)>, shape.grid(blocks), p, strip, Divisor(strip.taps),
               packs, packed_writes);
      });
    });
  };
  return {name_of(method), run,
          !source.workspace_bytes() ? "kernel"
          : index.transposed        ? "kernel, y"
                                    : "kernel, x",
          index.workspace_bytes() + checked_product(weight_packs, 16) + source.workspace_bytes(),
          blocks};
}

template <Direction kDirection>
Plan plan(const Call& call, const Settings& settings) {
  const VarConvCall conv(call, kDirection);
  if (conv.result().bytes() == 0) return nothing_to_do();
  expect_countable(conv.window.taps(), source_of(conv).shape.dim(-1) / conv.groups);
  constexpr bool transposed = kDirection == Direction::kInputGrad;
  int64_t phases = 1;
  for (const WindowAxis& axis : conv.window.axes) {
    if (transposed) phases = smaller(phases * axis.stride, kMostPhases + 1);
  }
  const Method method = choose_method(conv);
  if (method == Method::kDirect || phases > kMostPhases)
    return plan_direct(conv, {conv.window, transposed});
  return plan_tiled(conv, {conv.window, transposed, phases}, method, settings);
}

const RegisterOp kForward("var_conv", plan<Direction::kForward>);
const RegisterOp kBackward("var_conv_input_grad", plan<Direction::kInputGrad>);

}  // namespace
}  // namespace jaxops::cuda

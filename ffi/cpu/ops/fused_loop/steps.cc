// The vector code of a fused loop's operations, and the interpreter of its chains.
#include "ffi/cpu/ops/fused_loop/steps.h"

#include "ffi/cpu/vector/exact.h"
#include "ffi/cpu/vector/special.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

using Loop = LoopProgram;

JAXOPS_INLINE Floats to_float(Mask<Floats> holds) { return holds ? splat(1.0f) : Floats{}; }

// The compiler drops the loads of inputs that an operation does not use.
template <Loop::Operation kOperation>
JAXOPS_INLINE Floats compute(Floats a, Floats b, Floats c, Floats d) {
  switch (kOperation) {
    case Loop::kAdd:
      return a + b;
    case Loop::kSubtract:
      return a - b;
    case Loop::kMultiply:
      return a * b;
    case Loop::kDivide:
      return a / b;
    case Loop::kMultiplyAdd:
      return a * b + c;
    case Loop::kMaximum:
      return maximum_of(a, b);
    case Loop::kMinimum:
      return minimum_of(a, b);
    case Loop::kLess:
      return to_float(a < b);
    case Loop::kLessEqual:
      return to_float(a <= b);
    case Loop::kEqual:
      return to_float(a == b);
    case Loop::kNotEqual:
      return to_float(a != b);
    case Loop::kWhere:
      return a != 0 ? b : c;
    case Loop::kNegative:
      return -a;
    case Loop::kAbs:
      return abs(a);
    case Loop::kSqrt:
      return sqrt(a);
    case Loop::kExp:
      return unbounded_exp(a);
    case Loop::kExpm1:
      return a == 0 ? a : unbounded_expm1(a);
    case Loop::kLog:
      return unbounded_log(a);
    case Loop::kLog1p:
      return log1p(a);
    case Loop::kTanh:
      return tanh(a);
    case Loop::kLogistic:
      return logistic(a);
    case Loop::kErf:
      return erf(a);
    case Loop::kErfc:
      return a == 0 ? splat(1.0f) : erfc(a);
    case Loop::kWhereLess:
      return a < b ? c : d;
    case Loop::kRoundToBFloat16:
      return round_to<BFloat16>(a);
    case Loop::kRoundToFloat16:
      return round_to<Float16>(a);
    case Loop::kRoughExp:
      return unbounded_exp<true>(a);
    case Loop::kRoughTanh:
      return tanh<true>(a);
    case Loop::kRoughLogistic:
      return logistic<true>(a);
    case Loop::kRoughErfc:
      return a == 0 ? splat(1.0f) : erfc<true>(a);
    case Loop::kRowSum:
    case Loop::kRowMax:
      break;
  }
  __builtin_unreachable();
}

template <Loop::Operation kOperation>
void run_function(const float* from, float* to, int64_t size, TilePrefetcher& prefetcher) {
  if constexpr (Loop::is_function(kOperation)) {
    const auto function = [](Floats x) JAXOPS_LAMBDA { return compute<kOperation>(x, x, x, x); };
    constexpr int kAtOnce = 4;
    int64_t i = 0;
    for (; i + kAtOnce * kLanes<float> <= size; i += kAtOnce * kLanes<float>) {
      if (i % kChainValues == 0) prefetcher.advance();
      Floats x[kAtOnce];
      unroll<kAtOnce>([&](auto v) JAXOPS_LAMBDA { x[v] = load(from + i + v * kLanes<float>); });
      // With no branch between them, the four overlap.
      if ((kOperation == Loop::kExp || kOperation == Loop::kRoughExp) &&
          all_lanes((x[0] <= 88.0f) & (x[1] <= 88.0f) & (x[2] <= 88.0f) & (x[3] <= 88.0f))) {
        unroll<kAtOnce>([&](auto v)
                            JAXOPS_LAMBDA { x[v] = exp<kOperation == Loop::kRoughExp>(x[v]); });
      } else {
        unroll<kAtOnce>([&](auto v) JAXOPS_LAMBDA { x[v] = function(x[v]); });
      }
      unroll<kAtOnce>([&](auto v) JAXOPS_LAMBDA { store(to + i + v * kLanes<float>, x[v]); });
    }
    for (; i < size; i += kLanes<float>) store(to + i, function(load(from + i)));
  }
}

template <Loop::Operation kOperation, int kHeld, int kCount>
JAXOPS_INLINE void apply(Floats (&held)[kCount], const Instruction& step, float* const* places,
                         int64_t first, bool one_row) {
  if constexpr (kHeld < Loop::kInputs[kOperation] && !Loop::is_function(kOperation) &&
                !Loop::LoopStep{kOperation, {}}.reduces()) {
    const float* from[Loop::kMaxInputs];
    unroll<Loop::kMaxInputs>([&](auto i) JAXOPS_LAMBDA {
      from[i] = places[step.places[i]] + (first & step.masks[one_row][i]);
    });
    unroll<kCount>([&](auto v) JAXOPS_LAMBDA {
      const auto input = [&](int i) JAXOPS_LAMBDA {
        return i == kHeld                      ? held[v]
               : i < Loop::kInputs[kOperation] ? load(from[i] + v * kLanes<float>)
                                               : Floats{};
      };
      held[v] = compute<kOperation>(input(0), input(1), input(2), input(3));
    });
  }
}

// Takes `kCount` vectors at a time through the whole chain, as far as they fit in the range.
template <int kCount>
[[gnu::noinline]] void run_chain(const std::vector<Instruction>& chain, float* const* places,
                                 int64_t first, int64_t end, bool one_row,
                                 TilePrefetcher& prefetcher) {
  const Instruction *const begin = chain.data(), *const last = begin + chain.size();
  for (; first + kCount * kLanes<float> <= end; first += kCount * kLanes<float>) {
    if (kCount > 1) prefetcher.advance();
    Floats held[kCount] = {};
    for (const Instruction* step = begin; step < last; ++step) {
      const auto move = [&](auto body) JAXOPS_LAMBDA {
        float* const place = places[step->places[0]] + (first & step->masks[one_row][0]);
        unroll<kCount>([&](auto v) JAXOPS_LAMBDA { body(place + v * kLanes<float>, held[v]); });
      };
      switch (step->code) {
        case Instruction::kLoad:
          move([](float* at, Floats& value) JAXOPS_LAMBDA { value = load(at); });
          break;
        case Instruction::kStore:
          move([](float* at, Floats& value) JAXOPS_LAMBDA { store(at, value); });
          break;
        case Instruction::kAccumulate:
          move([](float* at, Floats& value) JAXOPS_LAMBDA { store(at, load(at) + value); });
          break;
#define JAXOPS_CASE(name, input)                                      \
  case Instruction::compute(Loop::k##name, input):                    \
    apply<Loop::k##name, input>(held, *step, places, first, one_row); \
    break;
#define JAXOPS_CASES(name, inputs) \
  JAXOPS_CASE(name, 0) JAXOPS_CASE(name, 1) JAXOPS_CASE(name, 2) JAXOPS_CASE(name, 3)
          JAXOPS_STEPS(JAXOPS_CASES)
#undef JAXOPS_CASES
#undef JAXOPS_CASE
        default:
          __builtin_unreachable();
      }
    }
  }
}

// The plain maximum is exact unless the row holds a NaN, or the answer is one of the two zeros.
float maximum_in(const float* values, int64_t size) {
  const Floats lowest = splat(-std::numeric_limits<float>::infinity());
  const auto reduce = [&](auto larger) JAXOPS_LAMBDA {
    Floats even = lowest, odd = lowest;
    for_vectors<float>(size, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
      even = larger(even, first_lanes<float>(lanes) ? load(values + i, lanes) : lowest);
      std::swap(even, odd);
    });
    return across_lanes(larger(even, odd), larger)[0];
  };
  Mask<Floats> numbers = first_lanes<float>(kLanes<float>);
  const float plain = reduce([&](Floats a, Floats b) JAXOPS_LAMBDA {
    numbers &= b == b;
    return max(b, a);
  });
  if (plain != 0 && all_lanes(numbers)) return plain;
  return reduce([](Floats a, Floats b) JAXOPS_LAMBDA { return maximum_of(a, b); });
}

}  // namespace

float sum_of(const float* values, int64_t size) {
  Floats a{}, b{}, c{}, d{};
  int64_t done = 0;
  for (; done + 4 * kLanes<float> <= size; done += 4 * kLanes<float>) {
    const auto next = [&](int v) JAXOPS_LAMBDA { return load(values + done + v * kLanes<float>); };
    a += next(0), b += next(1), c += next(2), d += next(3);
  }
  for_vectors<float>(size - done, [&](int64_t i, auto lanes)
                                      JAXOPS_LAMBDA { a += load(values + done + i, lanes); });
  return sum_lanes((a + b) + (c + d))[0];
}

void run_pass(const TilePass& pass, float* const* places, const TileShape& tile,
              TilePrefetcher& prefetcher) {
#define JAXOPS_FUNCTION(name, inputs) run_function<Loop::k##name>,
  static constexpr decltype(&run_function<Loop::kExp>) kFunctions[] = {
      JAXOPS_STEPS(JAXOPS_FUNCTION)};
#undef JAXOPS_FUNCTION
  const auto [rows, columns, pitch] = tile;
  const int64_t size = round_up(pass.per_row ? rows : (rows - 1) * pitch + columns, kLanes<float>);
  const float* const from = places[pass.from];
  float* const to = places[pass.to];
  switch (pass.kind) {
    case TilePass::kChain:
      if (size >= kChainValues) run_chain<8>(pass.chain, places, 0, size, rows == 1, prefetcher);
      if (const int64_t rest = size % kChainValues)
        run_chain<1>(pass.chain, places, size - rest, size, rows == 1, prefetcher);
      return;
    case TilePass::kFunction:
      return kFunctions[pass.operation](from, to, size, prefetcher);
    case TilePass::kReduce:
      for (int64_t row = 0; row < rows; ++row) {
        to[row] =
            (pass.operation == Loop::kRowSum ? sum_of : maximum_in)(from + row * pitch, columns);
      }
      return;
    case TilePass::kSpread:
      if (rows == 1 && pass.is_brief) return fill(to, *from, std::min(columns, kChainValues));
      // Each row's last vector runs over into the next row, which then overwrites it.
      for (int64_t row = 0; row < rows; ++row) {
        const Floats value = splat(from[row]);
        for (int64_t i = 0; i < columns; i += kLanes<float>) store(to + row * pitch + i, value);
      }
  }
}

}  // namespace jaxops::cpu

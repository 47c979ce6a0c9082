// Sliding-window sum, max and argmax along one axis. Vectors run along the memory, so they are full
// however few the channels, and a window of k pixels takes about log k steps.
#pragma once

#include <array>
#include <limits>

#include "ffi/cpu/batch/boxes.h"
#include "ffi/cpu/vector/strided.h"

namespace jaxops::cpu {

// A reduction works on one or two parallel arrays: values, and perhaps where each came from.
template <typename T>
struct SumReduction {
  using Item = std::array<Vec<T>, 1>;
  static constexpr bool kIdempotent = false;  // whether a value may be taken twice

  static Item identity() { return {Vec<T>{}}; }
  JAXOPS_INLINE static Item combine(Item a, Item b) { return {a[0] + b[0]}; }
};

template <typename T>
struct MaxReduction {
  using Item = std::array<Vec<T>, 1>;
  static constexpr bool kIdempotent = true;

  static Item identity() { return {splat(-std::numeric_limits<T>::infinity())}; }
  JAXOPS_INLINE static Item combine(Item a, Item b) { return {maximum_of(a[0], b[0])}; }
};

// For values without NaN. The second array holds the bits of integer positions.
template <typename T>
struct ArgMaxReduction {
  using Item = std::array<Vec<T>, 2>;
  using Indices = Mask<Vec<T>>;
  static constexpr bool kIdempotent = true;

  static Item identity() {
    return {MaxReduction<T>::identity()[0],
            bit_cast<Vec<T>>(splat(std::numeric_limits<Lane<Indices>>::max()))};
  }
  JAXOPS_INLINE static Item combine(Item a, Item b) {
    const Indices first = bit_cast<Indices>(a[1]), second = bit_cast<Indices>(b[1]);
    const Indices place = a[0] == b[0] ? min(first, second) : a[0] > b[0] ? first : second;
    return {max(a[0], b[0]), bit_cast<Vec<T>>(place)};
  }
};

// Input i lies at `i * base_dilation + low` on a line, and output o reduces `taps` places of that
// line from `o * stride` on.
struct SlidingAxis {
  int64_t inputs, outputs, taps, stride, base_dilation, low;

  int64_t line() const { return (outputs - 1) * stride + taps; }
  // The inputs that lie on places [first, end).
  Range inputs_on(int64_t first, int64_t end) const {
    if (base_dilation == 1) return clip(first - low, end - low, inputs);
    return clip(ceil_div(first - low, base_dilation), ceil_div(end - low, base_dilation), inputs);
  }
  bool changes_nothing() const {
    return taps == 1 && stride == 1 && base_dilation == 1 && low == 0 && inputs == outputs;
  }
  // Whether every window is made of whole pairs of inputs, which can be reduced first.
  bool has_pairs() const {
    return base_dilation == 1 && taps % 2 == 0 && stride % 2 == 0 && low % 2 == 0;
  }
  SlidingAxis of_pairs() const {
    return {ceil_div(inputs, 2), outputs, taps / 2, stride / 2, 1, low / 2};
  }
  // Whether each window is better reduced on its own, with `inner` values at each place.
  bool by_windows(int64_t inner, int64_t lanes) const {
    const bool overlaps_much = taps > 6 * stride * base_dilation;
    return inner >= lanes / 2 ? !overlaps_much
                              : inner == 1 && base_dilation == 1 && stride >= lanes / 2 &&
                                    taps <= 4 * lanes * stride;
  }
};

template <typename T, typename Reduction>
class AxisReducer {
 public:
  using Item = typename Reduction::Item;
  static constexpr int kArrays = std::tuple_size_v<Item>;
  using Arrays = std::array<T*, kArrays>;

  // From (outer, inputs, inner) to (outer, outputs, inner). `to` needs room for a vector more.
  static void slide(const SlidingAxis& axis, int64_t outer, int64_t inner, Arrays from, Arrays to) {
    if (inner == 1 && axis.has_pairs()) return slide_by_pairs(axis, outer, from, to);
    const bool by_windows = axis.by_windows(inner, kLanes<T>);
    const int64_t capacity =
        by_windows ? 0 : round_up(axis.line() * inner, kLanes<T>) + 2 * kLanes<T>;
    const ScratchBuffer<T> lines(2, capacity);
    for (int64_t i = 0; i < outer; ++i) {
      if (!by_windows) {
        double_spans(axis, inner, from, to, lines.data(), capacity);
      } else if (inner == 1 && axis.base_dilation == 1) {
        reduce_across_lanes(axis, from, to);
      } else {
        reduce_each_window(axis, inner, from, to);
      }
      for (int a = 0; a < kArrays; ++a)
        from[a] += axis.inputs * inner, to[a] += axis.outputs * inner;
    }
  }

 private:
  JAXOPS_INLINE static Item get(const Arrays& arrays, int64_t at, int64_t lanes = kLanes<T>) {
    Item item;
    unroll<kArrays>([&](auto a) JAXOPS_LAMBDA { item[a] = load(arrays[a] + at, lanes); });
    return item;
  }
  JAXOPS_INLINE static void put(const Arrays& arrays, int64_t at, Item item,
                                int64_t lanes = kLanes<T>) {
    unroll<kArrays>([&](auto a) JAXOPS_LAMBDA { store(arrays[a] + at, item[a], lanes); });
  }

  // Reduces `get(k)` for k below `count`, in blocks to keep the rounding error of a long sum small.
  template <typename Get>
  JAXOPS_INLINE static Item reduce(int64_t count, Get&& get) {
    constexpr int64_t kTermsPerSum = 256;
    Item total = Reduction::identity();
    for (int64_t first = 0; first < count; first += kTermsPerSum) {
      Item partial = get(first);
      for (int64_t k = first + 1; k < std::min(first + kTermsPerSum, count); ++k)
        partial = Reduction::combine(partial, get(k));
      total = first ? Reduction::combine(total, partial) : partial;
    }
    return total;
  }

  template <int kFirst, int... Index>
  JAXOPS_INLINE static Item every_other(Item low, Item high, std::integer_sequence<int, Index...>) {
    unroll<kArrays>(
        [&](auto a) JAXOPS_LAMBDA { low[a] = shuffle<(2 * Index + kFirst)...>(low[a], high[a]); });
    return low;
  }

  // The next vector of the `left` values that remain, filled up with the identity.
  JAXOPS_INLINE static Item get_padded(const Arrays& arrays, int64_t at, int64_t left) {
    if (left >= kLanes<T>) return get(arrays, at);
    Item item = Reduction::identity();
    if (left <= 0) return item;
    unroll<kArrays>([&](auto a) JAXOPS_LAMBDA {
      item[a] = first_lanes<T>(left) ? load(arrays[a] + at, left) : item[a];
    });
    return item;
  }

  static void slide_by_pairs(const SlidingAxis& axis, int64_t outer, const Arrays from,
                             const Arrays to) {
    constexpr auto kIndices = std::make_integer_sequence<int, kLanes<T>>();
    const SlidingAxis rest = axis.of_pairs();
    const int64_t inputs = axis.inputs, capacity = outer * rest.inputs + kLanes<T>;
    const ScratchBuffer<T> scratch(kArrays, rest.changes_nothing() ? 0 : capacity);
    Arrays pairs = to;
    for (int a = 0; a < kArrays && !rest.changes_nothing(); ++a) pairs[a] = &scratch[a * capacity];
    for (int64_t line = 0; line < outer; ++line) {
      for (int64_t i = 0; i < inputs; i += 2 * kLanes<T>) {
        const Item low = get_padded(from, line * inputs + i, inputs - i);
        const Item high = get_padded(from, line * inputs + i + kLanes<T>, inputs - i - kLanes<T>);
        put(pairs, line * rest.inputs + i / 2,
            Reduction::combine(every_other<0>(low, high, kIndices),
                               every_other<1>(low, high, kIndices)));
      }
    }
    if (!rest.changes_nothing()) slide(rest, outer, 1, pairs, to);
  }

  static void reduce_each_window(const SlidingAxis& axis, int64_t inner, const Arrays from,
                                 const Arrays to) {
    for (int64_t o = 0; o < axis.outputs; ++o) {
      const Range taps = axis.inputs_on(o * axis.stride, o * axis.stride + axis.taps);
      for (int64_t i = 0; i < inner; i += kLanes<T>) {
        put(to, o * inner + i, reduce(taps.size(), [&](int64_t k) JAXOPS_LAMBDA {
              return get(from, (taps.begin + k) * inner + i, inner - i);
            }));
      }
    }
  }

  template <int kDistance = kLanes<T> / 2>
  JAXOPS_INLINE static Item combine_lanes(Item item) {
    Item other;
    unroll<kArrays>([&](auto a) JAXOPS_LAMBDA {
      other[a] = swap_lanes<kDistance>(item[a], std::make_integer_sequence<int, kLanes<T>>());
    });
    if constexpr (kDistance > 1)
      return combine_lanes<kDistance / 2>(Reduction::combine(item, other));
    return Reduction::combine(item, other);
  }

  static void reduce_across_lanes(const SlidingAxis& axis, const Arrays from, const Arrays to) {
    for (int64_t o = 0; o < axis.outputs; ++o) {
      const Range taps = axis.inputs_on(o * axis.stride, o * axis.stride + axis.taps);
      const Item lanes = reduce(ceil_div(taps.size(), kLanes<T>), [&](int64_t k) JAXOPS_LAMBDA {
        return get_padded(from, taps.begin + k * kLanes<T>, taps.size() - k * kLanes<T>);
      });
      put(to, o, combine_lanes(lanes));
    }
  }

  // Lays the inputs on a line, then doubles the span that each place covers.
  static void double_spans(const SlidingAxis& axis, int64_t inner, const Arrays& from,
                           const Arrays& to, T* lines, int64_t capacity) {
    const Range inputs = axis.inputs_on(0, axis.line());
    const int64_t first =
        inputs.size() ? (inputs.begin * axis.base_dilation + axis.low) * inner : 0;
    const int64_t end = axis.base_dilation == 1 ? first + inputs.size() * inner : first;
    Arrays spans;
    for (int a = 0; a < kArrays; ++a) {
      T* const line = spans[a] = lines + a * capacity;
      const Vec<T> identity = Reduction::identity()[a];
      for (int64_t i = 0; i < first; i += kLanes<T>) store(line + i, identity);
      for (int64_t i = end; i < capacity - kLanes<T>; i += kLanes<T>) store(line + i, identity);
      copy_places(line + first, axis.base_dilation, from[a] + inputs.begin * inner, 1,
                  inputs.size(), inner);
    }
    // `into` gets the places from `at` on, combined with its own.
    const auto combine_into = [&](const Arrays into, int64_t places, int64_t at) {
      const Arrays other = spans;
      for (int64_t i = 0, shift = at * inner; i < places * inner; i += kLanes<T>) {
        put(into, i, Reduction::combine(get(into, i), get(other, i + shift)));
      }
    };
    const int64_t starts = axis.line() - axis.taps + 1;
    Arrays result = spans;
    if constexpr (Reduction::kIdempotent) {
      for (int64_t span = 1, more; span < axis.taps; span += more) {
        more = std::min(span, axis.taps - span);
        combine_into(spans, axis.line() - span - more + 1, more);
      }
    } else {
      // A sum is assembled from the power-of-two spans in the binary expansion of its length.
      result = {lines + capacity};
      for (int64_t span = 1, done = 0;; span *= 2) {
        if (span == axis.taps) {
          result = spans;
          break;
        }
        if (axis.taps & span) {
          done ? combine_into(result, starts, done)
               : copy(result[0], spans[0], round_up(starts * inner, kLanes<T>));
          if ((done += span) == axis.taps) break;
        }
        combine_into(spans, axis.line() - 2 * span + 1, span);
      }
    }
    for (int a = 0; a < kArrays; ++a) {
      if (inner == 1) {
        gather_line(to[a], result[a], axis.outputs, axis.stride);
      } else {
        copy_places(to[a], 1, result[a], axis.stride, axis.outputs, inner);
      }
    }
  }

  static void copy_places(T* to, int64_t to_step, const T* from, int64_t from_step, int64_t count,
                          int64_t inner) {
    if (to_step == 1 && from_step == 1) return copy(to, from, count * inner);
    for (int64_t i = 0; i < count && inner == 1; ++i)
      std::memcpy(to + i * to_step, from + i * from_step, sizeof(T));
    for (int64_t i = 0; i < count && inner > 1; ++i)
      copy(to + i * to_step * inner, from + i * from_step * inner, inner);
  }
};

}  // namespace jaxops::cpu

// Loops over a chunk's rows, and the arithmetic that the norms' passes share.
#pragma once

#include <algorithm>
#include <array>

#include "ffi/cpu/ops/norm/chunks.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/activations.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu::norm {

// Runs `body(row, count)` on groups of a compile-time number of rows, which share one update of
// the sums in memory.
template <int Group, typename Body>
JAXOPS_INLINE void for_row_groups(Range rows, Body&& body) {
  int64_t row = rows.begin;
  for (; row + Group <= rows.end; row += Group) body(row, std::integral_constant<int, Group>());
  for (; row < rows.end; ++row) body(row, std::integral_constant<int, 1>());
}

// A group's rows are read side by side, which the processor's prefetcher follows badly. This
// fetches, in order, the share of a later group that goes with the vector at `channel`.
template <int Group, typename S>
JAXOPS_INLINE void prefetch_group(const S* group, int64_t channels, int64_t channel) {
  const int64_t later = std::max<int64_t>(Group * channels, 1024) + Group * channel;
  constexpr int kLine = 64 / sizeof(S);
  unroll<Group * kLanes<Wide<S>> / kLine>(
      [&](auto i) JAXOPS_LAMBDA { prefetch(group, later + i * kLine); });
}

// The sum of `term(i)`, in blocks so that the rounding error stays small.
template <typename Term>
JAXOPS_INLINE auto blocked_sum(Range range, Term&& term) {
  constexpr int64_t kTermsPerSum = 64;
  decltype(term(0)) total{};
  for (int64_t first = range.begin; first < range.end; first += kTermsPerSum) {
    decltype(total) partial{};
    for (int64_t i = first; i < std::min(first + kTermsPerSum, range.end); ++i) partial += term(i);
    total += partial;
  }
  return total;
}

// Makes two per-channel sums. `add(chunk, first, second)` adds a chunk's rows to zeroed partial
// sums, which have room for whole vectors.
template <typename T, typename Add>
void sum_columns(const NormCall& call, const Workers& workers, Written written,
                 std::array<const Tensor*, 2> sums, const Add& add) {
  const RowChunks chunks(call);
  const int64_t channels = call.channels, pitch = round_up(channels, 64 / sizeof(T));
  const ScratchBuffer<T> partial(chunks.count(), 2, pitch);
  chunks.for_each(workers, written, [&](int64_t i, const RowChunk& chunk) {
    T* own = partial.data() + 2 * i * pitch;
    zero(own, 2 * pitch);
    add(chunk, own, own + pitch);
  });
  chunks.for_owners(workers, [&](int64_t owner, Range own) {
    for (int which = 0; which < 2; ++which) {
      for_vectors<T>(channels, [&](int64_t c, auto lanes) {
        const auto term = [&](int64_t i) { return load(&partial[(2 * i + which) * pitch + c]); };
        store(sums[which]->as<T>() + owner * channels + c, blocked_sum(own, term), lanes);
      });
    }
  });
}

// One owner's mean, factor and bias.
template <typename T>
struct ChannelAffine {
  const T *means, *factors, *biases;

  // The same for every pass, so that the backward ones recompute exactly the forward one's value.
  struct AffineVectors {
    Vec<T> mean, factor, bias;

    // Subtracting first keeps the digits of data whose mean is far from zero.
    JAXOPS_INLINE Vec<T> operator()(Vec<T> x) const { return (x - mean) * factor + bias; }
  };

  ChannelAffine(const AffineCall& call, const RowChunk& chunk)
      : means(call.mean->as<T>() + chunk.owner * call.channels),
        factors(call.factor->as<T>() + chunk.owner * call.channels),
        biases(call.bias->as<T>() + chunk.owner * call.channels) {}

  JAXOPS_INLINE AffineVectors at(int64_t channel, int64_t lanes) const {
    return {load(means + channel, lanes), load(factors + channel, lanes),
            load(biases + channel, lanes)};
  }
};

}  // namespace jaxops::cpu::norm

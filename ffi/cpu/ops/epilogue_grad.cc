// The gradient of a convolution's bias and activation, in one pass over dy.
#include "ffi/common/calls/activation.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/partial_sums.h"
#include "ffi/cpu/vector/activations.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

// Sums the rows into `dbias`, in blocks, so that the rounding error does not grow with their
// number.
template <typename S, typename Function, typename T = Wide<S>>
void sum_rows(Function function, const S* dy, const S* saved, S* dz, Range rows, int64_t channels,
              Wide<S>* dbias) {
  constexpr bool kActive = !std::is_same_v<Function, typename Activations<T>::Identity>;
  // Narrow rows are taken several at a time, as one row of whole vectors.
  const int64_t fold = channels < 8 * kLanes<T> ? kLanes<T> : 1, width = fold * channels;
  const ScratchBuffer<T> sums(width);
  T* const totals = sums.data();
  zero(dbias, channels);
  for (int64_t first = rows.begin; first < rows.end; first += 256 * fold) {
    const int64_t end = std::min(first + 256 * fold, rows.end) * channels;
    zero(totals, width);
    for (int64_t at = first * channels; at < end; at += width) {
      for_vectors<T>(std::min(width, end - at), [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        Vec<T> value = read(dy + at + i, lanes);
        if constexpr (kActive) {
          value = function.gradient(value, read(saved + at + i, lanes));
          write(dz + at + i, value, lanes);
        }
        store(totals + i, load(totals + i) + value);
      });
    }
    for (int64_t i = 0; i < fold; ++i) accumulate(dbias, totals + i * channels, channels);
  }
}

// Channels first, each plane is summed as rows of one channel, and then the samples' sums are.
template <typename S, typename T>
void sum_planes(const EpilogueGradCall& call, const S* dy, const S* saved, S* dz, T* dbias,
                const Workers& workers) {
  const ScratchBuffer<T> sums(call.rows, call.channels);
  workers.for_ranges(call.rows * call.channels, 1, [&](Range planes) {
    with_activation<T>(call.activation, [&](auto function) {
      for (int64_t i = planes.begin; i < planes.end; ++i) {
        sum_rows(function, dy, saved, dz, {i * call.plane, (i + 1) * call.plane}, 1, &sums[i]);
      }
    });
  });
  sum_rows<T>(typename Activations<T>::Identity{}, sums.data(), nullptr, nullptr, {0, call.rows},
              call.channels, dbias);
}

template <typename S, typename T>
void sum_pixels(const EpilogueGradCall& call, int64_t rows, const S* dy, const S* saved, S* dz,
                T* dbias, const Workers& workers) {
  const int64_t channels = call.channels;
  const int64_t parts = count_parts(rows, ceil_div(32768, channels) + 16, 1, workers.count());
  const PartialSums<T> partial(dbias, channels, parts);
  workers.for_each(parts, [&](int64_t part) {
    with_activation<T>(call.activation, [&](auto function) {
      sum_rows(function, dy, saved, dz, Range{0, rows}.part(part, parts), channels, partial[part]);
    });
    const Range spare = Range{rows, call.rows}.part(part, parts);
    if (dz) std::fill_n(dz + spare.begin * channels, spare.size() * channels, S{});
  });
  partial.add_up(workers);
}

template <typename S>
void run_member(const EpilogueGradCall& call, int64_t member, const Workers& workers) {
  const int64_t channels = call.channels, start = member * call.rows * channels * call.plane;
  const int64_t rows =
      call.real_rows ? std::clamp<int64_t>(call.real_rows->as<int32_t>()[member], 0, call.rows)
                     : call.rows;
  const S* dy = call.dy->as<S>() + start;
  const S* saved = call.saved ? call.saved->as<S>() + start : nullptr;
  S* dz = call.dz ? call.dz->as<S>() + start : nullptr;
  const ScratchBuffer<Wide<S>> sums(channels);
  call.plane == 1 ? sum_pixels(call, rows, dy, saved, dz, sums.data(), workers)
                  : sum_planes(call, dy, saved, dz, sums.data(), workers);
  for_vectors<Wide<S>>(channels, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    write(call.dbias->as<S>() + member * channels + i, load(&sums[i], lanes), lanes);
  });
}

Plan plan(const Call& raw, const Context& context) {
  const EpilogueGradCall call(raw, /*takes_channels_first=*/true);
  const Workers workers = context.workers.for_cost(0.5 * double(raw.operands[0].shape.elements()));
  return with_storage_type(call.type, [&](auto type) {
    return Plan{"vector", [=] {
                  if (call.channels == 0) return;
                  workers.for_members(call.members, [&](int64_t member, const Workers& own) {
                    run_member<decltype(type)>(call, member, own);
                  });
                }};
  });
}

const RegisterOp kTarget("epilogue_grad", plan);

}  // namespace
}  // namespace jaxops::cpu

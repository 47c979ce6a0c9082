// Resampling along one axis, as a sparse matrix product, a gather or a scatter-add.
#include "ffi/common/calls/resample.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/math.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

struct SparseEntry {
  int64_t offset;
  float weight;
};

// Compressed by output: output j's taps are those from starts[j] to starts[j + 1]. Every input has
// a tap, if only one of weight 0, so that an input that is not finite shows in some output.
struct SparseMatrix {
  std::vector<SparseEntry> taps;
  std::vector<size_t> starts{0};

  SparseMatrix(const ResampleCall& call, const float* weights) {
    std::vector<char> is_read(call.inputs);
    for (int64_t j = 0; j < call.outputs; ++j) {
      for (int64_t i = 0; i < call.inputs; ++i) {
        const float weight = weights[i * call.outputs + j];
        if (weight == 0 && (j + 1 < call.outputs || is_read[i])) continue;
        taps.push_back({i * call.inner, weight});
        is_read[i] = true;
      }
      starts.push_back(taps.size());
    }
  }

  const SparseEntry* begin(int64_t j) const { return taps.data() + starts[j]; }
};

template <typename S>
JAXOPS_INLINE float value_at(const S* at) {
  if constexpr (std::is_same_v<S, float>) return *at;
  return read(at, 1)[0];
}

template <typename S>
JAXOPS_INLINE void set_value(S* at, float value) {
  write(at, Floats{value}, 1);
}

// Makes `nan_flag` NaN if an output is not finite.
template <typename S>
JAXOPS_INLINE void weighted_sum(const S* x, const SparseEntry* first, const SparseEntry* last, S* y,
                                int64_t inner, Floats& nan_flag) {
  if (inner == 1) {
    float sum = 0;
    for (const SparseEntry* tap = first; tap < last; ++tap)
      sum += value_at(x + tap->offset) * tap->weight;
    set_value(y, sum);
    nan_flag += splat(sum - sum);
    return;
  }
  for_vectors<float>(inner, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    Floats sum{};
    for (const SparseEntry* tap = first; tap < last; ++tap) {
      sum += read(x + tap->offset + i, lanes) * tap->weight;
    }
    write(y + i, sum, lanes);
    nan_flag += sum - sum;
  });
}

// Zero times infinity is NaN, so an output that skipped an input that is not finite becomes NaN.
template <typename S>
void propagate_nan(const ResampleCall& call, const SparseMatrix& matrix, const S* x, S* y) {
  for (int64_t column = 0; column < call.inner; ++column, ++x, ++y) {
    int64_t all = 0;
    for (int64_t i = 0; i < call.inputs; ++i) all += !std::isfinite(value_at(x + i * call.inner));
    for (int64_t j = 0; all && j < call.outputs; ++j) {
      const auto is_not_finite = [&](const SparseEntry& tap) {
        return !std::isfinite(value_at(x + tap.offset));
      };
      if (std::count_if(matrix.begin(j), matrix.begin(j + 1), is_not_finite) < all)
        set_value(y + j * call.inner, NAN);
    }
  }
}

// Runs `body(x, y, j)` on each output of each of a member's slices.
template <typename S, typename Body>
JAXOPS_INLINE void for_lines(const ResampleCall& call, int64_t member, Range lines, Body body) {
  int64_t slice = member * call.outer + lines.begin / call.outputs, j = lines.begin % call.outputs;
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    body(call.x->as<S>() + slice * call.inputs * call.inner,
         call.y->as<S>() + (slice * call.outputs + j) * call.inner, j);
    if (++j == call.outputs) j = 0, ++slice;
  }
}

template <typename S>
void multiply(const ResampleCall& call, int64_t member, const Workers& workers) {
  const SparseMatrix matrix(call, call.table->as<float>() + member * call.inputs * call.outputs);
  std::atomic<bool> all_finite{true};
  workers.for_ranges(call.outer * call.outputs, 1, [&](Range lines) {
    Floats nan_flag{};
    for_lines<S>(call, member, lines, [&](const S* x, S* y, int64_t j) JAXOPS_LAMBDA {
      weighted_sum(x, matrix.begin(j), matrix.begin(j + 1), y, call.inner, nan_flag);
    });
    if (!all_lanes(nan_flag == 0)) all_finite = false;
  });
  if (all_finite) return;
  workers.for_ranges(call.outer, 1, [&](Range slices) {
    for (int64_t i = slices.begin; i < slices.end; ++i) {
      const int64_t at = (member * call.outer + i) * call.inner;
      propagate_nan(call, matrix, call.x->as<S>() + at * call.inputs,
                    call.y->as<S>() + at * call.outputs);
    }
  });
}

template <typename S>
void gather(const ResampleCall& call, int64_t member, const Workers& workers) {
  const int32_t* const indices = call.table->as<int32_t>() + member * call.outputs;
  workers.for_ranges(call.outer * call.outputs, 1, [&](Range lines) {
    for_lines<S>(call, member, lines, [&](const S* x, S* y, int64_t j) JAXOPS_LAMBDA {
      x += std::clamp<int64_t>(indices[j], 0, call.inputs - 1) * call.inner;
      if (call.inner == 1) return void(*y = *x);
      if constexpr (std::is_same_v<S, float>) return copy(y, x, call.inner);
      std::memcpy(y, x, call.inner * sizeof(S));
    });
  });
}

// Each output takes its terms in the order of the inputs, as in XLA.
template <typename S>
void scatter(const ResampleCall& call, int64_t member, const Workers& workers) {
  constexpr int64_t kColumns = 1024;
  const int32_t* const indices = call.table->as<int32_t>() + member * call.inputs;
  const int64_t inner = call.inner, blocks = ceil_div(inner, kColumns);
  workers.for_ranges(call.outer * blocks, 1, [&](Range items) {
    constexpr bool kNarrows = sizeof(S) == 2;
    const ScratchBuffer<float> staged(kNarrows * call.outputs, std::min(kColumns, inner));
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t slice = member * call.outer + item / blocks, first = item % blocks * kColumns;
      const int64_t size = std::min(kColumns, inner - first), pitch = kNarrows ? size : inner;
      const S* const x = call.x->as<S>() + slice * call.inputs * inner + first;
      const Stored<float> y = Stored<float>(*call.y) + (slice * call.outputs * inner + first);
      float* const sums = kNarrows ? staged.data() : y.wide();
      if (pitch == size) zero(sums, call.outputs * size);
      for (int64_t j = 0; pitch != size && j < call.outputs; ++j) zero(sums + j * pitch, size);
      for (int64_t i = 0; i < call.inputs; ++i) {
        const int64_t j = indices[i];
        if (j < 0 || j >= call.outputs) continue;
        float* const to = sums + j * pitch;
        if (inner == 1) *to += value_at(x + i);
        for_vectors<float>(inner == 1 ? 0 : size, [=](int64_t c, auto lanes) JAXOPS_LAMBDA {
          store(to + c, load(to + c, lanes) + read(x + i * inner + c, lanes), lanes);
        });
      }
      if (kNarrows) y.write(sums, {size, call.outputs, inner, size});
    }
  });
}

Plan plan(const Call& raw, const Context& context) {
  const ResampleCall call(raw);
  const int64_t size = raw.results[0].shape.elements();
  const Workers workers = context.workers.for_cost(double(size + raw.operands[0].shape.elements()));
  const auto run = with_storage_type(call.x->type, [&](auto type) {
    using S = std::conditional_t<sizeof type == 2, decltype(type), float>;  // never float64
    return call.by == ResampleCall::kWeights  ? multiply<S>
           : call.by == ResampleCall::kGather ? gather<S>
                                              : scatter<S>;
  });
  return {"vector", [call, workers, size, run] {
            if (size == 0) return;
            workers.for_members(call.members, [&](int64_t member, const Workers& share) {
              run(call, member, share);
            });
          }};
}

const RegisterOp kResample("resample", plan);

}  // namespace
}  // namespace jaxops::cpu

// Softmax and its gradient. Along the last axis a vector holds neighbours in a row; along any
// other it holds one position of several rows. The result may be an operand.
#include "ffi/common/calls/softmax.h"

#include "ffi/cpu/onednn/pointwise.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/math.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

// Values kept between the passes, at most; a longer row has its exponentials computed twice.
constexpr int64_t kMaxKept = 1 << 16;
// Rows in flight: a short row's passes each wait for a reduction, and other rows fill the gap.
constexpr int64_t kRows = 8;

template <typename S>
struct Softmax {
  using T = Wide<S>;
  using V = Vec<T>;
  static constexpr T kLowest = -std::numeric_limits<T>::infinity();
  // Blocked summation keeps the rounding error from growing with the length.
  static constexpr int64_t kTermsPerSum = 128 * kLanes<T>;

  // A NaN may slip past the maximum, but its exponential makes the sum, and so the row, NaN.
  static void forward_rows(const S* x, S* y, int64_t length, Range rows) {
    const int64_t pitch = round_up(length, kLanes<T>);
    const int64_t batch = std::clamp<int64_t>(2048 / pitch, 1, kRows);
    const bool keeps = pitch <= kMaxKept;
    const ScratchBuffer<T> buffer(keeps ? batch * pitch : 0);
    const auto valid = first_lanes<T>(length % kLanes<T>);
    for (int64_t first = rows.begin; first < rows.end; first += batch) {
      const int64_t count = std::min(batch, rows.end - first);
      V largest[kRows], scale[kRows];
      for (int64_t r = 0; r < count; ++r) {
        const S* row = x + (first + r) * length;
        V top = splat(kLowest);
        for_vectors<T>(length, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
          const V value = read(row + i, lanes);
          top = max(top, lanes == kLanes<T> ? value : valid ? value : splat(kLowest));
        });
        largest[r] = max_lanes(top);
      }
      for (int64_t r = 0; r < count; ++r) {
        const V top = largest[r];
        V total{};
        for (int64_t start = 0; start < length; start += kTermsPerSum) {
          const S* from = x + (first + r) * length + start;
          T* kept = keeps ? &buffer[r * pitch + start] : nullptr;
          V sum{};
          for_vectors<T>(std::min(kTermsPerSum, length - start),
                         [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
                           const V value = exp(read(from + i, lanes) - top);
                           if (kept) store(kept + i, value);
                           // This loop is compute-bound, so it prefetches for the later ones.
                           prefetch(from, i + batch * length);
                           prefetch(y, from - x + i);
                           sum += lanes == kLanes<T> ? value : valid ? value : V{};
                         });
          total += sum;
        }
        scale[r] = T(1) / sum_lanes(total);
      }
      for (int64_t r = 0; r < count; ++r) {
        const int64_t at = (first + r) * length;
        const V factor = scale[r], top = largest[r];
        const T* kept = keeps ? &buffer[r * pitch] : nullptr;
        for_vectors<T>(length, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
          write(y + at + i, (kept ? load(kept + i) : exp(read(x + at + i, lanes) - top)) * factor,
                lanes);
        });
      }
    }
  }

  static void gradient_rows(const S* dy, const S* y, S* dx, int64_t length, Range rows) {
    for (int64_t at = rows.begin * length; at < rows.end * length; at += length) {
      V total{};
      for (int64_t start = at; start < at + length; start += kTermsPerSum) {
        V sum{};
        for_vectors<T>(std::min(kTermsPerSum, at + length - start),
                       [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
                         sum += read(y + start + i, lanes) * read(dy + start + i, lanes);
                         prefetch(dx, start + i + 256);
                       });
        total += sum;
      }
      const V mean = sum_lanes(total);
      for_vectors<T>(length, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        write(dx + at + i, read(y + at + i, lanes) * (read(dy + at + i, lanes) - mean), lanes);
      });
    }
  }

  static constexpr int64_t kStrip = 128;

  // `width` neighbouring rows, at most kStrip, whose values lie `inner` apart.
  struct SoftmaxStrip {
    int64_t length, inner, width;

    // Calls `body(offset, vector, lanes)` for every position of every row.
    template <typename Body>
    JAXOPS_INLINE void each(Range positions, Body&& body) const {
      for (int64_t position = positions.begin; position < positions.end; ++position) {
        for_vectors<T>(width, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
          body(position * inner + i, i / kLanes<T>, lanes);
        });
      }
    }

    template <typename Term>
    JAXOPS_INLINE void sum(V* totals, Term&& term) const {
      for (int64_t start = 0; start < length; start += 256) {
        V sums[kStrip / kLanes<T>] = {};
        each({start, std::min(start + 256, length)},
             [&](int64_t at, int64_t v, auto lanes)
                 JAXOPS_LAMBDA { sums[v] += term(at, v, lanes); });
        for (int64_t v = 0; v * kLanes<T> < width; ++v) totals[v] += sums[v];
      }
    }
  };

  static void forward_strip(const S* x, S* y, const SoftmaxStrip& strip) {
    constexpr bool kKeeps = std::is_same_v<S, T>;  // in the result, if that rounds nothing
    V top[kStrip / kLanes<T>], scale[kStrip / kLanes<T>] = {};
    for (V& value : top) value = splat(kLowest);
    strip.each({0, strip.length}, [&](int64_t at, int64_t v, auto lanes)
                                      JAXOPS_LAMBDA { top[v] = max(top[v], read(x + at, lanes)); });
    strip.sum(scale, [&](int64_t at, int64_t v, auto lanes) JAXOPS_LAMBDA {
      const V value = exp(read(x + at, lanes) - top[v]);
      if (kKeeps) write(y + at, value, lanes);
      return value;
    });
    for (V& value : scale) value = T(1) / value;
    strip.each({0, strip.length}, [&](int64_t at, int64_t v, auto lanes) JAXOPS_LAMBDA {
      write(y + at, (kKeeps ? read(y + at, lanes) : exp(read(x + at, lanes) - top[v])) * scale[v],
            lanes);
    });
  }

  static void gradient_strip(const S* dy, const S* y, S* dx, const SoftmaxStrip& strip) {
    V mean[kStrip / kLanes<T>] = {};
    strip.sum(mean, [&](int64_t at, int64_t, auto lanes)
                        JAXOPS_LAMBDA { return read(y + at, lanes) * read(dy + at, lanes); });
    strip.each({0, strip.length}, [&](int64_t at, int64_t v, auto lanes) JAXOPS_LAMBDA {
      write(dx + at, read(y + at, lanes) * (read(dy + at, lanes) - mean[v]), lanes);
    });
  }

  static void run(const SoftmaxCall& call, const Workers& workers) {
    const bool gradient = call.y != nullptr;
    const S *first = call.source->as<S>(), *y = gradient ? call.y->as<S>() : nullptr;
    S* result = call.result->as<S>();
    if (call.inner == 1) {
      return workers.for_ranges(call.outer, 1, [&](Range rows) {
        if (gradient) return gradient_rows(first, y, result, call.length, rows);
        forward_rows(first, result, call.length, rows);
      });
    }
    const int64_t strips = ceil_div(call.inner, kStrip);
    workers.for_ranges(call.outer * strips, 1, [&](Range range) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t column = i % strips * kStrip,
                      at = i / strips * call.length * call.inner + column;
        const SoftmaxStrip strip{call.length, call.inner, std::min(kStrip, call.inner - column)};
        gradient ? gradient_strip(first + at, y + at, result + at, strip)
                 : forward_strip(first + at, result + at, strip);
      }
    });
  }
};

template <bool kGradient>
Plan plan(const Call& raw, const Context& context) {
  const SoftmaxCall call(raw, kGradient);
  if (call.size() == 0) return {"vector", [] {}};
  const Workers workers = context.workers.for_cost(1.5 * double(call.size()));
  if (!kGradient) {
    const auto own_kernel = [call](Range rows) {
      Softmax<float>::forward_rows(call.source->as<float>(), call.result->as<float>(), call.length,
                                   rows);
    };
    if (auto plan = onednn::plan_softmax(call, context, workers, own_kernel)) return *plan;
  }
  return {"vector", [=] {
            with_storage_type(call.type,
                              [&](auto type) { Softmax<decltype(type)>::run(call, workers); });
          }};
}

const RegisterOp kForward("softmax", plan<false>), kGradient("softmax_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cpu

// Local response normalisation (LRN), with its JVP and VJP, for any size, beta and axis.
//
// With s = k + scale * window(x^2), f = s^-beta and c = 2 * scale * beta * x * f / s:
//
//   y = x f        J v = v f - c * window(v x)        J^T v = v f - x * mirrored window(v c)
//
// A block of rows is copied with zeros between them, so a window is a sum of shifted loads.
#include "ffi/common/calls/lrn.h"

#include "ffi/cpu/onednn/pointwise.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/math.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

using Mode = LrnCall::Mode;

// Segments of contiguous values, and where they go in the padded copy. Along the last axis a
// segment is a whole row; along another, it is one position of several neighbouring rows.
struct LrnBlock {
  int64_t segments, length, source_pitch;
  int64_t pitch, margin, neighbour;  // in the copy

  int64_t size() const { return segments * pitch; }

  template <typename T, typename Body>
  JAXOPS_INLINE void each(Body&& body) const {
    for (int64_t segment = 0; segment < segments; ++segment) {
      for_vectors<T>(length, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
        body(segment * source_pitch + i, segment * pitch + i, lanes);
      });
    }
  }
};

template <typename S>
class LrnKernel {
  using T = Wide<S>;
  using V = Vec<T>;

 public:
  // Later blocks may be smaller than `largest`, but have its pitch.
  LrnKernel(const Lrn& lrn, const LrnBlock& largest)
      : lrn_(lrn), span_(largest.size() + 2 * largest.margin), buffer_(4, span_) {
    zero(buffer_.data(), 2 * span_);
    squares_ = buffer_.data() + largest.margin;
    products_ = squares_ + span_;
    scales_ = products_ + span_;
    factors_ = scales_ + span_;
  }

  void run(const LrnBlock block, Mode mode, const S* x, const S* v, S* result) const {
    T *const squares = squares_, *const products = products_, *const scales = scales_;
    const T* const factors = factors_;
    const int64_t below = lrn_.below, taps = lrn_.below + lrn_.above + 1, step = block.neighbour;
    const auto window = [=](const T* values, int64_t reach) JAXOPS_LAMBDA {
      constexpr int64_t kTermsPerSum = 256;  // keeps the rounding error of a long window small
      const auto sum_from = [=](int64_t first) JAXOPS_LAMBDA {
        const T* at = values + (first - reach) * step;
        V sum = load(at);
        for (int64_t i = 1; i < std::min(kTermsPerSum, taps - first); ++i) sum += load(at += step);
        return sum;
      };
      V total = sum_from(0);
      for (int64_t first = kTermsPerSum; first < taps; first += kTermsPerSum)
        total += sum_from(first);
      return total;
    };
    block.each<T>([=](int64_t from, int64_t at, auto lanes) JAXOPS_LAMBDA {
      const V value = read(x + from, lanes);
      store(squares + at, value * value);
      if (mode == Mode::kJacobian) store(products + at, value * read(v + from, lanes));
    });
    const T k = T(lrn_.k), scale = T(lrn_.scale), coupling = T(2 * lrn_.scale * lrn_.beta);
    with_power([&](auto power) {
      T* const out = factors_;
      const int64_t next = block.neighbour == 1 ? block.segments * block.length : block.length;
      block.each<T>([=](int64_t from, int64_t at, auto) JAXOPS_LAMBDA {
        // This loop is compute-bound, so it prefetches for the later ones.
        prefetch(x, from + next);
        prefetch(v, from);
        prefetch(result, from);
        const V s = window(squares + at, below) * scale + k;
        store(scales + at, s);
        store(out + at, power(s));
      });
    });
    const auto coupled = [=](V value, int64_t at) JAXOPS_LAMBDA {
      return value * coupling * load(factors + at) / load(scales + at);
    };
    if (mode == Mode::kValue) {
      return block.each<T>([=](int64_t from, int64_t at, auto lanes) JAXOPS_LAMBDA {
        write(result + from, read(x + from, lanes) * load(factors + at), lanes);
      });
    }
    if (mode == Mode::kTransposed) {
      const auto valid = first_lanes<T>(block.length % kLanes<T>);
      block.each<T>([=](int64_t from, int64_t at, auto lanes) JAXOPS_LAMBDA {
        const V value = read(v + from, lanes) * coupled(read(x + from, lanes), at);
        store(products + at, lanes == kLanes<T> ? value : valid ? value : V{});
      });
    }
    const int64_t reach = mode == Mode::kTransposed ? lrn_.above : below;
    block.each<T>([=](int64_t from, int64_t at, auto lanes) JAXOPS_LAMBDA {
      const V value = read(x + from, lanes);
      const V outer = mode == Mode::kTransposed ? value : coupled(value, at);
      write(result + from,
            read(v + from, lanes) * load(factors + at) - outer * window(products + at, reach),
            lanes);
    });
  }

 private:
  // The usual betas need only square roots.
  template <typename Body>
  void with_power(Body&& body) const {
    if (lrn_.beta == 0.75) {
      return body([](V s) JAXOPS_LAMBDA {
        const V root = sqrt(s);
        return T(1) / (root * sqrt(root));
      });
    }
    if (lrn_.beta == 0.5) return body([](V s) JAXOPS_LAMBDA { return T(1) / sqrt(s); });
    body([exponent = T(-lrn_.beta)](V s) JAXOPS_LAMBDA { return pow(s, exponent); });
  }

  const Lrn& lrn_;
  int64_t span_;
  ScratchBuffer<T> buffer_;
  T *squares_, *products_, *scales_, *factors_;
};

template <typename S>
void run(const LrnCall& call, const Workers& workers) {
  const Lrn& lrn = call.lrn;
  constexpr int64_t kWidth = kLanes<Wide<S>>, kBlockValues = 1024;
  const bool last = call.inner == 1;
  LrnBlock largest;
  if (last) {
    const int64_t pitch = round_up(call.length + lrn.above, kWidth);
    largest = {ceil_div(kBlockValues, pitch),
               call.length,
               call.length,
               pitch,
               round_up(lrn.above + kWidth, kWidth),
               1};
  } else {
    const int64_t pitch = round_up(std::min(call.inner, call.length > 1024 ? kWidth : 64), kWidth);
    largest = {call.length, std::min(pitch, call.inner), call.inner,
               pitch,       lrn.above * pitch,           pitch};
  }
  const int64_t strips = ceil_div(call.inner, largest.length);
  const int64_t blocks = last ? ceil_div(call.outer, largest.segments) : call.outer * strips;
  const S *x = call.x->as<S>(), *v = call.v ? call.v->as<S>() : x;
  workers.for_ranges(blocks, 1, [&](Range range) {
    const LrnKernel<S> kernel(lrn, largest);
    for (int64_t i = range.begin; i < range.end; ++i) {
      LrnBlock block = largest;
      int64_t at;
      if (last) {
        block.segments = std::min(largest.segments, call.outer - i * largest.segments);
        at = i * largest.segments * call.length;
      } else {
        const int64_t column = i % strips * largest.length;
        block.length = std::min(largest.length, call.inner - column);
        at = i / strips * call.length * call.inner + column;
      }
      kernel.run(block, call.mode, x + at, v + at, call.result->as<S>() + at);
    }
  });
}

template <bool kGradient>
Plan plan(const Call& raw, const Context& context) {
  const LrnCall call(raw, kGradient);
  if (call.size() == 0) return {"vector", [] {}};
  const Workers workers = context.workers.for_cost(3.0 * double(call.size()));
  const auto own_kernel = [=] {
    with_storage_type(call.type, [&](auto type) { run<decltype(type)>(call, workers); });
  };
  if (!kGradient) {
    if (auto plan = onednn::plan_lrn(call, context, workers, own_kernel)) return *plan;
  }
  return {"vector", own_kernel};
}

const RegisterOp kForward("lrn", plan<false>), kGradient("lrn_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cpu

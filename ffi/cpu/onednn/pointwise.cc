// Forward activations, softmax and LRN through oneDNN, with its handling of NaN corrected.
#include "ffi/cpu/onednn/pointwise.h"

#include <atomic>
#include <cmath>

#include "ffi/cpu/onednn/primitive.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/activations.h"

namespace jaxops::cpu::onednn {
namespace {

using Tag = dnnl::memory::format_tag;
constexpr auto kFloat = dnnl::memory::data_type::f32;
constexpr auto kInference = dnnl::prop_kind::forward_inference;

// Values in one run of a primitive: few enough to be in cache when they are checked.
constexpr int64_t kChunk = 16384;

// oneDNN's results need a second pass to restore NaN, so it never beats our kernels and runs only
// if forced.
bool serves(const Tensor& result, const Context& context) {
  return context.forced_kernel == "onednn" && result.type == DataType::kFloat32 &&
         result.shape.elements() > 0;
}

// Runs `body(primitive, rows)` over chunks of rows. `make(rows)` gives the primitive for so many.
template <typename Make, typename Body>
std::optional<Plan> plan_chunks(int64_t rows, int64_t length, const Workers& workers, Make make,
                                Body body) {
  if (length > 64 * kChunk) return std::nullopt;
  const int64_t chunk = std::min(ceil_div(kChunk, length), rows), chunks = ceil_div(rows, chunk);
  const auto whole = make(chunk), last = make(rows - (chunks - 1) * chunk);
  if (!whole || !last || whole->is_reference() || last->is_reference()) return std::nullopt;
  return Plan{"onednn", [=] {
                workers.for_ranges(chunks, 1, [&](Range range) {
                  for (int64_t i = range.begin; i < range.end; ++i) {
                    body(i + 1 < chunks ? *whole : *last,
                         Range{i * chunk, std::min((i + 1) * chunk, rows)});
                  }
                });
              }};
}

// oneDNN's algorithm for an activation, if we use one.
std::optional<dnnl::algorithm> algorithm_for(Activation::Kind kind) {
  switch (kind) {
    case Activation::kRelu:
      return dnnl::algorithm::eltwise_relu;
    case Activation::kRelu6:
      return dnnl::algorithm::eltwise_clip;
    case Activation::kElu:
      return dnnl::algorithm::eltwise_elu;
    case Activation::kTanh:
      return dnnl::algorithm::eltwise_tanh;
    case Activation::kIdentity:
    case Activation::kSigmoid:
    case Activation::kSilu:
    case Activation::kGelu:
    case Activation::kGeluTanh:
    case Activation::kHardSwish:
      break;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Plan> plan_activation(const ActivationCall& call, const Context& context,
                                    const Workers& workers) {
  const Activation activation = call.activation;
  const Activation::Kind kind = activation.kind;
  const auto algorithm = algorithm_for(kind);
  if (!serves(*call.result, context) || !algorithm) return std::nullopt;
  const auto make = [=](int64_t size) {
    return Primitive::get({dnnl_eltwise, kind, size, bit_cast<int64_t>(activation.alpha)}, [&] {
      const dnnl::memory::desc layout({size}, kFloat, Tag::a);
      const bool clips = kind == Activation::kRelu6;
      return dnnl::eltwise_forward::primitive_desc(engine(), kInference, *algorithm, layout, layout,
                                                   clips ? 0 : float(activation.alpha),
                                                   clips ? 6 : 0, attributes());
    });
  };
  const auto body = [call, activation](const Primitive& primitive, Range range) {
    const float* x = call.source->as<float>() + range.begin;
    float* y = call.result->as<float>() + range.begin;
    const ScratchBuffer<float> kept(x == y ? range.size() : 0);
    if (x == y) copy(kept.data(), y, range.size()), x = kept.data();
    primitive.run({{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}});
    // oneDNN loses NaN, and its elu loses precision just below 0. Ours redoes those vectors.
    const float near = activation.kind == Activation::kElu ? -0.25f : 0;
    with_activation<float>(activation, [=](auto function) {
      for_vectors<float>(range.size(), [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        const Floats value = load(x + i, lanes);
        if (all_lanes((value * 0 == 0) & ((value >= 0) | (value < near)))) return;
        store(y + i, function.value(value), lanes);
      });
    });
  };
  return plan_chunks(call.result->shape.elements(), 1, workers, make, body);
}

std::optional<Plan> plan_softmax(const SoftmaxCall& call, const Context& context,
                                 const Workers& workers, std::function<void(Range)> fallback) {
  if (!serves(*call.result, context) || call.inner != 1) return std::nullopt;
  const int64_t length = call.length;
  // It sums a row in one run, which loses digits in a longer one.
  if (length > 2048) return std::nullopt;
  const auto make = [=](int64_t rows) {
    return Primitive::get({dnnl_softmax, rows, length}, [&] {
      const dnnl::memory::desc layout({rows, length}, kFloat, Tag::ab);
      return dnnl::softmax_forward::primitive_desc(
          engine(), kInference, dnnl::algorithm::softmax_accurate, layout, layout, 1, attributes());
    });
  };
  const auto body = [call, length, fallback](const Primitive& primitive, Range rows) {
    const float* x = call.source->as<float>() + rows.begin * length;
    // oneDNN makes a row with NaN or +inf only partly NaN.
    Mask<Floats> finite = Floats{} == 0;
    for_vectors<float>(rows.size() * length, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
      finite &= load(x + i, lanes) * 0 == 0;
    });
    if (!all_lanes(finite)) return fallback(rows);
    primitive.run(
        {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, call.result->as<float>() + rows.begin * length}});
  };
  return plan_chunks(call.outer, length, workers, make, body);
}

std::optional<Plan> plan_lrn(const LrnCall& call, const Context& context, const Workers& workers,
                             std::function<void()> fallback) {
  const Lrn& lrn = call.lrn;
  // Elsewhere oneDNN runs its reference loop, and for even sizes sums one channel too few.
  const bool fast = lrn.size == 5 && lrn.beta == 0.75 && call.length % 16 == 0;
  // It cubes k + scale * sum, which must therefore stay far from both ends of float32's range.
  constexpr double kLeast = 1e-10, kMax = 1e10;
  const bool in_range = lrn.k >= kLeast && lrn.k <= kMax && lrn.scale >= 0 && lrn.scale <= kMax;
  if (!serves(*call.result, context) || call.inner != 1 || !fast || !in_range) return std::nullopt;
  const int64_t length = call.length;
  const auto make = [=](int64_t rows) {
    return Primitive::get(
        {dnnl_lrn, rows, length, bit_cast<int64_t>(lrn.scale), bit_cast<int64_t>(lrn.k)}, [&] {
          const dnnl::memory::desc layout({1, length, 1, rows}, kFloat, Tag::nhwc);
          return dnnl::lrn_forward::primitive_desc(
              engine(), kInference, dnnl::algorithm::lrn_across_channels, layout, layout, 5,
              float(5 * lrn.scale), 0.75f, float(lrn.k), attributes());
        });
  };
  const float largest = float(std::sqrt(kMax / std::max(5 * lrn.scale, 1.0)));
  const auto too_large = std::make_shared<std::atomic<bool>>(false);
  const auto body = [=](const Primitive& primitive, Range rows) {
    const float* x = call.x->as<float>() + rows.begin * length;
    Mask<Floats> fits = Floats{} == 0;
    for_vectors<float>(rows.size() * length, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
      fits &= (load(x + i, lanes) <= largest) & (load(x + i, lanes) >= -largest);
    });
    if (!all_lanes(fits)) return too_large->store(true);
    primitive.run(
        {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, call.result->as<float>() + rows.begin * length}});
  };
  auto plan = plan_chunks(call.outer, length, workers, make, body);
  if (plan) {
    plan->run = [=, run_onednn = plan->run] {
      *too_large = false;
      const bool in_place = call.x->data == call.result->data;
      if (!in_place) run_onednn();
      if (in_place || *too_large) fallback();
    };
  }
  return plan;
}

}  // namespace jaxops::cpu::onednn

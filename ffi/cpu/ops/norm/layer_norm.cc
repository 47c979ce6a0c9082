// Layer normalisation and its gradient. A few rows at a time are normalised into scratch and
// finished from there, so each direction is one pass over memory, and the gradient needs no saved
// statistics.
#include "ffi/cpu/ops/norm/rows.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu::norm {
namespace {

// Rows whose sums are made side by side, which hides the latency of each.
constexpr int kGroup = 4;

// Two sums over a row.
template <typename T>
struct SumPair {
  Vec<T> first{}, second{};

  JAXOPS_INLINE void operator+=(const SumPair& other) {
    first += other.first, second += other.second;
  }
};

// The mean over each row of `term(row, channel, lanes)`, in every lane. It is summed in blocks, so
// that a long row stays accurate.
template <int Count, typename T, typename Term>
JAXOPS_INLINE void row_means(int64_t channels, SumPair<T> (&means)[Count], Term&& term) {
  constexpr int64_t kTermsPerSum = 128 * kLanes<T>;
  for (int64_t start = 0; start < channels; start += kTermsPerSum) {
    SumPair<T> partial[Count];
    for_vectors<T>(
        std::min(kTermsPerSum, channels - start), [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
          unroll<Count>([&](auto i) JAXOPS_LAMBDA {
            const SumPair<T> found = term(i, start + c, lanes);
            if (lanes == kLanes<T>) return partial[i] += found;
            const auto valid = first_lanes<T>(lanes);
            partial[i] += {valid ? found.first : Vec<T>{}, valid ? found.second : Vec<T>{}};
          });
        });
    unroll<Count>([&](auto i) JAXOPS_LAMBDA { means[i] += partial[i]; });
  }
  unroll<Count>([&](auto i) JAXOPS_LAMBDA {
    means[i] = {sum_lanes(means[i].first) / T(channels), sum_lanes(means[i].second) / T(channels)};
  });
}

// A group of rows, normalised.
template <typename S, typename T = Wide<S>>
class RowGroup {
 public:
  RowGroup(const LayerNormOperands& call, const RowChunk& chunk)
      : channels(call.channels),
        pitch(round_up(channels, kLanes<T>)),
        scale(call.scale->as<T>() + chunk.owner * channels),
        call_(call),
        bias_(call.bias->as<T>() + chunk.owner * channels),
        values_(std::min<int64_t>(kGroup, chunk.real.size()), pitch) {}

  template <int Count>
  void normalise(int64_t row) {
    const S* x = call_.x->as<S>() + row * channels;
    const int64_t width = channels, step = pitch;
    T* const values = values_.data();
    SumPair<T> rough[Count], rest[Count];
    row_means(width, rough, [&](auto i, int64_t c, auto lanes) JAXOPS_LAMBDA {
      if (i == 0) prefetch_group<Count>(x, width, c);
      return SumPair<T>{read(x + i * width + c, lanes), {}};
    });
    // The mean of the deviations corrects the rounding error of the first mean.
    row_means(width, rest, [&](auto i, int64_t c, auto lanes) JAXOPS_LAMBDA {
      const Vec<T> deviation = read(x + i * width + c, lanes) - rough[i].first;
      store(values + i * step + c, deviation);
      return SumPair<T>{deviation, deviation * deviation};
    });
    unroll<Count>([&](auto i) JAXOPS_LAMBDA {
      const Vec<T> mean = rest[i].first, variance = max(Vec<T>{}, rest[i].second - mean * mean);
      const T factor = inverse_std[i] = 1 / std::sqrt(variance[0] + T(call_.epsilon));
      T* const own = values + i * step;
      for (int64_t c = 0; c < width; c += kLanes<T>)
        store(own + c, (load(own + c) - mean) * factor);
    });
    rows_ = {row, row + Count};
  }

  const T* values() const { return values_.data(); }

  // Runs `body(function, z, at, held, lanes)` on each vector of the activation's input, which lies
  // at `at` in the tensors and at `held` in the group.
  template <typename Body>
  [[gnu::noinline]] void for_inputs(const Body body) const {
    const S* const residual = call_.residual ? call_.residual->as<S>() : nullptr;
    with_activation<T>(
        call_.activation, [=, rows = rows_, width = channels, step = pitch, normal = values(),
                           scales = scale, biases = bias_](auto function) {
          for (int64_t i = 0; i < rows.size(); ++i) {
            for_vectors<T>(width, [=](int64_t c, auto lanes) JAXOPS_LAMBDA {
              const int64_t at = (rows.begin + i) * width + c, held = i * step + c;
              Vec<T> z = load(normal + held) * load(scales + c, lanes) + load(biases + c, lanes);
              if (residual) z += read(residual + at, lanes);
              body(function, z, at, held, lanes);
            });
          }
        });
  }

  const int64_t channels, pitch;
  const T* const scale;
  T inverse_std[kGroup];  // by row

 private:
  const LayerNormOperands& call_;
  const T* const bias_;
  const ScratchBuffer<T> values_;
  Range rows_{0, 0};
};

template <typename S>
void forward(const LayerNormCall& call, const RowChunk& chunk) {
  RowGroup<S> group(call, chunk);
  const auto finish = [y = call.y->as<S>()](auto function, auto z, int64_t at, int64_t, auto lanes)
                          JAXOPS_LAMBDA { write(y + at, function.value(z), lanes); };
  for_row_groups<kGroup>(chunk.real, [&](int64_t row, auto count) {
    group.template normalise<count>(row);
    group.for_inputs(finish);
  });
}

// With g = dz * scale and the normalised row n, dx = (g - mean(g) - n * mean(g * n)) * inverse.
template <int Count, typename S, typename T>
void statistics_backward(const RowGroup<S>& group, const T* dz, S* dx, T* dscale, T* dbias) {
  const int64_t width = group.channels, step = group.pitch;
  const T *const normal = group.values(), *const scale = group.scale;
  SumPair<T> means[Count], columns;
  row_means(width, means, [&](auto i, int64_t c, auto lanes) JAXOPS_LAMBDA {
    const Vec<T> plain = load(dz + i * step + c), product = plain * load(normal + i * step + c);
    if (i == 0) columns = {};
    columns += {plain, product};
    if (i == Count - 1) {
      store(dbias + c, load(dbias + c) + columns.first);
      store(dscale + c, load(dscale + c) + columns.second);
    }
    return SumPair<T>{plain * load(scale + c, lanes), product * load(scale + c, lanes)};
  });
  unroll<Count>([&](auto i) JAXOPS_LAMBDA {
    const T inverse_std = group.inverse_std[i];
    for_vectors<T>(width, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
      const Vec<T> centred = load(dz + i * step + c) * load(scale + c, lanes) - means[i].first;
      write(dx + i * width + c,
            (centred - load(normal + i * step + c) * means[i].second) * inverse_std, lanes);
    });
  });
}

template <typename S, typename T = Wide<S>>
void backward(const LayerNormGradCall& call, const RowChunk& chunk, T* dscale, T* dbias) {
  RowGroup<S> group(call, chunk);
  const ScratchBuffer<T> local_dz(std::min<int64_t>(kGroup, chunk.real.size()), group.pitch);
  const auto activation_backward =
      [dy = call.dy->as<S>(), dz = call.dz ? call.dz->as<S>() : nullptr, to = local_dz.data()](
          auto function, auto z, int64_t at, int64_t held, auto lanes) JAXOPS_LAMBDA {
        prefetch(dy, at + 1024);
        const Vec<T> value = function.gradient(read(dy + at, lanes), function.saved(z));
        store(to + held, value);
        if (dz) write(dz + at, value, lanes);
      };
  for_row_groups<kGroup>(chunk.real, [&](int64_t row, auto count) {
    group.template normalise<count>(row);
    group.for_inputs(activation_backward);
    statistics_backward<count>(group, local_dz.data(), call.dx->as<S>() + row * call.channels,
                               dscale, dbias);
  });
}

Plan plan_forward(const Call& raw, const Context& context) {
  const LayerNormCall call(raw);
  return {"vector", [call, workers = workers_for(call, context.workers, 3)] {
            RowChunks(call).for_each(workers, {call.y}, [&](int64_t, const RowChunk& chunk) {
              with_storage_type(call.type,
                                [&](auto type) { forward<decltype(type)>(call, chunk); });
            });
          }};
}

Plan plan_gradient(const Call& raw, const Context& context) {
  const LayerNormGradCall call(raw);
  return {"vector", [call, workers = workers_for(call, context.workers, 5)] {
            with_storage_type(call.type, [&](auto type) {
              using S = decltype(type);
              sum_columns<Wide<S>>(call, workers, {call.dx, call.dz}, {call.dscale, call.dbias},
                                   [&](const RowChunk& chunk, auto* dscale, auto* dbias) {
                                     backward<S>(call, chunk, dscale, dbias);
                                   });
            });
          }};
}

const RegisterOp kForward("layer_norm", plan_forward), kGradient("layer_norm_grad", plan_gradient);

}  // namespace
}  // namespace jaxops::cpu::norm

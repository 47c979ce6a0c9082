// The backward passes of batch and group norm: one for the sums and one for dx. Each applies the
// activation's derivative as it goes, and its result may overwrite dy.
#include "ffi/cpu/ops/norm/rows.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu::norm {
namespace {

template <typename S, typename Function>
void chunk_sums(const BatchNormSumsCall& call, const RowChunk chunk, const Function function,
                Wide<S>* plain, Wide<S>* centred) {
  using T = Wide<S>;
  const ChannelAffine<T> affine(call, chunk);
  const int64_t channels = call.channels;
  const S *dy = call.dy->as<S>(), *x = call.x->as<S>();
  const S* kept = call.kept ? call.kept->as<S>() : nullptr;
  S* dz = call.dz ? call.dz->as<S>() : nullptr;
  const bool kept_output = call.activation.slope_from_output();
  // A group's rows are not unrolled: with a copy for each activation and type, that would take
  // long to compile.
  constexpr int kGroup = 4;
  for (int64_t row = chunk.real.begin; row < chunk.real.end; row += kGroup) {
    const int64_t start = row * channels, end = std::min(row + kGroup, chunk.real.end) * channels;
    for_vectors<T>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
      const auto normalise = affine.at(c, lanes);
      prefetch_group<kGroup>(x + start, channels, c);
      prefetch_group<kGroup>(dy + start, channels, c);
      if (kept) prefetch_group<kGroup>(kept + start, channels, c);
      Vec<T> sum{}, product{};
      for (int64_t at = start + c; at < end; at += channels) {
        const Vec<T> value = read(x + at, lanes), z = normalise(value);
        Vec<T> saved = kept ? read(kept + at, lanes) : function.saved(z);
        if (kept && !kept_output) saved += z;
        const Vec<T> local_dz = function.gradient(read(dy + at, lanes), saved);
        if (kept) write(dz + at, local_dz, lanes);
        sum += local_dz;
        product += local_dz * (value - normalise.mean);
      }
      store(plain + c, load(plain + c) + sum);
      store(centred + c, load(centred + c) + product);
    });
  }
}

Plan plan_sums(const Call& raw, const Context& context) {
  const BatchNormSumsCall call(raw);
  return {"vector", [call, workers = workers_for(call, context.workers, call.dz ? 4 : 2)] {
            with_storage_type(call.type, [&](auto type) {
              using S = decltype(type);
              using T = Wide<S>;
              const auto add = [&](const RowChunk& chunk, T* plain, T* centred) {
                with_activation<T>(call.activation, [&](auto function) {
                  chunk_sums<S>(call, chunk, function, plain, centred);
                });
              };
              sum_columns<T>(call, workers, {call.dz}, {call.plain_sum, call.centred_sum}, add);
            });
          }};
}

template <typename S, typename Function>
void input_gradient(const BatchNormGradCall& call, const RowChunk chunk, const Function function) {
  using T = Wide<S>;
  const ChannelAffine<T> affine(call, chunk);
  const int64_t channels = call.channels;
  const bool coupled = call.coupled;
  const T* shift = call.shift->as<T>() + chunk.owner * channels;
  const T* tilt = call.tilt->as<T>() + chunk.owner * channels;
  const S *dy = call.dy->as<S>(), *x = call.x->as<S>();
  S* dx = call.dx->as<S>();
  for (int64_t row = chunk.real.begin; row < chunk.real.end; ++row) {
    for_vectors<T>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
      const int64_t at = row * channels + c;
      const auto normalise = affine.at(c, lanes);
      const Vec<T> value = read(x + at, lanes);
      const Vec<T> dz = function.gradient(read(dy + at, lanes), function.saved(normalise(value)));
      Vec<T> total = dz * normalise.factor;
      if (coupled) {
        total += (value - normalise.mean) * load(tilt + c, lanes) + load(shift + c, lanes);
      }
      write(dx + at, total, lanes);
    });
  }
}

Plan plan_gradient(const Call& raw, const Context& context) {
  const BatchNormGradCall call(raw);
  return {"vector", [call, workers = workers_for(call, context.workers, 3)] {
            RowChunks(call).for_each(workers, {call.dx}, [&](int64_t, const RowChunk& chunk) {
              with_storage_type(call.type, [&](auto type) {
                using S = decltype(type);
                with_activation<Wide<S>>(call.activation, [&](auto function) {
                  input_gradient<S>(call, chunk, function);
                });
              });
            });
          }};
}

const RegisterOp kSums("batch_norm_sums", plan_sums), kGradient("batch_norm_grad", plan_gradient);

}  // namespace
}  // namespace jaxops::cpu::norm

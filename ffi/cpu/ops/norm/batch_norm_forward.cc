// The forward passes of batch and group norm: one to find the mean and variance, one to normalise.
#include "ffi/cpu/ops/norm/rows.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu::norm {
namespace {

// A chunk's pivot (a typical value), its mean less the pivot, and its sum of squared deviations.
template <typename T>
struct ChunkMoments {
  T *pivot, *mean, *squares;

  ChunkMoments(const ScratchBuffer<T>& all, int64_t chunk, int64_t pitch)
      : pivot(all.data() + 3 * chunk * pitch), mean(pivot + pitch), squares(mean + pitch) {}
};

// Welford's update, a group of rows at a time. Relative to the pivot, the running mean keeps its
// digits however far the data is from zero.
template <typename S>
void chunk_moments(const S* x, int64_t channels, Range rows, const ChunkMoments<Wide<S>> found) {
  using T = Wide<S>;
  for_vectors<T>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
    const auto at = [&](int64_t row) JAXOPS_LAMBDA { return read(x + row * channels + c, lanes); };
    // The median of three rows, so that one outlier does not become the pivot.
    const Vec<T> first = at(rows.begin), last = at(rows.end - 1);
    const Vec<T> middle = at(rows.begin + rows.size() / 2);
    store(found.pivot + c, max(min(first, last), min(max(first, last), middle)));
    store(found.mean + c, Vec<T>{});
    store(found.squares + c, Vec<T>{});
  });
  for_row_groups<8>(rows, [&](int64_t row, auto count) JAXOPS_LAMBDA {
    const T share = 1 / T(row + count - rows.begin);
    for_vectors<T>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
      prefetch_group<count>(x + row * channels, channels, c);
      const Vec<T> pivot = load(found.pivot + c), mean = load(found.mean + c);
      Vec<T> sum{}, squares{};
      unroll<count>([&](auto i) JAXOPS_LAMBDA {
        const Vec<T> deviation = read(x + (row + i) * channels + c, lanes) - pivot - mean;
        sum += deviation;
        squares += deviation * deviation;
      });
      store(found.mean + c, mean + sum * share);
      store(found.squares + c, load(found.squares + c) + (squares - sum * share * sum));
    });
  });
}

template <typename S>
void moments(const MomentsCall& norm, const Workers& workers) {
  using T = Wide<S>;
  const RowChunks chunks(norm);
  const int64_t pitch = round_up(norm.channels, 64 / sizeof(T));
  const ScratchBuffer<T> partial(chunks.count(), 3, pitch), counts(chunks.count());
  chunks.for_each(workers, {}, [&](int64_t i, const RowChunk& chunk) {
    chunk_moments(norm.x->as<S>(), norm.channels, chunk.real, {partial, i, pitch});
    counts[i] = T(chunk.real.size());
  });
  chunks.for_owners(workers, [&](int64_t sample, Range own) {
    const T rows = T(norm.real_rows ? norm.real_rows->as<int32_t>()[sample] : norm.rows);
    for_vectors<T>(norm.channels, [&](int64_t c, auto lanes) {
      const auto above = [&](Vec<T> level, int64_t i) {
        const ChunkMoments<T> chunk(partial, i, pitch);
        return load(chunk.pivot + c) - level + load(chunk.mean + c);
      };
      const auto mean_above = [&](Vec<T> level) {
        return blocked_sum(own, [&](int64_t i) { return above(level, i) * (counts[i] / rows); });
      };
      const Vec<T> rough = mean_above(Vec<T>{}), rest = mean_above(rough);
      const Vec<T> squares = blocked_sum(own, [&](int64_t i) {
        const Vec<T> apart = above(rough, i) - rest;
        return load(ChunkMoments<T>(partial, i, pitch).squares + c) + apart * apart * counts[i];
      });
      store(norm.mean->as<T>() + sample * norm.channels + c, rough + rest, lanes);
      store(norm.squares->as<T>() + sample * norm.channels + c, max(Vec<T>{}, squares), lanes);
    });
  });
}

Plan plan_moments(const Call& raw, const Context& context) {
  const MomentsCall call(raw);
  return {"vector", [call, workers = workers_for(call, context.workers, 1)] {
            with_storage_type(call.type,
                              [&](auto type) { moments<decltype(type)>(call, workers); });
          }};
}

template <typename S, typename Function>
void apply(const BatchNormCall& call, const RowChunk chunk, const Function function) {
  using T = Wide<S>;
  const ChannelAffine<T> affine(call, chunk);
  const int64_t channels = call.channels;
  const S *x = call.x->as<S>(), *residual = call.residual ? call.residual->as<S>() : nullptr;
  S* y = call.y->as<S>();
  for (int64_t row = chunk.real.begin; row < chunk.real.end; ++row) {
    for_vectors<T>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
      const int64_t at = row * channels + c;
      Vec<T> z = affine.at(c, lanes)(read(x + at, lanes));
      if (residual) z += read(residual + at, lanes);
      write(y + at, function.value(z), lanes);
    });
  }
}

Plan plan_apply(const Call& raw, const Context& context) {
  const BatchNormCall call(raw);
  return {"vector", [call, workers = workers_for(call, context.workers, call.residual ? 3 : 2)] {
            RowChunks(call).for_each(workers, {call.y}, [&](int64_t, const RowChunk& chunk) {
              with_storage_type(call.type, [&](auto type) {
                using S = decltype(type);
                with_activation<Wide<S>>(call.activation,
                                         [&](auto function) { apply<S>(call, chunk, function); });
              });
            });
          }};
}

const RegisterOp kMoments("batch_norm_moments", plan_moments), kApply("batch_norm", plan_apply);

}  // namespace
}  // namespace jaxops::cpu::norm

// The gradient of attention. A tile of keys and its gradients stay in the cache while the queries
// pass, and the weights are computed again from each row's statistics.
#include "ffi/cpu/ops/attention/items.h"
#include "ffi/cpu/ops/attention/samples.h"
#include "ffi/cpu/runtime/clear.h"
#include "ffi/cpu/vector/math.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kRows = 2 * kBandRows, kColumns = 256;

// dots[r] = a[r] . b[r], summed in the order of a matrix product. Where one key has all the weight,
// this then cancels that product exactly, however large the keys are.
template <typename T>
void dot_lines(StoredLines<T> left, StoredLines<T> right, int64_t count, int64_t width, T* dots) {
  constexpr int kAtOnce = 4;
  const ScratchBuffer<T> widened(2, kAtOnce, width);
  for (int64_t first = 0; first < count; first += kAtOnce, dots += kAtOnce) {
    const int64_t lines = std::min<int64_t>(count - first, kAtOnce);
    const auto wide = [&](StoredLines<T> from, T* buffer) -> Lines<T> {
      if (!from[first].converts()) return {from[first].wide(), from.line_step};
      from[first].read(buffer, {width, lines, from.line_step, width});
      return {buffer, width};
    };
    const Lines<T> a = wide(left, widened.data()), b = wide(right, &widened[kAtOnce * width]);
    const auto line = [&](int i) JAXOPS_LAMBDA { return std::min<int64_t>(i, lines - 1); };
    T sums[kAtOnce] = {};
    for (int64_t k = 0; k < width; ++k) {
      unroll<kAtOnce>([&](auto i) JAXOPS_LAMBDA {
        sums[i] += a[line(i)][k] * b[line(i)][k];
        keep_in_register(sums[i]);
      });
    }
    unroll<kAtOnce>([&](auto i) JAXOPS_LAMBDA { dots[line(i)] = sums[i]; });
  }
}

template <typename T>
class Differentiator {
 public:
  Differentiator(const AttentionCall& call, const Samples& samples, bool paired)
      : call_(call),
        columns_(std::min(samples.most_keys, kColumns)),
        pitch_(score_pitch<T>(columns_)),
        scores_({kRows, columns_, call.width, paired}),
        slopes_({kRows, columns_, call.value_width, paired}),
        dquery_({kRows, columns_, call.width, paired}),
        dkey_({kRows, columns_, call.width, paired}),
        dvalue_({kRows, columns_, call.value_width, paired}),
        blocks_(2, kRows, pitch_),
        means_(call.group(), samples.most_queries) {}

  // For one key head and its query heads. It writes all of their `dquery`, and adds to `dbias`.
  void run(const Sample& sample, int64_t key_head, int64_t part, int64_t parts, Stored<T> dquery,
           T* dbias) {
    if (!sample.queries || !sample.all_keys) return;
    const auto head_at = [&](int64_t i) {
      return Head<T>(call_, sample, key_head * call_.group() + i);
    };
    for (int64_t i = 0; i < call_.group(); ++i) {
      dot_lines<T>(head_at(i).by_query(call_.dy), head_at(i).by_query(call_.y), sample.queries,
                   call_.value_width, &means_[i * sample.queries]);
    }
    const Split tiles = Split::at_most(sample.all_keys, kColumns, kPanel<T>);
    const bool has_window = std::min(call_.before, call_.after) < sample.keys;
    const Split blocks = Split::at_most(
        sample.queries, has_window && sample.keys <= 512 ? kRows / 2 : kRows, kTileRows);
    // A 16-bit gradient is rounded once, after the last tile has added to it.
    const int64_t width = call_.width,
                  staged_heads = dquery.converts() && tiles.parts > 1 ? call_.group() : 0;
    const ScratchBuffer<T> staged(staged_heads, sample.queries, width);
    const auto dquery_of = [&](int64_t i) {
      return staged_heads ? StoredLines<T>{&staged[i * sample.queries * width], width}
                          : head_at(i).by_query(dquery, width);
    };
    for (int64_t t = part; t < tiles.parts || t == part; t += parts) {
      const Range tile = t < tiles.parts ? tiles[t] : Range{0, 0};
      start_tile(head_at(0), tile);
      for (int64_t i = 0; i < call_.group(); ++i) {
        const Head<T> head = head_at(i);
        for (int64_t b = 0; b < blocks.parts; ++b) {
          const Range rows = blocks[b], keys = weighed(head, rows, tile);
          if (keys.size() <= 0 && t > part) continue;
          dquery_.clear(rows.size());
          if (keys.size() > 0)
            run_block(head, rows, tile, keys, &means_[i * sample.queries], dbias);
          dquery_.write(dquery_of(i).from(rows.begin), rows.size(), t > part, T(call_.scale));
        }
      }
      dkey_.write(by_key(head_at(0), call_.dkey, tile), tile.size(), false, T(call_.scale));
      dvalue_.write(by_key(head_at(0), call_.dvalue, tile), tile.size(), false);
    }
    for (int64_t i = 0; i < staged_heads; ++i) {
      const StoredLines<T> target = head_at(i).by_query(dquery, width);
      target.data.write(dquery_of(i).data.wide(), {width, sample.queries, target.line_step, width});
    }
  }

 private:
  static StoredLines<T> by_key(const Head<T>& head, const Tensor* tensor, Range tile) {
    return head.by_key(tensor).from(tile.begin);
  }

  void start_tile(const Head<T>& head, Range tile) {
    scores_.set_columns(by_key(head, call_.key, tile), tile.size(), head.has_few_queries());
    dquery_.set_factor(by_key(head, call_.key, tile), tile.size());
    slopes_.set_columns(by_key(head, call_.value, tile), tile.size());
    dkey_.clear(tile.size()), dvalue_.clear(tile.size());
  }

  // The keys of the tile to which these rows may give any weight, from the start of a panel.
  static Range weighed(const Head<T>& head, Range rows, Range tile) {
    const Range seen = head.seen_by(rows);
    if (seen.begin <= tile.begin && tile.end <= seen.end) return tile;
    const Lines<T> statistics = head.statistics();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (statistics[row][0] <= Head<T>::kHidden) return tile;
    }
    return {std::max(seen.begin - seen.begin % kPanel<T>, tile.begin),
            std::min(seen.end, tile.end)};
  }

  void run_block(const Head<T>& head, Range rows, Range tile, Range keys, const T* means,
                 T* dbias) {
    const StoredLines<T> query = head.by_query(call_.query).from(rows.begin);
    const StoredLines<T> dy = head.by_query(call_.dy).from(rows.begin);
    const Lines<T> weights{blocks_.data(), pitch_}, slopes = weights.from(kRows);
    const Lines<T> statistics = head.statistics();
    const Range within = keys.shifted(-tile.begin);
    scores_.set_rows(query, rows.size(), T(call_.scale));
    dkey_.set_factor(query, rows.size());
    slopes_.set_rows(dy, rows.size());
    dvalue_.set_factor(dy, rows.size());
    scores_.run(within, weights);
    slopes_.run(within, slopes);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      T *const weight = weights[row - rows.begin], *const slope = slopes[row - rows.begin];
      const T top = statistics[row][0], share = 1 / statistics[row][1], mean = means[row];
      head.adjust(row, keys, weight);
      const int64_t size = keys.size();
#pragma GCC unroll 4
      for (int64_t i = 0; i < size; i += kLanes<T>) {
        const Vec<T> value = exp(load(weight + i) - top) * share;
        store(weight + i, value);
        store(slope + i, value * (load(slope + i) - mean));
      }
      // A hidden key has weight here, but its score is a constant.
      if (top <= Head<T>::kHidden) head.hide(row, keys, slope, 0);
      if (dbias) accumulate(head.like_bias(dbias)[row].wide() + keys.begin, slope, keys.size());
    }
    dvalue_.add(weights, within);
    dkey_.add(slopes, within);
    dquery_.add(slopes, rows.size(), within);
  }

  const AttentionCall& call_;
  int64_t columns_, pitch_;
  ScoreProduct<T> scores_, slopes_;  // the slopes are the loss's, along each weight
  RowProduct<T> dquery_;
  ColumnProduct<T> dkey_, dvalue_;
  ScratchBuffer<T> blocks_, means_;  // a row's mean slope, under its weights, is dy . y
};

template <typename T>
void run(const AttentionCall& call, const Workers& all, bool paired) {
  const Samples samples(call);
  const Workers workers = all.for_cost(double(samples.scores) * double(call.heads) *
                                       double(3 * call.width + 2 * call.value_width) / kLanes<T>);
  const int64_t slices = samples.size() * call.key_heads;
  const bool shares_bias =
      call.dbias && slices &&
      ((call.batch > 1 && !call.bias.sample) || (call.key_heads > 1 && !call.bias.head));
  const int64_t group_size = shares_bias ? call.samples * call.key_heads : 1;
  const ScoreItems items(slices / group_size,
                         shares_bias ? call.members : samples.like_largest * call.key_heads,
                         group_size, ceil_div(samples.most_keys, kColumns), true, workers.count());
  const int64_t bias_size = call.dbias ? call.dbias->shape.elements() : 0;
  const PartialSums<T> dquery(Stored<T>(*call.dquery), call.dquery->shape.elements(),
                              items.block_parts, false);
  const PartialSums<T> dbias(call.dbias ? Stored<T>(*call.dbias) : nullptr, bias_size,
                             items.slice_parts);
  for (int64_t part = 0; bias_size && part < items.slice_parts; ++part)
    clear(dbias[part], bias_size * sizeof(T), all);
  if (samples.has_spare_rows) {
    for (int64_t part = 0; part < items.block_parts; ++part)
      clear(dquery.stored(part), call.dquery->shape.elements(), all);
    for (const Tensor* result : {call.dkey, call.dvalue}) clear(result->data, result->bytes(), all);
  }
  workers.for_ranges(items.count(), 1, [&](Range range) {
    Differentiator<T> differentiator(call, samples, paired);
    for (int64_t i = range.begin; i < range.end; ++i) {
      const auto [own, slice_part, block_part] = items[i];
      for (int64_t slice = own.begin; slice < own.end; ++slice) {
        differentiator.run(samples[slice / call.key_heads], slice % call.key_heads, block_part,
                           items.block_parts, dquery.stored(block_part),
                           call.dbias ? dbias[slice_part] : nullptr);
      }
    }
  });
  dquery.add_up(workers), dbias.add_up(workers);
}

Plan plan(const Call& raw, const Context& context) {
  const AttentionCall call(raw, true);
  const auto chosen =
      with_wide_type(call.query->type, [](auto type) { return run<decltype(type)>; });
  const int64_t each = (kRows + kColumns) * (3 * call.width + 2 * call.value_width) +
                       2 * kRows * kColumns + call.group() * call.queries;
  const int64_t slices = call.members * call.samples * call.key_heads;
  const ScoreItems items(slices, slices, 1, ceil_div(call.keys, kColumns), true,
                         context.workers.count());
  const bool paired = multiplies_pairs(call, context);
  const int64_t value_bytes = size_of(call.statistics->type);
  return {paired ? "pairs" : "gemm", [=, &context] { chosen(call, context.workers, paired); }, "",
          checked_product(context.workers.count(), each, value_bytes) +
              (items.block_parts - 1) * call.dquery->shape.elements() * value_bytes};
}

const RegisterOp kTarget("attention_grad", plan);

}  // namespace
}  // namespace jaxops::cpu

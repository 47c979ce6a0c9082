// Attention. A block of queries takes the keys a tile at a time, and scales its sums down whenever
// a tile holds a larger score than those before.
#include "ffi/cpu/ops/attention/items.h"
#include "ffi/cpu/ops/attention/samples.h"
#include "ffi/cpu/runtime/clear.h"
#include "ffi/cpu/vector/math.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kRows = 2 * kBandRows, kColumns = 512;

// A NaN may slip past, but its exponential makes the row's sum NaN.
template <typename T>
T largest_of(const T* row, int64_t size, T so_far) {
  Vec<T> even = splat(so_far), odd = even;
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    even = max(load(row + i), even);
    std::swap(even, odd);
  }
  return max_lanes(max(even, odd))[0];
}

// Gives their sum.
template <typename T>
T exponentiate(T* row, int64_t size, T shift) {
  Vec<T> sum{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    const Vec<T> value = exp(load(row + i) - shift);
    store(row + i, value);
    sum += value;
  }
  return sum_lanes(sum)[0];
}

template <typename T>
class Attender {
  static constexpr T kLowest = -std::numeric_limits<T>::infinity();

 public:
  Attender(const AttentionCall& call, int64_t keys, bool paired)
      : call_(call),
        pitch_(score_pitch<T>(std::min(keys, kColumns))),
        products_({kRows, keys, call.width, paired}),
        sums_({kRows, keys, call.value_width, paired}),
        scores_(kRows, pitch_) {}

  void run(const Sample& sample, int64_t head_index, int64_t part, int64_t parts) {
    const Split blocks = Split::at_most(sample.queries, rows_for(sample), kTileRows);
    if (!sample.queries || !sample.all_keys || part >= blocks.parts) return;
    const Head<T> head(call_, sample, head_index);
    packed_keys_ = 0;
    for (int64_t block = part; block < blocks.parts; block += parts) {
      const Range rows = blocks[block];
      pack(head, head.seen_by({0, sample.queries}).end);
      const Range seen = head.seen_by(rows);
      attend(head, rows, seen);
      const auto sees_none = [](T top) { return top <= Head<T>::kHidden; };
      if (seen.size() < sample.all_keys && std::any_of(top_, top_ + rows.size(), sees_none)) {
        pack(head, sample.all_keys);
        attend(head, rows, {0, sample.all_keys});
      }
      finish(head, rows);
    }
  }

 private:
  // Smaller blocks leave out more of what a window hides.
  int64_t rows_for(const Sample& sample) const {
    const bool has_window = std::min(call_.before, call_.after) < sample.keys;
    return has_window && sample.keys <= 1024 ? sample.keys <= 256 ? kRows / 4 : kRows / 2 : kRows;
  }

  void pack(const Head<T>& head, int64_t keys) {
    if (keys <= packed_keys_) return;
    products_.set_columns(head.by_key(call_.key), keys, head.has_few_queries());
    sums_.set_factor(head.by_key(call_.value), keys, head.has_few_queries());
    packed_keys_ = keys;
  }

  void attend(const Head<T>& head, Range rows, Range keys) {
    std::fill_n(top_, rows.size(), kLowest);
    std::fill_n(total_, rows.size(), T(0));
    sums_.clear(rows.size());
    if (!keys.size()) return;
    products_.set_rows(head.by_query(call_.query).from(rows.begin), rows.size(), T(call_.scale));
    keys.begin -= keys.begin % kPanel<T>;
    const Lines<T> scores{scores_.data(), pitch_};
    const Split tiles = Split::at_most(keys.size(), kColumns, kPanel<T>);
    for (int64_t i = 0; i < tiles.parts; ++i) {
      const Range tile = tiles[i].shifted(keys.begin);
      products_.run(tile, scores);
      // A row's two passes each end in a reduction. A row apart, they overlap.
      for (int64_t r = 0; r <= rows.size(); ++r) {
        if (r < rows.size()) {
          head.adjust(rows.begin + r, tile, scores[r]);
          raise_top(r, largest_of(scores[r], tile.size(), top_[r]));
        }
        if (r == 0) continue;
        const T top = top_[r - 1];
        total_[r - 1] += exponentiate(scores[r - 1], tile.size(), top == kLowest ? 0 : top);
      }
      sums_.add(scores, rows.size(), tile);
    }
  }

  void raise_top(int64_t row, T top) {
    const T before = std::exchange(top_[row], top);
    if (before == kLowest || top == before) return;
    const T factor = exp(splat(before - top))[0];
    sums_.scale(row, factor);
    total_[row] *= factor;
  }

  void finish(const Head<T>& head, Range rows) {
    const Lines<T> statistics = head.statistics().from(rows.begin);
    for (int64_t r = 0; r < rows.size(); ++r) {
      statistics[r][0] = top_[r], statistics[r][1] = total_[r];
      sums_.scale(r, 1 / total_[r]);
    }
    sums_.write(head.by_query(call_.y).from(rows.begin), rows.size(), false);
  }

  const AttentionCall& call_;
  int64_t pitch_, packed_keys_ = 0;
  ScoreProduct<T> products_;
  RowProduct<T> sums_;
  ScratchBuffer<T> scores_;
  T top_[kRows], total_[kRows];
};

template <typename T>
void run(const AttentionCall& call, const Workers& all, bool paired) {
  const Samples samples(call);
  if (samples.has_spare_rows) {
    for (const Tensor* result : {call.y, call.statistics})
      clear(result->data, result->bytes(), all);
  }
  const Workers workers = all.for_cost(double(samples.scores) * double(call.heads) *
                                       double(call.width + call.value_width) / kLanes<T>);
  const ScoreItems items(samples.size() * call.heads, samples.like_largest * call.heads, 1,
                         ceil_div(samples.most_queries, kRows), false, workers.count());
  workers.for_ranges(items.count(), 1, [&](Range range) {
    Attender<T> attender(call, samples.most_keys, paired);
    for (int64_t i = range.begin; i < range.end; ++i) {
      const auto [slices, _, part] = items[i];
      attender.run(samples[slices.begin / call.heads], slices.begin % call.heads, part,
                   items.block_parts);
    }
  });
}

Plan plan(const Call& raw, const Context& context) {
  const AttentionCall call(raw, false);
  const auto chosen =
      with_wide_type(call.query->type, [](auto type) { return run<decltype(type)>; });
  const int64_t each = (kRows + call.keys) * (call.width + call.value_width) + kRows * kColumns;
  const bool paired = multiplies_pairs(call, context);
  return {paired ? "pairs" : "gemm", [=, &context] { chosen(call, context.workers, paired); }, "",
          checked_product(context.workers.count(), each, size_of(call.statistics->type))};
}

const RegisterOp kTarget("attention", plan);

}  // namespace
}  // namespace jaxops::cpu

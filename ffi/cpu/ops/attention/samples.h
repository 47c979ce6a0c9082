// What attention and its gradient share: where each sample lies, and which keys a query sees.
#pragma once

#include "ffi/common/calls/attention.h"
#include "ffi/cpu/ops/attention/products.h"
#include "ffi/cpu/vector/masks.h"

namespace jaxops::cpu {

struct Sample {
  int64_t member, index;
  int64_t first_query, first_key;  // rows, counted across the batch and the members
  int64_t queries, keys;           // real ones; the keys may be followed by hidden ones
  int64_t all_keys;
};

// Read from the lengths, and so only while the call runs.
class Samples {
 public:
  explicit Samples(const AttentionCall& call);

  const Sample& operator[](int64_t index) const { return samples_[index]; }
  int64_t size() const { return int64_t(samples_.size()); }

  int64_t most_queries = 0, most_keys = 0;
  int64_t like_largest = 0;  // all their scores, as a multiple of the largest sample's
  int64_t scores = 0;        // of one head
  bool has_spare_rows = false;

 private:
  std::vector<Sample> samples_;
};

inline bool multiplies_pairs(const AttentionCall& call, const Context& context) {
  return call.query->type == DataType::kBFloat16 && Machine::of(context).multiplies_pairs;
}

// One head of a sample.
template <typename T>
class Head {
 public:
  // A hidden key has this score, as in JAX. It is finite, so a query that sees no key at all
  // weighs them all alike.
  static constexpr T kHidden = T(-0.7 * std::numeric_limits<float>::max());

  Head(const AttentionCall& call, const Sample& sample, int64_t head)
      : call_(call), sample_(sample), head_(head) {}

  StoredLines<T> by_query(Stored<T> data, int64_t width) const {
    return StoredLines<T>{data + head_ * width, call_.heads * width}.from(sample_.first_query);
  }
  StoredLines<T> by_query(const Tensor* tensor) const {
    return by_query(Stored<T>(*tensor), tensor->shape.back());
  }
  StoredLines<T> by_key(const Tensor* tensor) const {
    const int64_t width = tensor->shape.back();
    return StoredLines<T>{Stored<T>(*tensor) + head_ / call_.group() * width,
                          call_.key_heads * width}
        .from(sample_.first_key);
  }
  // Each line is the largest score and the sum of exponentials.
  Lines<T> statistics() const {
    const int64_t slice = sample_.first_query / call_.queries * call_.heads + head_;
    return Lines<T>{call_.statistics->as<T>(), 2}.from(slice * call_.queries +
                                                       sample_.first_query % call_.queries);
  }
  StoredLines<T> like_bias(Stored<T> data) const {
    return {data + call_.bias.offset(sample_.member, sample_.index, head_), call_.bias.query};
  }

  bool has_few_queries() const { return sample_.queries <= kFewQueries; }

  // The keys that the window and the length let any of these queries see.
  Range seen_by(Range queries) const {
    const int64_t begin = std::clamp<int64_t>(queries.begin - call_.before, 0, sample_.keys);
    return {begin, std::clamp<int64_t>(queries.end + call_.after, begin, sample_.keys)};
  }

  // Gives the hidden ones of these keys the value `fill`. `row` starts at the first key.
  void hide(int64_t query, Range keys, T* row, T fill) const {
    if (const auto& mask = call_.mask; mask.tensor) {
      const uint8_t* const seen = mask.tensor->template as<uint8_t>() + query * mask.query +
                                  mask.offset(sample_.member, sample_.index, head_) + keys.begin;
      for_vectors<T>(keys.size(), [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        store(row + i, load_mask<T>(seen + i, lanes) ? load(row + i) : splat(fill));
      });
    }
    const Range seen = seen_by({query, query + 1}).shifted(-keys.begin);
    fill_range(row, {0, std::min(seen.begin, keys.size())}, fill);
    fill_range(row, {std::max<int64_t>(seen.end, 0), keys.size()}, fill);
  }

  // Makes products into scores, and fills the last vector with -inf.
  void adjust(int64_t query, Range keys, T* row) const {
    if (call_.bias.tensor) {
      (like_bias(Stored<T>(*call_.bias.tensor))[query] + keys.begin).visit([&](auto bias) {
        for_vectors<T>(keys.size(), [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
          store(row + i, load(row + i) + read(bias + i, lanes));
        });
      });
    }
    hide(query, keys, row, kHidden);
    fill_range(row, {keys.size(), round_up(keys.size(), kLanes<T>)},
               -std::numeric_limits<T>::infinity());
  }

 private:
  // In whole aligned vectors, which the next pass can load straight from the store buffer.
  static void fill_range(T* row, Range range, T fill) {
    if (range.size() <= 0) return;
    for (int64_t i = range.begin - range.begin % kLanes<T>; i < range.end; i += kLanes<T>) {
      const auto inside = first_lanes<T>(range.end - i) & ~first_lanes<T>(range.begin - i);
      store(row + i, inside ? splat(fill) : load(row + i));
    }
  }

  const AttentionCall& call_;
  const Sample& sample_;
  int64_t head_;
};

}  // namespace jaxops::cpu

// FFI arguments of attention, y = softmax(scale * query key^T + bias) value.
//
//   attention       (*inputs) -> (y, statistics)
//   attention_grad  (dy, *inputs, y, statistics) -> (dquery, dkey, dvalue, [dbias])
//
// The inputs are query, key and value, each (*leading, batch, length, heads, width), and then those
// that an attribute of the same name announces: bias, mask, query_lengths and key_lengths. The
// statistics are each row's largest score and its sum of exponentials, (*leading, batch, heads,
// queries, 2). Their logarithm would be one number, but near 1e9 that would lose the sum.
//
// If `ragged`, the batch is 1, and the lengths cut its rows into samples.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

struct AttentionCall {
  // A bias or a mask, (*leading, batch, heads, queries, keys), with 1 where it is shared.
  struct PerScore {
    const Tensor* tensor = nullptr;
    int64_t member = 0, sample = 0, head = 0, query = 0;  // strides

    int64_t offset(int64_t in_member, int64_t in_sample, int64_t in_head) const {
      return in_member * member + in_sample * sample + in_head * head;
    }
  };

  const Tensor *query, *key, *value, *y, *statistics;
  const Tensor *query_lengths = nullptr, *key_lengths = nullptr;
  const Tensor *dy = nullptr, *dquery = nullptr, *dkey = nullptr, *dvalue = nullptr;
  const Tensor* dbias = nullptr;
  PerScore bias, mask;
  int64_t members, batch, samples, queries, keys, heads, key_heads, width, value_width;
  int64_t before, after;  // query i sees the keys from i - before to i + after
  double scale;
  bool ragged;

  AttentionCall(const Call& call, bool is_gradient) {
    const Attributes& attributes = call.attributes;
    size_t count = 3, next = is_gradient;
    for (const char* name : {"bias", "mask", "query_lengths", "key_lengths"})
      count += attributes.flag(name);
    const bool has_dbias = is_gradient && attributes.flag("bias") && attributes.flag("dbias");
    call.expect_counts(count + 3 * is_gradient, is_gradient ? 3 + has_dbias : 2);
    const auto take = [&] { return &call.operands[next++]; };
    query = take(), key = take(), value = take();
    decode_sizes();
    const Shape& window = attributes.integers("window", 2, -kMaxExtent);
    before = window[0], after = window[1];
    scale = attributes.number("scale"), ragged = attributes.flag("ragged");
    if (attributes.flag("bias")) bias = per_score("bias", *take(), query->type);
    if (attributes.flag("mask")) mask = per_score("mask", *take(), DataType::kBool);
    if (attributes.flag("query_lengths")) query_lengths = take();
    if (attributes.flag("key_lengths")) key_lengths = take();
    check_lengths();

    const DataType wide = size_of(query->type) == 2 ? DataType::kFloat32 : query->type;
    const Shape encoded = leading_.then({batch, queries, heads, value_width});
    y = &(is_gradient ? *take() : call.results[0]).expect("y", query->type, encoded);
    statistics = &(is_gradient ? *take() : call.results[1])
                      .expect("statistics", wide, leading_.then({batch, heads, queries, 2}));
    if (!is_gradient) return;
    dy = &call.operands[0].expect("dy", query->type, encoded);
    dquery = &call.results[0].expect("dquery", query->type, query->shape);
    dkey = &call.results[1].expect("dkey", query->type, key->shape);
    dvalue = &call.results[2].expect("dvalue", query->type, value->shape);
    if (has_dbias) dbias = &call.results[3].expect("dbias", bias.tensor->type, bias.tensor->shape);
  }

  // How many query heads share a key head.
  int64_t group() const { return heads / key_heads; }

 private:
  void decode_sizes() {
    const Shape& shape = query->expect_floats("query", 4).shape;
    leading_ = shape.first(shape.rank() - 4);
    members = leading_.elements(), samples = batch = shape.dim(-4);
    queries = shape.dim(-3), heads = shape.dim(-2), width = shape.dim(-1);
    keys = key->expect_floats("key", 4).shape.dim(-3), key_heads = key->shape.dim(-2);
    value_width = value->expect_floats("value", 4).shape.dim(-1);
    key->expect("key", query->type, leading_.then({batch, keys, key_heads, width}));
    value->expect("value", query->type, leading_.then({batch, keys, key_heads, value_width}));
    require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "query has ", heads,
            " heads, which must be a multiple of key's ", key_heads);
    require(width > 0 && value_width > 0, "a head's width must not be 0");
    require(std::max(queries, keys) <= kMaxExtent, "a length exceeds ", kMaxExtent);
  }

  PerScore per_score(const char* name, const Tensor& tensor, DataType type) const {
    Shape wanted = leading_.then({batch, heads, queries, keys});
    for (int64_t axis = leading_.rank(); axis + 1 < wanted.rank(); ++axis) {
      if (axis < tensor.shape.rank() && tensor.shape[axis] == 1) wanted[axis] = 1;
    }
    tensor.expect_mixed(name, type, wanted);
    const auto span = [&](int64_t axis) {
      return wanted.elements(wanted.rank() + axis, wanted.rank());
    };
    const auto stride = [&](int64_t axis) { return wanted.dim(axis) > 1 ? span(axis + 1) : 0; };
    return {&tensor, span(-4), stride(-4), stride(-3), stride(-2)};
  }

  void check_lengths() {
    if (ragged) {
      require(batch == 1 && query_lengths && key_lengths && query_lengths->shape.rank() > 0 &&
                  !bias.tensor && !mask.tensor,
              "a ragged call needs a batch of 1 and both lengths, and takes no bias or mask");
      samples = query_lengths->shape.dim(-1);
    }
    for (const Tensor* lengths : {query_lengths, key_lengths}) {
      if (lengths) lengths->expect("lengths", DataType::kInt32, leading_.then({samples}));
    }
  }

  Shape leading_;
};

}  // namespace jaxops

// Reads an attention call's lengths.
#include "ffi/cpu/ops/attention/samples.h"

namespace jaxops::cpu {

Samples::Samples(const AttentionCall& call) {
  int64_t largest = 1;
  for (int64_t member = 0; member < call.members; ++member) {
    int64_t used_queries = 0, used_keys = 0;
    for (int64_t index = 0; index < call.samples; ++index) {
      const auto length = [&](const Tensor* lengths, const char* name, int64_t room) -> int64_t {
        const int64_t given = lengths ? lengths->as<int32_t>()[size()] : room;
        require(!call.ragged || (0 <= given && given <= room), "the lengths of ", name,
                " are negative, or exceed its max_size or its capacity");
        return std::clamp<int64_t>(given, 0, room);
      };
      const int64_t queries = length(call.query_lengths, "query", call.queries - used_queries);
      const int64_t keys = length(call.key_lengths, "key", call.keys - used_keys);
      const int64_t slice = call.ragged ? member : size();
      samples_.push_back({member, index, slice * call.queries + used_queries,
                          slice * call.keys + used_keys, queries, keys,
                          call.ragged ? keys : call.keys});
      used_queries += call.ragged * queries, used_keys += call.ragged * keys;
      most_queries = std::max(most_queries, queries);
      most_keys = std::max(most_keys, samples_.back().all_keys);
      largest = std::max(largest, queries * keys);
      scores = std::min(scores + queries * keys, int64_t(1) << 61);
      has_spare_rows |= call.ragged || queries < call.queries || !queries || !call.keys;
    }
  }
  has_spare_rows |= samples_.empty();
  like_largest = ceil_div(scores, largest);
}

}  // namespace jaxops::cpu

// Splits a norm's rows into chunks, checking a ragged batch's sizes, and runs them on the workers.
#include "ffi/cpu/ops/norm/chunks.h"

#include <algorithm>
#include <cstring>

namespace jaxops::cpu::norm {

RowChunks::RowChunks(const NormCall& call) : call_(call) {
  if (call.channels == 0) return;
  // Long enough to dwarf a chunk's partial sums, and short enough to sum in float32.
  const int64_t most = std::clamp<int64_t>(32768 / call.channels, 32, 1024);
  const auto cut = [&](Range rows, const auto& take) {
    const int64_t parts = ceil_div(rows.size(), most);
    for (int64_t i = 0; i < parts; ++i) take(rows.part(i, parts));
  };
  if (call.images == 0 && call.rows == 0) return;
  for (int64_t member = 0; member < call.members; ++member) {
    for (int64_t sample = member * call.samples; sample < (member + 1) * call.samples; ++sample) {
      Range left{sample * call.rows, (sample + 1) * call.rows};
      for (int64_t image = sample * call.images; image < (sample + 1) * call.images; ++image) {
        const int64_t real = call.real_rows ? call.real_rows->as<int32_t>()[image] : call.rows;
        require(0 <= real && real <= left.size(),
                "the images' sizes are negative, exceed max_size, or do not fit capacity=",
                call.rows, "; raise the bound or use fewer images");
        const int64_t owner = call.by_image ? image : member;
        cut({left.begin, left.begin + real}, [&](Range rows) { chunks_.push_back({owner, rows}); });
        left.begin += real;
        if (call.by_image) first_of_owner_.push_back(count());
      }
      cut(left, [&](Range rows) { spare_.push_back(rows); });
    }
    if (!call.by_image) first_of_owner_.push_back(count());
  }
}

void RowChunks::for_each(const Workers& workers, Written written,
                         const std::function<void(int64_t, const RowChunk&)>& body) const {
  const int64_t bytes = call_.channels * size_of(call_.type);
  workers.for_ranges(count() + int64_t(spare_.size()), 1, [&](Range range) {
    for (int64_t i = range.begin; i < std::min(range.end, count()); ++i) body(i, chunks_[i]);
    for (int64_t i = std::max(range.begin, count()); i < range.end; ++i) {
      const Range rows = spare_[i - count()];
      for (const Tensor* tensor : written) {
        if (tensor) std::memset(tensor->as<char>() + rows.begin * bytes, 0, rows.size() * bytes);
      }
    }
  });
}

void RowChunks::for_owners(const Workers& workers,
                           const std::function<void(int64_t, Range)>& merge) const {
  workers.for_cost(2.0 * double(count() * call_.channels))
      .for_ranges(int64_t(first_of_owner_.size()) - 1, 1, [&](Range owners) {
        for (int64_t owner = owners.begin; owner < owners.end; ++owner) {
          merge(owner, {first_of_owner_[owner], first_of_owner_[owner + 1]});
        }
      });
}

}  // namespace jaxops::cpu::norm

// Work division for the norms: chunks of rows that share their statistics or parameters.
#pragma once

#include <functional>
#include <vector>

#include "ffi/common/calls/norm.h"
#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu::norm {

// Neighbouring rows, counted from the tensor's first. Their owner is the member, or the image,
// whose row of the per-channel tensors they share.
struct RowChunk {
  int64_t owner;
  Range real;
};

// The results that have x's shape. Some may be null.
using Written = std::initializer_list<const Tensor*>;

// The split depends on the sizes alone, so sums are the same on any number of workers.
class RowChunks {
 public:
  explicit RowChunks(const NormCall& call);

  int64_t count() const { return int64_t(chunks_.size()); }

  // Runs `body(index, chunk)` on every chunk, and zeroes the spare rows of `written`.
  void for_each(const Workers& workers, Written written,
                const std::function<void(int64_t, const RowChunk&)>& body) const;

  // Runs `merge(owner, the indices of its chunks)` on every owner.
  void for_owners(const Workers& workers, const std::function<void(int64_t, Range)>& merge) const;

 private:
  const NormCall& call_;
  std::vector<RowChunk> chunks_;
  std::vector<int64_t> first_of_owner_{0};
  std::vector<Range> spare_;
};

// The workers for a pass that costs as much as reading or writing this many whole tensors.
inline Workers workers_for(const NormCall& call, const Workers& workers, int tensors) {
  return workers.for_cost(0.4 * tensors * double(call.x->shape.elements()));
}

}  // namespace jaxops::cpu::norm

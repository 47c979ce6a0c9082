// Deterministic parallel reduction: a sum is made in a fixed number of parts, which are added in
// order, so every run gives the same bits.
#pragma once

#include <algorithm>

#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/runtime/workers.h"
#include "ffi/cpu/vector/simd.h"
#include "ffi/cpu/vector/stored.h"

namespace jaxops::cpu {

// How many parts to split `rows` into when the result is already split into `blocks`. Each part
// needs its own copy of the result, so there are only as many as keep the workers busy, and more
// only if each still gets `min_rows`.
inline int64_t count_parts(int64_t rows, int64_t min_rows, int64_t blocks, int64_t workers) {
  int64_t parts = std::clamp<int64_t>(rows / min_rows, 1, ceil_div(8 * workers, blocks));
  const auto uneven = [&] { return !is_balanced(blocks * parts, workers); };
  if (blocks * parts >= workers && uneven()) parts = std::max<int64_t>(parts - parts % workers, 1);
  while (parts < rows && uneven()) ++parts;
  return parts;
}

template <typename T>
class PartialSums {
 public:
  // A 16-bit result is rounded once, in `add_up`. But if it is one part, whose values do not build
  // up, it can be written where it lies, through `stored`.
  PartialSums(Stored<T> result, int64_t size, int64_t parts, bool builds_up = true)
      : result_(result),
        size_(size),
        parts_(parts),
        in_place_(!result.converts() || (parts == 1 && !builds_up)),
        others_(parts - in_place_, pitch()) {}

  // Each part must be written in full. The first is the result itself, if it can be.
  Stored<T> stored(int64_t part) const {
    return part == 0 && in_place_ ? result_ : others_.data() + (part - in_place_) * pitch();
  }
  T* operator[](int64_t part) const { return stored(part).wide(); }

  void add_up(const Workers& workers) const {
    if (parts_ == 1 && in_place_) return;
    workers.for_cost(0.3 * double(size_ * parts_)).for_ranges(size_, 1024, [&](Range range) {
      T* const total = (*this)[0] + range.begin;
      if (parts_ > kFewParts) {
        add_up_wide(range);
      } else {
        for (int64_t part = 1; part < parts_; ++part)
          accumulate(total, (*this)[part] + range.begin, range.size());
      }
      if (!in_place_) (result_ + range.begin).write(total, {range.size()});
    });
  }

 private:
  static constexpr int64_t kFewParts = 16;

  // In float32, the error would grow with the number of parts.
  void add_up_wide(Range range) const {
    constexpr int64_t kAtOnce = 256;
    for (int64_t first = range.begin; first < range.end; first += kAtOnce) {
      const int64_t size = std::min(kAtOnce, range.end - first);
      double totals[kAtOnce] = {};
      for (int64_t part = 0; part < parts_; ++part) {
        const T* const terms = (*this)[part] + first;
        for (int64_t i = 0; i < size; ++i) totals[i] += terms[i];
      }
      std::copy_n(totals, size, (*this)[0] + first);
    }
  }

  int64_t pitch() const { return round_up(size_, 32); }  // parts share no cache line

  Stored<T> result_;
  int64_t size_, parts_;
  bool in_place_;
  ScratchBuffer<T> others_;
};

}  // namespace jaxops::cpu

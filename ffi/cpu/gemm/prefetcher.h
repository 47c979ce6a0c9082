// Software prefetching: a queue of memory that a kernel will need next, fetched a few cache lines
// at a time while it computes. The hardware prefetcher follows only loads in progress, so without
// this a kernel that alternates between gathering and multiplying never overlaps the two.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ffi/common/arithmetic.h"
#include "ffi/cpu/machine.h"

namespace jaxops::cpu {

class Prefetcher {
 public:
  void clear() { next_ = count_ = 0, at_ = end_ = 0, lines_ = 0; }

  bool empty() const { return count_ == 0; }
  bool full() const { return count_ == int(regions_.size()); }

  // Queues `rows` rows of `size` values, `pitch` apart. If the queue is full, they are dropped.
  template <typename T>
  void add(const T* first, int64_t size, int64_t rows = 1, int64_t pitch = 0) {
    add(Stored<T>(first), size, rows, pitch);
  }
  template <typename T>
  void add(Stored<T> first, int64_t size, int64_t rows = 1, int64_t pitch = 0) {
    if (size <= 0 || rows <= 0 || full()) return;
    if (pitch == size) size *= std::exchange(rows, 1);
    const uintptr_t bytes = first.value_bytes();
    regions_[count_++] = {uintptr_t(first.data()), size * bytes, pitch * bytes, rows};
    lines_ += rows * ceil_div(size * bytes, kLine);
  }

  // Sets the rate so that the queue empties a little before this many multiply-adds are done.
  void pace(int64_t products) {
    rate_ = 1.2f * float(lines_) / float(std::max<int64_t>(products, 1));
  }
  // The cache lines to fetch during this many multiply-adds. It is capped, since a burst of more
  // misses than the CPU can track would stall it.
  int64_t share(int64_t products, int64_t most = 32) const {
    return int64_t(std::min(rate_ * float(products), float(most - 1))) + 1;
  }

  // Calls `use(address)` for the next few lines.
  template <typename Use>
  JAXOPS_INLINE void take(int64_t lines, Use&& use) {
    while (lines > 0 && (at_ < end_ || start_row())) {
      uintptr_t at = at_;
      const uintptr_t end = std::min<uintptr_t>(end_, at + lines * kLine);
      for (; at < end; at += kLine, --lines) use(reinterpret_cast<const char*>(at));
      at_ = at;
    }
  }
  JAXOPS_INLINE void fetch(int64_t lines) {
    take(lines, [](const char* line) JAXOPS_LAMBDA { prefetch(line); });
  }

 private:
  static constexpr uintptr_t kLine = kCacheLine;

  struct Region {
    uintptr_t first, bytes, pitch;
    int64_t rows;
  };

  JAXOPS_INLINE bool start_row() {
    if (next_ == count_) return false;
    Region& region = regions_[next_];
    at_ = region.first & -kLine;
    end_ = region.first + region.bytes;
    region.first += region.pitch;
    next_ += --region.rows == 0;
    return true;
  }

  uintptr_t at_ = 0, end_ = 0;
  int64_t lines_ = 0;
  float rate_ = 0;
  int next_ = 0, count_ = 0;
  std::array<Region, 128> regions_;
};

}  // namespace jaxops::cpu

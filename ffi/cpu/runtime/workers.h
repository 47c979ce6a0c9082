// Parallel loops over work items.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>

#include "ffi/cpu/runtime/partition.h"

namespace jaxops::cpu {

class Workers {
 public:
  using Item = std::function<void(int64_t)>;
  // Runs the items on up to so many threads, and at least two.
  using Loop = std::function<void(int64_t items, int64_t threads, const Item&)>;

  // One worker: the calling thread.
  Workers() = default;
  // Work is divided for `count` workers; tests make that more than the pool's `threads`.
  Workers(int64_t count, int64_t threads, const Loop* loop)
      : count_(count), threads_(threads), loop_(loop) {}

  int64_t count() const { return count_; }

  // The workers worth waking for about this many cycles of work.
  Workers for_cost(double cycles) const {
    constexpr double kCyclesPerWorker = 15e3;
    const int64_t count = int64_t(std::clamp(cycles / kCyclesPerWorker, 1.0, double(count_)));
    Workers fewer(count, std::min(threads_, count), loop_);
    fewer.cycles_ = cycles;
    return fewer;
  }

  // Runs `item(i)` for each i below `items`, and rethrows the first exception. A thread tends to
  // take the same part of the range in every loop, but a result must depend only on `i`.
  void for_each(int64_t items, const Item& item) const {
    if (items > 1 && threads_ > 1) return (*loop_)(items, std::min(items, threads_), item);
    for (int64_t i = 0; i < items; ++i) item(i);
  }

  // The number of pieces, a few for each worker, that balances `size` units of equal cost.
  int64_t pieces(int64_t size) const { return std::min(size, count_ == 1 ? 1 : 8 * count_); }

  // Runs `piece(range)` over ranges that cover [0, size), cut at multiples of `multiple`.
  template <typename Piece>
  void for_ranges(int64_t size, int64_t multiple, Piece&& piece) const {
    const int64_t parts = pieces(ceil_div(size, multiple));
    for_each(parts, [&](int64_t i) { piece(Range{0, size}.part(i, parts, multiple)); });
  }

  // The workers that each of `members` independent problems gets. A member is divided only if it is
  // large enough, and there are too few of them to keep all workers busy.
  Workers per_member(int64_t members) const {
    if (members % count_ == 0 || members >= 4 * count_) return Workers();
    const Workers share(std::min(count_, ceil_div(4 * count_, members)), threads_, loop_);
    return share.for_cost(cycles_ / double(members));
  }

  // Runs `member(i, workers)` for all members side by side, with the workers of `per_member`.
  template <typename Member>
  void for_members(int64_t members, Member&& member) const {
    const Workers inner = per_member(members);
    if (members == 1) return member(0, inner);
    for_ranges(members, 1, [&](Range range) {
      for (int64_t i = range.begin; i < range.end; ++i) member(i, inner);
    });
  }

 private:
  int64_t count_ = 1, threads_ = 1;
  double cycles_ = std::numeric_limits<double>::infinity();  // of the whole job, if known
  const Loop* loop_ = nullptr;
};

}  // namespace jaxops::cpu

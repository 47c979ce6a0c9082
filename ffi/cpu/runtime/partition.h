// Cuts ranges of work into parts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "ffi/common/arithmetic.h"

namespace jaxops::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }

  // Part `index` of `parts` nearly equal ones, cut at multiples of `multiple` from the start.
  Range part(int64_t index, int64_t parts, int64_t multiple = 1) const {
    const int64_t units = ceil_div(size(), multiple);
    const auto cut = [&](int64_t i) {
      return std::min(end, begin + (units / parts * i + std::min(i, units % parts)) * multiple);
    };
    return {cut(index), cut(index + 1)};
  }
};

// Whether items of equal cost keep the workers busy for nearly all of the time.
constexpr bool is_balanced(int64_t items, int64_t workers) {
  return 15 * round_up(items, workers) <= 16 * items;
}

// [0, size) in nearly equal parts, cut at multiples of `multiple`.
struct Split {
  int64_t size, parts, multiple;

  static Split at_most(int64_t size, int64_t limit, int64_t multiple = 1) {
    const int64_t units = std::max<int64_t>(limit / multiple, 1);
    return {size, std::max<int64_t>(ceil_div(ceil_div(size, multiple), units), 1), multiple};
  }
  Range operator[](int64_t part) const {
    return parts == 1 ? Range{0, size} : Range{0, size}.part(part, parts, multiple);
  }
  int64_t largest() const { return (*this)[0].size(); }

  // Adds parts, as far as it can, until `others * parts` items keep all workers equally busy.
  void balance(int64_t others, int64_t workers) {
    while (parts < ceil_div(size, multiple) && !is_balanced(others * parts, workers)) ++parts;
  }
};

// Unravels a flat index, starting with its fastest axis.
struct FlatIndex {
  int64_t rest;

  int64_t next_coordinate(int64_t count) { return std::exchange(rest, rest / count) % count; }
};

}  // namespace jaxops::cpu

// A parallel memset to zero.
#pragma once

#include <cstring>

#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu {

inline void clear(void* data, int64_t bytes, const Workers& workers) {
  workers.for_cost(double(bytes) / 8).for_ranges(bytes, 4096, [&](Range range) {
    std::memset(static_cast<char*>(data) + range.begin, 0, range.size());
  });
}

}  // namespace jaxops::cpu

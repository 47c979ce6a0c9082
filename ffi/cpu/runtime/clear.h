// A parallel memset to zero.
#pragma once

#include <cstring>

#include "ffi/cpu/runtime/workers.h"
#include "ffi/cpu/vector/stored.h"

namespace jaxops::cpu {

inline void clear(void* data, int64_t bytes, const Workers& workers) {
  workers.for_cost(double(bytes) / 8).for_ranges(bytes, 4096, [&](Range range) {
    std::memset(static_cast<char*>(data) + range.begin, 0, range.size());
  });
}

template <typename T>
void clear(Stored<T> data, int64_t values, const Workers& workers) {
  clear(data.data(), values * data.value_bytes(), workers);
}

}  // namespace jaxops::cpu

// The sizes of a core's caches.
#pragma once

#include <cstdint>

namespace jaxops::cpu {

// The bytes of data at each level.
struct Caches {
  int64_t l1 = 0, l2 = 0, l3 = 0;
};

// What the system reports, and a modest size for each level that it does not.
Caches detect_caches();

}  // namespace jaxops::cpu

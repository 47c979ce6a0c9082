// The sizes of a core's L1, L2 and L3 data caches.
#pragma once

#include <cstdint>

namespace jaxops::cpu {

// In bytes.
struct Caches {
  int64_t l1 = 0, l2 = 0, l3 = 0;
};

// What the system reports, and a modest size for each level that it does not.
Caches detect_caches();

}  // namespace jaxops::cpu

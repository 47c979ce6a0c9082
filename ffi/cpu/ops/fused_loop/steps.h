// Runs one pass of a fused loop on a tile of values that is in L1.
#pragma once

#include "ffi/cpu/ops/fused_loop/schedule.h"
#include "ffi/cpu/vector/simd.h"
#include "ffi/cpu/vector/stored.h"

namespace jaxops::cpu {

// The values that a chain holds in registers.
inline constexpr int64_t kChainValues = 8 * kLanes<float>;

// Prefetches the next tile of each whole array, a little with each block of arithmetic. Most passes
// touch no new memory, so otherwise the two would not overlap.
struct TilePrefetcher {
  std::vector<const float*> arrays;
  std::vector<const uint16_t*> narrow_arrays;
  int64_t per_block = 0, wanted = 0, done = 0, size = 0;  // in values of each array

  void start(int64_t tile_size, int64_t passes) {
    arrays.clear(), narrow_arrays.clear();
    per_block = ceil_div(kChainValues, std::max<int64_t>(passes, 1));
    wanted = done = 0, size = tile_size;
  }

  void add(Stored<float> array) {
    array.converts() ? narrow_arrays.push_back(static_cast<const uint16_t*>(array.data()))
                     : arrays.push_back(array.wide());
  }

  JAXOPS_INLINE void advance() {
    wanted = std::min(wanted + per_block, size);
    for (; done < wanted; done += 64 / sizeof(float)) {
      for (const float* array : arrays) prefetch(array, done);
      if (done % (64 / sizeof(uint16_t))) continue;
      for (const uint16_t* array : narrow_arrays) prefetch(array, done);
    }
  }
};

struct TileShape {
  int64_t rows, columns, pitch;
};

// May write up to a vector too far.
inline void fill(float* to, float value, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<float>) store(to + i, splat(value));
}

// Reads and writes whole vectors, past the tile's end if need be.
void run_pass(const TilePass& pass, float* const* places, const TileShape& tile,
              TilePrefetcher& prefetcher);

float sum_of(const float* values, int64_t size);

}  // namespace jaxops::cpu

// The CPU model: its registers, its caches, and the cost of each kind of work. Tile sizes, block
// sizes and the planner's choices are derived from it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

#if JAXOPS_NEON
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif
inline constexpr int64_t kCacheLine = 64;

// The tile of sums that a product holds in registers. It takes three quarters of them, and leaves
// the rest to the operands.
inline constexpr int kTileVectors = kRegisters / 8, kTileRows = kRegisters * 3 / 4 / kTileVectors;

// The kinds of work that estimates count, with the cycles that one takes on AVX-512 and on AVX2.
// `python -m benchmarks.fit_costs` measures them; these are a Zen 4's. NEON and the portable
// kernels borrow AVX2's.
// clang-format off
#define JAXOPS_COSTS(X) \
  X(MemoryLine, 6.16, 7.85)         /* a cache line of an operand or a result */ \
  X(Pass, 6000, 16000)              /* setting up one sub-convolution */ \
  X(FarVector, 0.97, 1.06)          /* a vector read again from beyond L2 */ \
  X(MultiplyAdd, 1.09, 0.626)       /* on a vector, in a product's tile */ \
  X(ThinStep, 0.0055, 0.323)        /* more for one in a tile that is one vector wide */ \
  X(StoreSum, 3.57, 1.46)           /* a vector of a tile's sums */ \
  X(Product, 120, 120)              /* starting a product of two blocks */ \
  X(Locate, 5.87, 7)                /* a pointer to a pixel's tap */ \
  X(Run, 44, 84)                    /* locating one tap for a run of pixels */ \
  X(Copy, 7.17, 4.17)               /* a vector, within the cache */ \
  X(Pack, 3.33, 5.58)               /* a vector of the kernel */ \
  X(PackTransposed, 6.19, 3.08) \
  X(Scatter, 4.33, 1.66)            /* col2im: a vector added to the result */ \
  X(ScatterLine, 14, 14) \
  X(Transform, 8.32, 4.47)          /* Winograd: a vector at one point of a tile */ \
  X(TransformTile, 0, 44)           /* finding that point's pixel */ \
  X(TransformKernel, 7.69, 5.54) \
  X(DepthwiseTap, 1.62, 0.899)      /* a vector of channels */ \
  X(DepthwiseLoad, 0.323, 0.784) \
  X(DepthwiseStretch, 290, 180) \
  X(DepthwiseLine, 190, 580) \
  X(PlaneMultiplyAdd, 0.924, 0.657) \
  X(PlaneLoad, 1.26, 0.557)         /* an unaligned vector of a plane */ \
  X(PlanePixel, 7.85, 5.02)         /* transposing a vector of one pixel's channels */ \
  X(PlaneValue, 3.37, 3.77)         /* moving a single value */ \
  X(PlaneLine, 17, 22) \
  X(PlaneSum, 4.27, 2.4)            /* a vector of sums, loaded and stored */ \
  X(PlaneTotal, 8.24, 6.61)         /* adding up such a vector's lanes */ \
  X(PlaneBlock, 1000, 1300) \
  X(FilterSweep, 7.64, 6.89)        /* starting down a column of taps */ \
  X(OnednnMultiplyAdd, 1.05, 0.632) \
  X(OnednnPair, 1.13, 0.7)          /* a multiply-add of two bfloat16 values in each lane */ \
  X(OnednnGradient, 0.046, 0.182)   /* more for either, in a kernel gradient or a strided input gradient */ \
  X(OnednnReorder, 0.357, 1.09)     /* a value of the kernel */ \
  X(OnednnLine, 1.77, 1.39)         /* a vector of the kernel, read again for each line of pixels */ \
  X(OnednnSum, 2.79, 2.38)          /* a vector of a pixel's sums */ \
  X(OnednnSlice, 82000, 100000) \
  X(Transpose, 2.5, 2.5)            /* XLA transposing a value, allowing that about half cancel */
// clang-format on

enum class Cost {
#define JAXOPS_COST_NAME(name, ...) k##name,
  JAXOPS_COSTS(JAXOPS_COST_NAME)
#undef JAXOPS_COST_NAME
      kCount
};

// How much there is of each kind.
class Work {
 public:
  void add(Cost kind, double count) { counts_[int(kind)] += count; }
  void add(const Work& other, double times = 1) {
    for (int i = 0; i < int(Cost::kCount); ++i) counts_[i] += times * other.counts_[i];
  }
  double operator[](int kind) const { return counts_[kind]; }

 private:
  std::array<double, int(Cost::kCount)> counts_{};
};

struct Machine {
  Caches caches;
  // Relative to the CPU on which the costs were fitted. The second is 0 without bfloat16
  // arithmetic.
  double multiply_add_speed, bfloat16_speed;
  // Whether our microkernels take bfloat16 values two to a lane.
  bool multiplies_pairs = false;

  // This CPU, with the cache sizes and the kernel that a test has put in the context, if any.
  static Machine of(const Context& context);

  // The working set that a core can afford: its L2, and a little of the L3, into which that spills
  // cheaply.
  int64_t cache_budget_bytes() const { return caches.l2 + std::min(caches.l3 / 64, caches.l2); }

  // Whether one step of the microkernel takes longer than a load from L2.
  bool hides_l2_latency() const { return kVectorBytes == 64 && multiply_add_speed == 1; }

  double cycles(const Work& work) const;
  // The counts by name, scaled to the CPU on which the costs were fitted.
  std::vector<std::pair<const char*, double>> itemise(const Work& work) const;
};

}  // namespace jaxops::cpu

// Integer division and rounding, for host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAXOPS_HOST_DEVICE __host__ __device__
#else
#define JAXOPS_HOST_DEVICE
#endif

namespace jaxops {

// The divisor is positive; the dividend may have either sign.
JAXOPS_HOST_DEVICE constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
JAXOPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0); }
JAXOPS_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
JAXOPS_HOST_DEVICE constexpr int64_t not_negative(int64_t a) { return a > 0 ? a : 0; }

}  // namespace jaxops

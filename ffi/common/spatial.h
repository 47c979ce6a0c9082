// Sizes and positions along the three spatial axes: depth, height and width.
#pragma once

#include <array>
#include <cstdint>

namespace jaxops {

// With fewer than three spatial axes, the first ones have size 1.
using Spatial = std::array<int64_t, 3>;

constexpr int64_t volume(const Spatial& size) { return size[0] * size[1] * size[2]; }

// The first axis that images of `rank` spatial axes have.
constexpr int first_axis(int64_t rank) { return int(3 - rank); }

}  // namespace jaxops

// The offset and size of each image in an op's input and output. A ragged batch's list is made on
// the device, in one launch, so sizes never travel to the host.
#pragma once

#include "ffi/common/ragged.h"
#include "ffi/cuda/device/kernel.cuh"

namespace jaxops::cuda {

// The last i below `count` for which `holds(i)`. It must hold for 0, and never again once it fails.
template <typename Holds>
JAXOPS_DEVICE int64_t last_where(int64_t count, Holds holds) {
  int64_t found = 0;
  while (count - found > 1) {
    const int64_t middle = (found + count) / 2;
    if (holds(middle)) {
      found = middle;
    } else {
      count = middle;
    }
  }
  return found;
}

// Depth, height and width.
struct Position {
  int32_t along[3];

  JAXOPS_DEVICE int32_t operator[](int axis) const { return along[axis]; }
};

// Where an image lies among its member's rows.
struct alignas(16) Place {
  int32_t start, size[3];

  // An empty image's other sides may be of any size.
  JAXOPS_DEVICE int32_t pixels() const {
    return int32_t(uint32_t(size[0]) * uint32_t(size[1]) * uint32_t(size[2]));
  }
  JAXOPS_DEVICE Position position(uint32_t pixel) const {
    const uint32_t line = pixel / size[2], plane = line / size[1];
    return {{int32_t(plane), int32_t(line - plane * size[1]), int32_t(pixel - line * size[2])}};
  }
};

// The images in one tensor. In a dense batch, each is a member of its own.
struct Side {
  // (members, images + 1), where the last stands for the spare rows. Null if the batch is dense.
  const Place* places;
  Place uniform;
  int64_t images, capacity;  // of each member

  JAXOPS_HOST_DEVICE int64_t entries() const { return places ? images + 1 : images; }
  JAXOPS_DEVICE Place place(int64_t member, int64_t image) const {
    return places ? places[member * (images + 1) + image] : uniform;
  }
  JAXOPS_DEVICE int32_t real_rows(int64_t member) const { return place(member, images).start; }

  // The last entry for which `reached(entry, its start)`, which must hold for the first.
  template <typename Reached>
  JAXOPS_DEVICE int64_t search(int64_t member, Reached reached) const {
    return last_where(entries(), [&](int64_t i) { return reached(i, place(member, i).start); });
  }
};

// What a call says about its images, dense or ragged.
struct Batch {
  int64_t members, input_capacity, output_capacity;
  bool ragged = true, windowed = false;
  Place dense_input = {}, dense_output = {};
  RaggedSizes input = {}, output = {};  // if `windowed`, the axes give the output's sizes
  WindowAxis axes[3] = {};

  static Batch dense(int64_t images, const Spatial& input, const Spatial& output);
  static Batch of(const RaggedWindow& window);
  static Batch of(const RaggedShape& input, const RaggedSizes& input_sizes,
                  const RaggedShape& output, const RaggedSizes& output_sizes);
  // Each output image is one pixel.
  static Batch to_points(const RaggedShape& input, const RaggedSizes& sizes,
                         int64_t output_capacity);

  int64_t workspace_bytes() const;
};

// A member whose sizes break a bound has only empty images, so all its rows are spare.
struct Images {
  Side input, output;
  int64_t members;
  const int32_t* broken;  // (members,); null if the batch is dense

  Images(const Device& device, const Batch& batch);

  const Side& source(bool transposed) const { return transposed ? output : input; }
  const Side& target(bool transposed) const { return transposed ? input : output; }

  // What a result's spare rows hold.
  JAXOPS_DEVICE float filler(int64_t member) const { return broken && broken[member] ? NAN : 0; }
};

// A block of kThreads adds up `count(i)` for i below `size`, and calls `keep(i, the sum before i,
// the whole sum)` for each. It returns the whole sum, and takes kThreads sums of shared memory.
template <typename Total, typename Count, typename Keep>
JAXOPS_DEVICE Total running_totals(int64_t size, Count count, Keep keep) {
  const int64_t run = ceil_div(size, kThreads);
  const int64_t begin = threadIdx.x * run, end = smaller(begin + run, size);
  Total* totals = shared_memory<Total>();
  Total sum = {};
  for (int64_t i = begin; i < end; ++i) sum = sum + count(i);
  for (unsigned reach = 1; reach <= kThreads; reach *= 2) {
    totals[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= reach) sum = sum + totals[threadIdx.x - reach];
    __syncthreads();
  }
  const Total whole = totals[kThreads - 1];
  sum = threadIdx.x ? totals[threadIdx.x - 1] : Total{};
  for (int64_t i = begin; i < end; ++i) {
    keep(i, sum, whole);
    sum = sum + count(i);
  }
  return whole;
}

}  // namespace jaxops::cuda

// Divides a batch's input or output pixels among thread blocks. A block takes a chunk of one
// image's rows, and a tile of channels, so the work is even however the sizes differ.
//
// An image's chunks are numbered from start / rows_in_chunk + image, which leaves room for all of
// those before it. So they need no table, and at most one number for each image goes unused.
#pragma once

#include "ffi/cuda/batch/images.cuh"
#include "ffi/cuda/device/column_block.cuh"

namespace jaxops::cuda {

// A tensor's channels, as threads take them: `lanes` each, in one access if `packed`.
struct Channels {
  int64_t count;
  int lanes;
  bool packed;

  template <typename... Pointers>
  static Channels of(int64_t count, DataType type, Pointers... pointers) {
    return {count, int(pack_size(type)), count % pack_size(type) == 0 && aligned(pointers...)};
  }
};

// The shapes alone decide it, so sums have the same order on every GPU.
struct Chunking {
  Channels channels;
  int columns, rows;
  int64_t tiles, in_member, blocks;

  Chunking(const Batch& batch, bool of_input, Channels channels, int least_rows_for_thread = 1)
      : channels(channels),
        columns(power_of_two_for(ceil_div(channels.count, channels.lanes), kWarp)),
        tiles(ceil_div(channels.count, columns * channels.lanes)) {
    const int64_t capacity = of_input ? batch.input_capacity : batch.output_capacity;
    const int slices = kThreads / columns;
    const int64_t each =
        checked_product(batch.members, capacity, tiles) / slices / kBlocksToFillGpu;
    rows = slices * int(smaller<int64_t>(each + least_rows_for_thread, 16));
    in_member = batch.ragged ? capacity / rows + batch.input.images + 1 : ceil_div(capacity, rows);
    blocks = checked_product(batch.members, in_member, tiles);
  }
};

// One thread's share of a chunk.
template <int N>
struct Chunk {
  int64_t member, image, number;  // the number counts across members
  Place place;
  int64_t begin, end;      // the block's pixels in the image
  int64_t channel, first;  // this thread's channel, and its offset in the image's first pixel
  int64_t pitch;
  Lanes<N> lanes;
  ColumnBlock block;
  bool spare;
  float filler;

  JAXOPS_DEVICE bool is_idle() const { return begin >= end || spare; }

  // Runs `body(pixel in the image, offset in the tensor)`.
  template <typename Body>
  JAXOPS_DEVICE void for_pixels(Body body) const {
    for (int64_t pixel = begin + block.slice; pixel < end && lanes.count > 0;
         pixel += block.slices) {
      body(int32_t(pixel), first + pixel * pitch);
    }
  }

  // Fills the chunk if it is spare. Returns whether this thread has more to do.
  template <typename T>
  JAXOPS_DEVICE bool has_work_in(T* target) const {
    if (spare) {
      for_pixels(
          [&](int32_t, int64_t at) { lanes.write(target + at, Pack<float, N>::of(filler)); });
    }
    return !is_idle() && lanes.count > 0;
  }

  // The same image and channel on the other side.
  JAXOPS_DEVICE int64_t first_in(const Side& other) const {
    return (member * other.capacity + other.place(member, image).start) * pitch + channel;
  }
};

struct Chunks : Chunking {
  Images images;
  Side side, other;

  Chunks(const Chunking& chunking, const Images& images, bool of_input)
      : Chunking(chunking),
        images(images),
        side(images.target(of_input)),
        other(images.source(of_input)) {}

  JAXOPS_DEVICE int64_t first_number(int64_t image, int32_t start) const {
    return start / rows + image;
  }

  template <int N>
  JAXOPS_DEVICE Chunk<N> mine() const {
    const ColumnBlock block(columns);
    int64_t member = blockIdx.x;
    const int64_t channel = (peel(member, tiles) * columns + block.column) * N;
    const int64_t number = member, within = peel(member, in_member);
    const int64_t image = side.search(
        member, [&](int64_t i, int32_t start) { return first_number(i, start) <= within; });
    const Place place = side.place(member, image);
    const int64_t begin = (within - first_number(image, place.start)) * rows;
    return {member,
            image,
            number,
            place,
            begin,
            smaller<int64_t>(begin + rows, place.pixels()),
            channel,
            (member * side.capacity + place.start) * channels.count + channel,
            channels.count,
            {int(smaller<int64_t>(channels.count - channel, N)), channels.packed},
            block,
            image == side.images,
            images.filler(member)};
  }
};

}  // namespace jaxops::cuda

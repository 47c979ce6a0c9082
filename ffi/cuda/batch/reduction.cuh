// Reduces each image to one pixel, in two launches: a result for each chunk, and then for each
// image. There are no atomics, so results repeat exactly.
#pragma once

#include "ffi/common/image_map.h"
#include "ffi/cuda/batch/chunks.cuh"

namespace jaxops::cuda {

inline constexpr int kLeastRowsToReduce = 4;

// Each chunk's results: (chunks, kCount, channels).
template <typename W, int kCount>
struct Partials {
  W* values;

  static int64_t size(const Chunking& chunking) {
    return chunking.tiles ? chunking.blocks / chunking.tiles * kCount * chunking.channels.count : 0;
  }
  Partials(const Device& device, const Chunking& chunking)
      : values(device.allocate<W>(size(chunking))) {}

  // Every thread of the block calls this, with its own part of result `which`.
  template <int N, typename Combine = Sum>
  JAXOPS_DEVICE void keep(const Chunk<N>& chunk, int which, const Pack<W, N>& part,
                          Combine combine = {}) const {
    const Pack<W, N> whole = chunk.block.reduce(part, combine);
    if (chunk.block.slice > 0 || chunk.lanes.count <= 0) return;
    chunk.lanes.write(values + (chunk.number * kCount + which) * chunk.pitch + chunk.channel,
                      whole);
  }
};

// Where an image's results go. A type of the same form may work on them first.
template <typename T, int kCount>
struct Results {
  T* tensors[kCount];

  template <typename W>
  JAXOPS_DEVICE Pack<W, kCount> finish(const Pack<W, kCount>& totals, int64_t /*at*/,
                                       int32_t /*pixels*/) const {
    return totals;
  }
};

// A block for each image and warp's width of channels.
template <typename Combine, typename W, int kCount, typename Finish>
__global__ void __launch_bounds__(kThreads, 1)
    combine_chunks(const Chunks chunks, const Partials<W, kCount> partials, const Finish results) {
  using Totals = Pack<W, kCount>;
  const ColumnBlock block(kWarp);
  const int64_t channels = chunks.channels.count;
  int64_t member = blockIdx.x;
  const int64_t channel = peel(member, ceil_div(channels, kWarp)) * kWarp + block.column;
  const int64_t image = peel(member, chunks.side.entries());
  const bool spare = image == chunks.side.images;
  const Place from = chunks.side.place(member, image), to = chunks.other.place(member, image);
  const int64_t first = member * chunks.in_member + chunks.first_number(image, from.start);
  const int64_t count = spare || channel >= channels ? 0 : ceil_div(from.pixels(), chunks.rows);

  Totals totals = Totals::of(Combine::kIdentity);
  // In runs, which keeps a long sum's rounding error small.
  for (int64_t i = block.slice; i < count;) {
    Totals run = Totals::of(Combine::kIdentity);
    for (int left = 64; left > 0 && i < count; --left, i += block.slices) {
#pragma unroll
      for (int which = 0; which < kCount; ++which) {
        run[which] = Combine()(
            run[which], partials.values[((first + i) * kCount + which) * channels + channel]);
      }
    }
    totals = map_lanes(totals, run, Combine());
  }
  totals = block.reduce(totals, Combine());

  for (int64_t row = block.slice; row < to.pixels() && channel < channels; row += block.slices) {
    const int64_t at = (member * chunks.other.capacity + to.start + row) * channels + channel;
    const Totals values = spare ? Totals::of(chunks.images.filler(member))
                                : results.finish(totals, at, from.pixels());
#pragma unroll
    for (int which = 0; which < kCount; ++which) results.tensors[which][at] = values[which];
  }
}

// The images on the chunks' other side have at most one pixel.
template <typename Combine = Sum, typename W, int kCount, typename Finish>
void finish_reduction(const Device& device, const Chunks& chunks,
                      const Partials<W, kCount>& partials, const Finish& results) {
  const int64_t blocks =
      chunks.images.members * chunks.side.entries() * ceil_div(chunks.channels.count, kWarp);
  launch(device, combine_chunks<Combine, W, kCount, Finish>, column_grid<W, kCount>(blocks), chunks,
         partials, results);
}

template <typename T, typename Combine>
__global__ void __launch_bounds__(kThreads, 1)
    reduce_chunks(const Chunks chunks, const T* x, const Partials<Wide<T>, 1> partials) {
  constexpr int N = kPackSize<T>;
  const Chunk<N> chunk = chunks.mine<N>();
  if (chunk.is_idle()) return;
  auto part = Pack<Wide<T>, N>::of(Combine::kIdentity);
  chunk.for_pixels(
      [&](int32_t, int64_t at) { part = map_lanes(part, chunk.lanes.wide(x + at), Combine()); });
  partials.keep(chunk, 0, part, Combine());
}

// The plain sum or maximum of each image's values.
template <typename Combine, typename T, typename Finish>
void reduce_images(const Device& device, const Chunks& chunks, const T* x, const Finish& results) {
  const Partials<Wide<T>, 1> partials(device, chunks);
  launch(device, reduce_chunks<T, Combine>, column_grid<T, kPackSize<T>>(chunks.blocks), chunks, x,
         partials);
  finish_reduction<Combine>(device, chunks, partials, results);
}

// A whole call that does only that.
template <typename Combine>
Plan plan_reduction(const Batch& batch, const ImageMapCall& call) {
  const bool of_input = !call.transposed;
  const Channels channels = Channels::of(call.x->shape.dim(-1), call.type, call.source().data);
  const Chunking chunking(batch, of_input, channels, kLeastRowsToReduce);
  const auto run = [=](const Device& device) {
    const Chunks chunks(chunking, Images(device, batch), of_input);
    with_float_type(call.type, [&](auto zero) {
      using T = decltype(zero);
      reduce_images<Combine>(device, chunks, call.source().as<T>(),
                             Results<T, 1>{{call.target().as<T>()}});
    });
  };
  return {"reduction", run, "",
          batch.workspace_bytes() + Partials<float, 1>::size(chunking) * sum_size_of(call.type),
          chunking.blocks};
}

}  // namespace jaxops::cuda

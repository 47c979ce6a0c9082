// im2col on a ragged batch, and its transpose, col2im. Both write each row from one thread.
#include "ffi/common/calls/var_im2col.h"

#include <cstring>

#include "ffi/cpu/batch/grid.h"
#include "ffi/cpu/runtime/clear.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

// Calls `body(tap, pixel)` for each tap that reaches a pixel of an image of `size`.
// `reached(axis, tap)` gives the position along an axis, which may lie outside.
template <typename Reached, typename Body>
void for_taps(const RaggedWindow& window, const Spatial& size, Reached&& reached, Body&& body) {
  const Spatial taps = window.each(&WindowAxis::taps);
  for (int64_t i = 0; i < taps[0]; ++i) {
    const int64_t d = reached(0, i);
    for (int64_t j = 0; inside(d, size[0]) && j < taps[1]; ++j) {
      const int64_t h = reached(1, j);
      for (int64_t k = 0; inside(h, size[1]) && k < taps[2]; ++k) {
        const int64_t w = reached(2, k);
        if (inside(w, size[2]))
          body((i * taps[1] + j) * taps[2] + k, (d * size[1] + h) * size[2] + w);
      }
    }
  }
}

template <typename T>
void gather_column(const RaggedWindow& window, const Image& image, const Spatial& at, Stored<T> x,
                   int64_t channels, T* widened, T* to) {
  const int64_t taps = window.taps();
  const auto under = [&](int axis, int64_t tap) {
    const WindowAxis& along = window.axes[axis];
    return at[axis] * along.stride - image.low_padding[axis] + tap * along.dilation;
  };
  for_taps(window, image.input, under, [&](int64_t tap, int64_t pixel) {
    const Stored<T> pixel_at = x + (image.input_start + pixel) * channels;
    if (x.converts()) pixel_at.read(widened, {channels});
    const T* from = x.converts() ? widened : pixel_at.wide();
    for (int64_t c = 0; c < channels; ++c) to[c * taps + tap] = from[c];
  });
}

template <typename T>
void sum_pixel(const RaggedWindow& window, const Image& image, const Spatial& at, Stored<T> columns,
               int64_t channels, T* widened, T* to) {
  const int64_t taps = window.taps();
  // The output whose window has the pixel at this tap.
  const auto reader = [&](int axis, int64_t tap) {
    const WindowAxis& along = window.axes[axis];
    const int64_t start = at[axis] + image.low_padding[axis] - tap * along.dilation;
    return start % along.stride == 0 ? start / along.stride : -1;
  };
  for_taps(window, image.output, reader, [&](int64_t tap, int64_t pixel) {
    const Stored<T> first = columns + ((image.output_start + pixel) * channels * taps + tap);
    if (first.converts()) first.read(widened, {1, channels, taps, 1});
    const T* const from = first.converts() ? widened : first.wide();
    const int64_t step = first.converts() ? 1 : taps;
    for (int64_t c = 0; c < channels; ++c) to[c] += from[c * step];
  });
}

template <typename T, bool kTransposed>
void run_member(const Im2colCall& call, int64_t member, const Workers& workers) {
  const RaggedWindow& window = call.window;
  const ImageList images(window, {member, member + 1});
  const int64_t depth = call.channels * window.taps();
  if (depth == 0) return;
  const Stored<T> x = Stored<T>(*call.x) + member * window.input.capacity * call.channels;
  const Stored<T> columns = Stored<T>(*call.y) + member * window.output.capacity * depth;
  const Stored<T> result = kTransposed ? x : columns;
  const int64_t width = kTransposed ? call.channels : depth;
  const int64_t capacity = kTransposed ? window.input.capacity : window.output.capacity;
  const PositionGrid pixels(
      images, [](const Image& image) { return kTransposed ? image.input : image.output; });
  workers.for_ranges(pixels.size(), 1, [&](Range range) {
    const ScratchBuffer<T> widened(call.channels), row(result.converts() * width);
    Stored<T> next = result + range.begin * width;
    pixels.for_runs(range, [&](int64_t index, const Spatial& at, int64_t length) {
      const Image image = images[index];
      for (Spatial pixel = at; pixel[2] < at[2] + length; ++pixel[2], next = next + width) {
        T* const to = result.converts() ? row.data() : next.wide();
        std::memset(to, 0, width * sizeof(T));
        if (kTransposed) {
          sum_pixel(window, image, pixel, columns, call.channels, widened.data(), to);
        } else {
          gather_column(window, image, pixel, x, call.channels, widened.data(), to);
        }
        if (result.converts()) next.write(to, {width});
      }
    });
  });
  clear(result + pixels.size() * width, (capacity - pixels.size()) * width, workers);
}

template <bool kTransposed>
Plan plan(const Call& raw, const Context& context) {
  const Im2colCall call(raw, kTransposed);
  const Workers workers = context.workers.for_cost(2.0 * double(call.y->shape.elements()));
  const bool idle = call.window.images == 0 && call.target().shape.elements() == 0;
  return with_wide_type(call.type, [&](auto type) {
    return Plan{"gather", [=] {
                  workers.for_members(idle ? 0 : call.members,
                                      [&](int64_t member, const Workers& own) {
                                        run_member<decltype(type), kTransposed>(call, member, own);
                                      });
                }};
  });
}

const RegisterOp kForward("var_im2col", plan<false>), kGradient("var_im2col_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cpu

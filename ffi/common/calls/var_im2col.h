// FFI arguments of im2col on a ragged batch. The channels of the result, y, are (channels,
// *window).
//
//   var_im2col       (x, sizes) -> y
//   var_im2col_grad  (dy, sizes) -> dx
#pragma once

#include "ffi/common/image_map.h"
#include "ffi/common/ragged.h"

namespace jaxops {

struct Im2colCall : ImageMapCall {
  RaggedWindow window;
  int64_t members, channels;

  Im2colCall(const Call& call, bool transposed)
      : ImageMapCall(call, 1 + RaggedSizes::rank_of(call), transposed),
        window(RaggedWindow::decode(call, 1, *x, *y)),
        members(window.input.members),
        channels(window.input.channels) {
    require(window.output.channels == checked_product(channels, window.taps()), "the columns have ",
            window.output.channels, " channels, not ", channels, " times ", window.taps(), " taps");
  }
};

}  // namespace jaxops

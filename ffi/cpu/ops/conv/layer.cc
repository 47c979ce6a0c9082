// Builds a `Layer` from a call: merges trivial axes, and picks a typical size for a ragged batch.
#include "ffi/cpu/ops/conv/layer.h"

#include <cmath>

namespace jaxops::cpu {
namespace {

Layer start_layer(const ConvOperands& call, const Context& context) {
  Layer layer{};
  layer.direction = call.direction;
  layer.precision = call.precision;
  const auto storage = [&](const Tensor* tensor) {
    return storage_of(tensor->type, tensor == &call.result() ? DataType::kFloat32 : call.rounded);
  };
  layer.types = {storage(call.x), storage(call.w), storage(call.y),
                 call.residual ? storage_of(call.residual->type) : Storage::kWide};
  layer.groups = call.groups;
  layer.input_channels = call.input_channels;
  layer.output_channels = call.output_channels;
  layer.channels_first = call.channels_first;
  layer.machine = Machine::of(context);
  return layer;
}

// A 1x1 convolution treats every pixel alike, so they are flattened into one line.
void join_pixels(Layer& layer) {
  if (layer.taps() > 1 || !layer.unit_strides() || !layer.typical_images().aligned()) return;
  const int64_t images = layer.channels_first ? layer.images : 1;
  const int64_t length = volume(layer.typical_input) * (layer.channels_first ? 1 : layer.images);
  if (length > kMaxExtent) return;
  layer.rank = 1;
  layer.images = images;
  layer.typical_input = layer.typical_output = {1, 1, length};
}

}  // namespace

Layer Layer::unsimplified(const ConvCall& call, const Context& context) {
  Layer layer = start_layer(call, context);
  layer.rank = call.rank;
  layer.window = call.window;
  layer.strides = call.strides;
  layer.dilation = call.dilation;
  layer.images = call.batch;
  layer.typical_input = call.input;
  layer.typical_output = call.output;
  layer.typical_padding = call.low_padding;
  return layer;
}

Layer Layer::of(const ConvCall& call, const Context& context) {
  Layer layer = unsimplified(call, context);
  join_pixels(layer);
  while (layer.could_drop_width(layer.typical_images())) layer.drop_width();
  return layer;
}

Layer Layer::of(const VarConvCall& call, const Context& context) {
  const RaggedWindow& window = call.window;
  const auto share = [&](int64_t capacity) {
    return capacity / std::max<int64_t>(window.images, 1);
  };
  const auto bounded = [](int64_t size, int64_t bound) {
    return std::max<int64_t>(std::min(size, bound), 1);
  };
  // The typical image is as square as the bounds allow.
  const int64_t pixels = share(window.input.capacity);
  const int64_t area =
      pixels / bounded(std::llround(std::cbrt(double(pixels))), window.max_size[0]);
  const int64_t side = bounded(std::llround(std::sqrt(double(area))), window.max_size[2]);
  const int64_t height = bounded(area / side, window.max_size[1]);
  const int64_t width = bounded(area / height, window.max_size[2]);
  Layer layer = start_layer(call, context);
  layer.rank = window.rank;
  layer.window = window.each(&WindowAxis::taps);
  layer.strides = window.each(&WindowAxis::stride);
  layer.dilation = window.each(&WindowAxis::dilation);
  layer.images = window.images;
  layer.typical_input = {bounded(pixels / (height * width), window.max_size[0]), height, width};
  int64_t room = share(window.output.capacity);
  for (int axis = 2; axis >= 0; --axis) {
    const int64_t size = layer.typical_input[axis];
    layer.typical_output[axis] = bounded(window.axes[axis].output_size(size), room);
    layer.typical_padding[axis] = window.axes[axis].low_padding(size);
    room /= layer.typical_output[axis];
  }
  layer.ragged = true;
  for (const WindowAxis& axis : window.axes) layer.may_pad |= axis.low || axis.high;
  return layer;
}

Image Layer::band_of(Image image, Range lines) const {
  const int axis = first_axis();
  if (lines.size() == target_size(image)[axis]) return image;
  const int64_t stride = strides[axis], padding = image.low_padding[axis];
  const auto within = [](int64_t size, int64_t begin, int64_t end) {
    begin = std::clamp<int64_t>(begin, 0, size);
    return Range{begin, std::clamp(end, begin, size)};
  };
  const Range in = is_input_grad() ? lines
                                   : within(image.input[axis], lines.begin * stride - padding,
                                            (lines.end - 1) * stride - padding + extent(axis));
  const Range out =
      is_input_grad()
          ? within(image.output[axis], ceil_div(lines.begin + padding - extent(axis) + 1, stride),
                   floor_div(lines.end - 1 + padding, stride) + 1)
          : lines;
  image.input[axis] = image.output[axis] = 1;
  image.input_start += in.begin * volume(image.input);
  image.output_start += out.begin * volume(image.output);
  image.input[axis] = in.size(), image.output[axis] = out.size();
  image.low_padding[axis] += in.begin - out.begin * stride;
  return image;
}

void Layer::drop_width() {
  --rank;
  for (Spatial* values : {&window, &strides, &dilation, &typical_input, &typical_output}) {
    *values = without_width(*values, 1);
  }
  typical_padding = without_width(typical_padding, 0);
}

}  // namespace jaxops::cpu

// Seeded random convolutions, dense and ragged, against float64 loops. It calls the kernel
// libraries without XLA, so a case needs no compilation and each tensor has exact bounds.
//
//   conv_fuzz FIRST_SEED COUNT LIBRARY...
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>

#include "ffi/common/calls/conv.h"
#include "ffi/cpu/runtime/op.h"

namespace {

using namespace jaxops;
using namespace jaxops::cpu;
using Values = std::vector<double>;

constexpr double kMostProducts = 6e6;

// Bit patterns of 16-bit floats, for numbers that are exact in them, and not subnormal.
uint16_t encode(double value, DataType type) {
  const int digits = type == DataType::kBFloat16 ? 7 : 10, bias = (1 << (14 - digits)) - 1;
  if (std::isnan(value) || value == 0) return value == 0 ? 0 : 0x7fff;
  const int exponent = std::ilogb(value);
  const int fraction = int(std::ldexp(std::abs(value), digits - exponent)) - (1 << digits);
  return uint16_t((value < 0) << 15 | (exponent + bias) << digits | fraction);
}

double decode(uint16_t bits, DataType type) {
  const int digits = type == DataType::kBFloat16 ? 7 : 10, bias = (1 << (14 - digits)) - 1;
  const int field = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
  if (field == 2 * bias + 1) return NAN;
  const double size =
      std::ldexp(fraction + (field ? 1 << digits : 0), std::max(field, 1) - bias - digits);
  return bits >> 15 ? -size : size;
}

double value_at(const Tensor& tensor, size_t i) {
  if (size_of(tensor.type) == 2) return decode(tensor.as<uint16_t>()[i], tensor.type);
  return tensor.type == DataType::kFloat32 ? tensor.as<float>()[i] : tensor.as<double>()[i];
}

struct Draw {
  std::mt19937_64 engine;

  int64_t between(int64_t low, int64_t high) { return low + int64_t(engine() % (high - low + 1)); }
  bool one_in(int64_t n) { return between(1, n) == 1; }
  int64_t one_of(std::initializer_list<int64_t> options) {
    return options.begin()[between(0, options.size() - 1)];
  }
  int64_t extent(int64_t most) { return one_in(40) ? 0 : between(1, one_in(3) ? 3 : most); }
  int64_t channels() {
    if (one_in(8)) return one_of({0, 96, 127, 129, 150, 257, 290, 520});
    return one_of({1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 48, 63, 64, 65});
  }
  // Of variance 1, and exact in float32, or if `narrow` in both 16-bit types. Spare rows, past
  // `real`, hold NaN.
  Values values(int64_t real, int64_t size, bool narrow) {
    Values drawn(size, NAN);
    for (int64_t i = 0; i < real; ++i) drawn[i] = float(double(int64_t(engine())) * 0x1p-63 * 1.73);
    for (int64_t i = 0; narrow && i < real; ++i) {
      const double unit = std::ldexp(1, std::ilogb(drawn[i]) - 7);
      drawn[i] = std::abs(drawn[i]) < 0x1p-14 ? 0 : std::round(drawn[i] / unit) * unit;
    }
    return drawn;
  }
};

struct Case {
  bool ragged, wide, narrow, channels_first, bias, residual, relu;
  int64_t rank, groups = 1, channels, outputs, spare, x_pixels = 0, y_pixels = 0;
  Spatial window{1, 1, 1}, strides{1, 1, 1}, dilation{1, 1, 1}, low{}, high{}, dense_size{1, 1, 1};
  std::vector<Spatial> sizes;

  explicit Case(Draw& draw)
      : ragged(draw.one_in(2)),
        wide(draw.one_in(5)),
        narrow(!wide && draw.one_in(2)),
        channels_first(!ragged && draw.one_in(4)),
        bias(draw.one_in(2)),
        residual(draw.one_in(3)),
        relu(draw.one_in(2)),
        rank(ragged ? 2 : draw.one_of({1, 2, 2, 2, 3})),
        channels(draw.channels()),
        outputs(draw.channels()),
        spare(ragged ? draw.one_of({0, 0, 1, 300}) : 0) {
    const int64_t kind = draw.between(0, 9),
                  square = draw.one_of({0, 0, 0, 0, 0, 1, 2, 3, 3, 3, 4, 5, 9});
    if (kind == 0) channels = outputs = 1;
    if (kind == 1 || kind == 2) groups = outputs = channels = std::max<int64_t>(channels, 1);
    if (kind == 3 || kind == 4) {
      groups = draw.one_of({2, 3, 4, 20});
      channels = groups * draw.one_of({1, 2, 4, 8, 9, 16, 40});
      outputs = groups * draw.one_of({1, 2, 4, 8, 9, 16, 40});
    }
    const int64_t most = (rank == 1 ? 90 : rank == 2 ? 16 : 6) * draw.one_of({1, 1, 1, 4, 20});
    const bool halves = draw.one_in(square == 1 ? 2 : 3), column = rank > 1 && draw.one_in(12);
    const int64_t square_stride = draw.one_of({1, 1, 1, 2, 2, 3});
    const bool pointwise = square == 1 && halves;
    for (int64_t axis = 3 - rank; axis < 3; ++axis) {
      window[axis] = square ? square : draw.one_of({1, 2, 3, 3, 4, 5, 7, 11});
      strides[axis] = pointwise ? 1 : square ? square_stride : draw.one_of({1, 1, 2, 2, 3, 5});
      dilation[axis] = draw.one_of({1, 1, 1, 1, 1, 2, 3});
      low[axis] = halves ? window[axis] / 2 : draw.one_of({-2, -1, 0, 0, 0, 1, 1, 2, 3, 8});
      high[axis] = halves ? window[axis] / 2 : draw.one_of({-2, -1, 0, 0, 0, 1, 1, 2, 3, 8});
      dense_size[axis] = draw.extent(most);
    }
    if (column) window[2] = dense_size[2] = 1, low[2] = high[2] = 0;
    sizes.assign(draw.extent(ragged ? 9 : 4), dense_size);
    if (ragged) {
      for (Spatial& size : sizes) size = {1, draw.extent(most), draw.extent(column ? 1 : most)};
      const int64_t at = draw.between(0, sizes.size());
      if (draw.one_in(30)) sizes.insert(sizes.begin() + at, 3000, {1, draw.one_of({0, 4}), 0});
    }
    for (const Spatial& size : sizes) x_pixels += volume(size), y_pixels += volume(output(size));
  }

  Spatial output(const Spatial& size) const {
    Spatial result;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t room =
          size[axis] + low[axis] + high[axis] - (window[axis] - 1) * dilation[axis];
      result[axis] = room < 1 || (ragged && volume(size) == 0) ? 0 : (room - 1) / strides[axis] + 1;
    }
    return result;
  }
  Shape axes(const Spatial& values) const { return Shape(values.end() - rank, values.end()); }
  Shape kernel_shape() const { return axes(window).then({channels / groups, outputs}); }
  Shape batch_shape(const Spatial& size, int64_t pixels, int64_t width) const {
    if (ragged) return {pixels + spare, width};
    if (channels_first) return Shape{int64_t(sizes.size()), width}.then(axes(size));
    return Shape{int64_t(sizes.size())}.then(axes(size)).then({width});
  }
  // From channels last to the case's layout.
  Values laid_out(const Values& values, int64_t width) const {
    if (!channels_first || values.empty()) return values;
    Values moved(values.size());
    const size_t image = values.size() / sizes.size(), area = image / width;
    for (size_t i = 0; i < values.size(); ++i) {
      moved[i / image * image + i % width * area + i % image / width] = values[i];
    }
    return moved;
  }
  double products() const {
    return double(std::max(x_pixels, y_pixels) + 8) *
           double(kernel_shape().elements() + 20 * channels + 1);
  }
};

struct Arrays {
  Values x, w, y;
};

// From x, w and dy, gives dx, dw and y.
Arrays reference(const Case& c, const Arrays& given) {
  Arrays found{Values(given.x.size()), Values(given.w.size()), Values(given.y.size())};
  const int64_t inputs = c.channels / c.groups, outputs = c.outputs / c.groups;
  int64_t x_start = 0, y_pixel = 0;
  const auto unflatten = [](int64_t i, const Spatial& size) {
    return Spatial{i / size[2] / size[1], i / size[2] % size[1], i % size[2]};
  };
  for (const Spatial& size : c.sizes) {
    const Spatial output = c.output(size);
    for (int64_t position = 0; position < volume(output); ++position, ++y_pixel) {
      for (int64_t tap = 0; tap < volume(c.window); ++tap) {
        const Spatial at = unflatten(position, output), offset = unflatten(tap, c.window);
        int64_t pixel = 0;
        bool real = true;
        for (int axis = 0; axis < 3; ++axis) {
          const int64_t i =
              at[axis] * c.strides[axis] + offset[axis] * c.dilation[axis] - c.low[axis];
          real &= 0 <= i && i < size[axis];
          pixel = pixel * size[axis] + i;
        }
        for (int64_t channel = 0; real && channel < c.channels; ++channel) {
          const int64_t first = channel / inputs * outputs;
          const int64_t x = (x_start + pixel) * c.channels + channel;
          const int64_t w = (tap * inputs + channel % inputs) * c.outputs, y = y_pixel * c.outputs;
          for (int64_t o = first; o < first + outputs; ++o) {
            found.y[y + o] += given.x[x] * given.w[w + o];
            found.x[x] += given.y[y + o] * given.w[w + o];
            found.w[w + o] += given.x[x] * given.y[y + o];
          }
        }
      }
    }
    x_start += volume(size);
  }
  return found;
}

Attributes attributes_of(const Case& c) {
  Attributes attributes;
  attributes.set("strides", c.axes(c.strides));
  attributes.set("dilation", c.axes(c.dilation));
  attributes.set("low_padding", c.axes(c.low));
  attributes.set("high_padding", c.axes(c.high));
  attributes.set("window", c.axes(c.window));
  attributes.set("padding", std::string("EXPLICIT"));
  attributes.set("ceil_mode", int64_t(0));
  attributes.set("max_size", Shape{-1, -1});
  attributes.set("channels_first", int64_t(c.channels_first));
  attributes.set("groups", c.groups);
  attributes.set("precision", std::string("default"));
  attributes.set("bias", int64_t(c.bias));
  attributes.set("residual", int64_t(c.residual));
  attributes.set("activation", std::string(c.relu ? "relu" : "identity"));
  attributes.set("alpha", 0.0);
  return attributes;
}

struct Tally {
  std::map<std::string, std::pair<int64_t, double>> runs_and_worst;  // by kernel
  int64_t failures = 0;
};

void check(const Case& c, Draw& draw, const Library& library, int64_t seed, Tally& tally) {
  const auto rows = [&](int64_t pixels, int64_t width) {
    return draw.values(pixels * width, (pixels + c.spare) * width, c.narrow);
  };
  const int64_t kernel_size = c.kernel_shape().elements(), taps = volume(c.window);
  const Arrays given{rows(c.x_pixels, c.channels), draw.values(kernel_size, kernel_size, c.narrow),
                     rows(c.y_pixels, c.outputs)};
  const Values bias = draw.values(c.outputs, c.outputs, c.narrow);
  Arrays expected = reference(c, given);
  for (int64_t i = 0; i < c.y_pixels * c.outputs; ++i) {
    expected.y[i] += c.bias * bias[i % c.outputs] + c.residual * given.y[i];
    if (c.relu) expected.y[i] = std::max(expected.y[i], 0.0);
  }

  // Most tensors of a narrow case have one type. Its float32 factors may be rounded to that.
  const DataType usual = draw.one_in(4) ? DataType::kFloat16 : DataType::kBFloat16;
  const bool rounds = c.narrow && draw.one_in(2);
  std::vector<std::vector<char>> storage;
  const auto tensor = [&](const Shape& shape, const Values& values, bool is_factor = false) {
    const DataType type = c.wide            ? DataType::kFloat64
                          : !c.narrow       ? DataType::kFloat32
                          : draw.one_in(5)  ? DataType::kFloat32
                          : draw.one_in(20) ? DataType::kFloat16
                                            : usual;
    const Tensor made{type, shape, storage.emplace_back(values.size() * size_of(type)).data()};
    for (size_t i = 0; i < values.size(); ++i) {
      if (size_of(type) == 2) made.as<uint16_t>()[i] = encode(values[i], type);
      if (size_of(type) == 4)
        made.as<float>()[i] = float(values[i] * (1 + (rounds && is_factor) * 0x1p-13));
      if (size_of(type) == 8) made.as<double>()[i] = values[i];
    }
    return made;
  };
  const Tensor x = tensor(c.batch_shape(c.dense_size, c.x_pixels, c.channels),
                          c.laid_out(given.x, c.channels), true);
  const Values dy = c.laid_out(given.y, c.outputs);
  const Tensor y = tensor(c.batch_shape(c.output(c.dense_size), c.y_pixels, c.outputs), dy, true);
  const Tensor w = tensor(c.kernel_shape(), given.w, true);
  std::vector<int32_t> sides[2];
  for (const Spatial& size : c.sizes) sides[0].push_back(size[1]), sides[1].push_back(size[2]);

  // `terms` is the length of the sums, so that an answer that cancels keeps its allowance.
  const auto direction = [&](const std::string& suffix, std::vector<Tensor> operands,
                             const Shape& shape, const Values& want, int64_t terms) {
    for (int i = 0; c.ragged && i < 2; ++i) {
      operands.push_back({DataType::kInt32, {int64_t(c.sizes.size())}, sides[i].data()});
    }
    if (suffix.empty() && c.bias) operands.push_back(tensor({c.outputs}, bias));
    if (suffix.empty() && c.residual) operands.push_back(tensor(y.shape, dy));
    Call call{operands, {tensor(shape, Values(want.size()))}, attributes_of(c)};
    if (rounds) call.attributes.set("rounded", std::string(kTypeNames[int(usual)]));
    const Tensor& got = call.results[0];
    // A 16-bit result may be rounded once.
    const double rounding = size_of(got.type) > 2            ? 0
                            : got.type == DataType::kFloat16 ? 0x1p-11
                                                             : 0x1p-8;
    double scale = std::sqrt(double(terms + 1));
    for (double value : want) scale = std::max(scale, std::abs(value));
    const std::string target = (c.ragged ? "jaxops_var_conv" : "jaxops_conv") + suffix;
    for (const std::string_view kernel : kKernelNames) {
      // Tiny caches make small cases take every cut that large ones do.
      const Caches caches{draw.one_of({0, 1, 32, 48}) << 10, draw.one_of({4, 32, 256, 2048}) << 10,
                          draw.one_of({16, 512, 32768}) << 10};
      const Context context{Workers(draw.one_of({1, 2, 3, 64}), 1, nullptr), kernel, caches};
      const Plan plan = library.ops.at(target)(call, context);
      if (plan.kernel != kernel) continue;
      std::fill_n(got.as<char>(), got.bytes(), char(0xff));  // NaN
      plan.run();
      double error = 0;
      for (size_t i = 0; i < want.size(); ++i) {
        const double off = std::abs(value_at(got, i) - want[i]) - rounding * std::abs(want[i]);
        error = std::isnan(off) ? INFINITY : std::max(error, off / scale);
      }
      auto& [runs, worst] = tally.runs_and_worst[plan.kernel];
      ++runs, worst = std::max(worst, error);
      if (error <= (c.wide ? 1e-12 : 1e-5)) continue;
      ++tally.failures;
      std::cout << "seed " << seed << ": " << target << " on " << kernel << " is off by " << error
                << "; x " << x.type << x.shape << ", kernel " << w.type << w.shape << ", y "
                << y.type << y.shape << ", result " << got.type << std::endl;
    }
  };
  direction("", {x, w}, y.shape, c.laid_out(expected.y, c.outputs), taps * c.channels / c.groups);
  direction("_input_grad", {y, w}, x.shape, c.laid_out(expected.x, c.channels),
            taps * c.outputs / c.groups);
  direction("_kernel_grad", {x, y}, w.shape, expected.w, c.y_pixels);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) return std::puts("usage: conv_fuzz FIRST_SEED COUNT LIBRARY..."), 2;
  std::vector<const Library*> libraries;
  for (int i = 3; i < argc; ++i) {
    void* handle = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
    if (!handle) return std::puts(dlerror()), 2;
    libraries.push_back(
        reinterpret_cast<const Library* (*)()>(dlsym(handle, "jaxops_cpu_library"))());
    libraries.back()->set_poison(true);
  }
  Tally tally;
  const int64_t first = std::atoll(argv[1]), count = std::atoll(argv[2]);
  for (int64_t seed = first; seed < first + count; ++seed) {
    Draw draw{std::mt19937_64(seed)};
    Case c(draw);
    const double most = kMostProducts * (draw.one_in(20) ? 20 : 1);
    while (c.products() > most) c = Case(draw);
    check(c, draw, *libraries[seed % libraries.size()], seed, tally);
  }
  for (const auto& [kernel, found] : tally.runs_and_worst) {
    std::cout << kernel << ": " << found.first << " runs, worst error " << found.second << "\n";
  }
  return tally.failures > 0;
}

// Convolution through oneDNN's primitives. A call is split into slices that run on one thread each:
// a few images, or with a small batch, a band of one image along its first spatial axis. Either is
// contiguous, and still in cache for the epilogue.
#include "ffi/cpu/onednn/conv.h"

#include <numeric>

#include "ffi/cpu/onednn/primitive.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu::onednn {
namespace {

using Dims = dnnl::memory::dims;
using MemoryDesc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto kFloat = dnnl::memory::data_type::f32, kBFloat16 = dnnl::memory::data_type::bf16;

// oneDNN's kernels index with 32 bits.
constexpr int64_t kMaxSliceValues = 1 << 28;
// The most that the kernel gradient's copies may take; our own kernel needs none.
constexpr int64_t kMaxCopyBytes = 32 << 20;
constexpr int64_t kMaxSlices = 4096;  // which a cached plan holds

struct Slice {
  int64_t batch, x_start, y_start;  // the starts are in pixels
  Spatial input, output, low_padding, high_padding;
  std::shared_ptr<const Primitive> primitive;
};

// Returns nothing if the band's padding is of a kind that oneDNN rejects or runs slowly.
std::optional<Slice> make_slice(const Layer& layer, Range images, int64_t band, int64_t bands) {
  Slice slice{images.size(),
              images.begin * volume(layer.typical_input),
              images.begin * volume(layer.typical_output),
              layer.typical_input,
              layer.typical_output,
              layer.typical_padding,
              {},
              {}};
  if (bands > 1) {
    const Image whole = layer.typical_images()[images.begin];
    const Range lines{0, layer.target_size(whole)[layer.first_axis()]};
    const Image own = layer.band_of(whole, lines.part(band, bands));
    if (volume(own.input) == 0 || volume(own.output) == 0) return std::nullopt;
    slice = {1, own.input_start, own.output_start, own.input, own.output, own.low_padding, {}, {}};
  }
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t low = slice.low_padding[axis];
    const int64_t high = (slice.output[axis] - 1) * layer.strides[axis] + layer.extent(axis) -
                         slice.input[axis] - low;
    if (low < 0 || high <= -layer.strides[axis] || std::max(low, high) >= layer.extent(axis))
      return std::nullopt;
    slice.high_padding[axis] = not_negative(high);
  }
  const int64_t values = std::max(volume(slice.input) * layer.input_channels,
                                  volume(slice.output) * layer.output_channels);
  if (values > kMaxSliceValues / slice.batch) return std::nullopt;
  return slice;
}

// oneDNN's kernel gradient is one running sum, which loses digits past about this many pixels.
constexpr int64_t kLongestSum = 4096;

// It takes float32 throughout, or x and dx as bfloat16 in memory. Our own code then finishes y, and
// a reorder converts the kernel. Its bfloat16 kernel gradients are not used: on AVX512-BF16, those
// of 3.2 read unwritten scratch for narrow images, and some depthwise ones are wrong.
bool takes_types(const Layer& layer) {
  const LayerTypes& types = layer.types;
  const bool has_images = types.x == Storage::kBFloat16 &&
                          (layer.direction == Direction::kForward || types.y == Storage::kBFloat16);
  return !types.converts() || (has_images && !layer.is_kernel_grad() &&
                               layer.multiplies_bfloat16() && types.w != Storage::kFloat16);
}

// Groups of images, and bands of each image if there are too few or a sum would be too long.
struct Slicing {
  int64_t groups, bands;
  int64_t parts;  // of a kernel gradient, each the sum of some slices

  Slicing(const Layer& layer, int64_t workers) {
    const int64_t size = layer.kernel_size(), area = volume(layer.typical_output);
    const bool sums = layer.is_kernel_grad();
    parts = std::min(workers, std::max<int64_t>(kMaxCopyBytes / (4 * size), 2));
    // Slices of about a megabyte, but at least one for each worker.
    const int64_t by_size = ceil_div(int64_t(layer.values()), std::max<int64_t>(1 << 18, size));
    const int64_t by_sum = ceil_div(layer.images, std::max<int64_t>(kLongestSum / area, 1));
    groups = std::min(layer.images, sums ? round_up(by_sum, parts)
                                         : std::min(round_up(by_size, workers), 64 * workers));
    const int axis = 3 - int(layer.rank);
    const int64_t lines = std::min(layer.typical_input[axis], layer.typical_output[axis]);
    const bool even = groups % workers == 0 || groups >= 8 * workers;
    bands = even || groups < layer.images ? 1 : workers / std::gcd(groups, workers);
    bands = std::min(lines, std::max(bands, sums ? ceil_div(area, kLongestSum) : 1));
  }
};

// oneDNN is hundreds of times slower than our estimate on some long filters, strides and dilations,
// so it runs those only if forced.
bool is_predictable(const Layer& layer) {
  for (int axis = 0; axis < 3; ++axis) {
    if (layer.window[axis] > 7 || layer.strides[axis] > 2 || layer.dilation[axis] > 4) return false;
  }
  if (layer.rank == 3 && layer.typical_output[2] < 6) return false;
  return std::min(layer.group_sources(), layer.group_targets()) >= 8 &&
         (layer.groups == 1 || layer.group_sources() % 8 + layer.group_targets() % 8 == 0);
}

class OnednnConvolution {
 public:
  explicit OnednnConvolution(const Layer& layer)
      : layer_(layer), wide_(!layer.types.converts()), data_(wide_ ? kFloat : kBFloat16) {}

  // False if oneDNN cannot serve the layer, or unless `forced`, cannot serve it well.
  bool prepare(int64_t workers, bool forced) {
    const bool sums = layer_.is_kernel_grad();
    const Slicing slicing(layer_, workers);
    if (slicing.groups * slicing.bands > kMaxSlices) return false;
    if (!cut(slicing.groups, slicing.bands) && !cut(slicing.groups, 1)) return false;
    // The first slice is the largest, or nearly so.
    if (sums && slices_[0].batch * volume(slices_[0].output) > 2 * kLongestSum) return false;
    parts_ = std::min<int64_t>(slicing.parts, slices_.size());

    const int weights = sums ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS;
    // The first slice chooses the kernel's format, and the others follow it.
    packed_ = MemoryDesc(kernel_dims(), sums ? kFloat : data_, Tag::any);
    const Primitive::Key first_key = key(slices_[0]);
    for (Slice& slice : slices_) {
      Primitive::Key own = key(slice);
      own.insert(own.end(), first_key.begin(), first_key.end());
      slice.primitive = Primitive::get(own, [&] { return describe(slice); });
      if (!slice.primitive || (slice.primitive->is_reference() && !forced)) return false;
      packed_ = slice.primitive->layout(weights);
    }
    reorder_ = Primitive::get(first_key, [&] {
      const MemoryDesc plain(kernel_dims(),
                             layer_.types.w == Storage::kBFloat16 ? kBFloat16 : kFloat,
                             kernel_strides());
      return dnnl::reorder::primitive_desc(engine(), sums ? packed_ : plain, engine(),
                                           sums ? plain : packed_, attributes());
    });
    return reorder_ != nullptr;
  }

  void operator()(const ConvProblem<float>& problem, const Workers& workers) const {
    const ScratchBuffer<float> packed(packed_size());
    if (layer_.is_kernel_grad()) return sum_kernel_gradient(problem, packed.data(), workers);
    reorder_->run({{DNNL_ARG_FROM, problem.w.data()}, {DNNL_ARG_TO, packed.data()}});
    workers.for_each(slices_.size(), [&](int64_t i) {
      const Slice& slice = slices_[i];
      const int64_t width = layer_.output_channels, pixels = slice.batch * volume(slice.output);
      void* const x = (problem.x + slice.x_start * layer_.input_channels).data();
      void* const y = (problem.y + slice.y_start * width).data();
      if (layer_.is_input_grad()) {
        return slice.primitive->run(
            {{DNNL_ARG_DIFF_DST, y}, {DNNL_ARG_WEIGHTS, packed.data()}, {DNNL_ARG_DIFF_SRC, x}});
      }
      const ScratchBuffer<float> wide(wide_ ? 0 : pixels, width);
      float* const sums = wide_ ? static_cast<float*>(y) : wide.data();
      slice.primitive->run(
          {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, packed.data()}, {DNNL_ARG_DST, sums}});
      // oneDNN's own relu would turn NaN into 0.
      if (wide_ && problem.epilogue.empty()) return;
      problem.epilogue.apply({problem.y, width, slice.y_start, pixels, 1, {0, width}}, sums, width);
    });
  }

 private:
  int64_t packed_size() const { return ceil_div(packed_.get_size(), sizeof(float)); }

  void sum_kernel_gradient(const ConvProblem<float>& problem, float* packed,
                           const Workers& workers) const {
    const PartialSums<float> partial(packed, packed_size(), parts_);
    workers.for_each(parts_, [&](int64_t part) {
      const Range own = Range{0, int64_t(slices_.size())}.part(part, parts_);
      const ScratchBuffer<float> later(own.size() > 1 ? packed_size() : 0);
      for (int64_t i = own.begin; i < own.end; ++i) {
        const Slice& slice = slices_[i];
        slice.primitive->run(
            {{DNNL_ARG_SRC, (problem.x + slice.x_start * layer_.input_channels).data()},
             {DNNL_ARG_DIFF_DST, (problem.y + slice.y_start * layer_.output_channels).data()},
             {DNNL_ARG_DIFF_WEIGHTS, i == own.begin ? partial[part] : later.data()}});
        if (i > own.begin) accumulate(partial[part], later.data(), packed_size());
      }
    });
    partial.add_up(workers);
    reorder_->run({{DNNL_ARG_FROM, packed}, {DNNL_ARG_TO, problem.w.data()}});
  }

  bool cut(int64_t groups, int64_t bands) {
    slices_.clear();
    for (int64_t i = 0; i < (bands > 1 ? layer_.images * bands : groups); ++i) {
      const Range images =
          bands > 1 ? Range{i / bands, i / bands + 1} : Range{0, layer_.images}.part(i, groups);
      const auto slice = make_slice(layer_, images, i % bands, bands);
      if (!slice || (bands > 1 && groups != layer_.images)) return false;
      slices_.push_back(*slice);
    }
    return true;
  }

  Dims spatial(const Spatial& values, Dims first = {}) const {
    first.insert(first.end(), values.end() - layer_.rank, values.end());
    return first;
  }

  Dims by_group(int64_t group, int64_t output, int64_t input) const {
    return layer_.groups > 1 ? Dims{group, output, input} : Dims{output, input};
  }
  Dims kernel_dims() const {
    const int64_t groups = layer_.groups;
    return spatial(layer_.window, by_group(groups, layer_.output_channels / groups,
                                           layer_.input_channels / groups));
  }
  Dims kernel_strides() const {
    const int64_t outputs = layer_.output_channels,
                  tap = outputs * layer_.input_channels / layer_.groups;
    return spatial({tap * layer_.window[2] * layer_.window[1], tap * layer_.window[2], tap},
                   by_group(outputs / layer_.groups, 1, outputs));
  }

  Primitive::Key key(const Slice& slice) const {
    Primitive::Key key{dnnl_convolution,
                       int64_t(layer_.direction),
                       layer_.rank,
                       layer_.groups,
                       slice.batch,
                       layer_.input_channels,
                       layer_.output_channels,
                       wide_,
                       int64_t(layer_.types.w)};
    for (const Spatial& values : {layer_.window, layer_.strides, layer_.dilation, slice.input,
                                  slice.output, slice.low_padding}) {
      key.insert(key.end(), values.begin(), values.end());
    }
    return key;
  }

  dnnl::primitive_desc_base describe(const Slice& slice) const {
    // The forward pass leaves its sums in float32 for the epilogue.
    const bool forward = layer_.direction == Direction::kForward;
    constexpr auto kDirect = dnnl::algorithm::convolution_direct;
    const Tag tag = layer_.rank == 1 ? Tag::nwc : layer_.rank == 2 ? Tag::nhwc : Tag::ndhwc;
    const MemoryDesc x(spatial(slice.input, {slice.batch, layer_.input_channels}), data_, tag);
    const MemoryDesc y(spatial(slice.output, {slice.batch, layer_.output_channels}),
                       forward ? kFloat : data_, tag);
    const Dims strides = spatial(layer_.strides), low = spatial(slice.low_padding),
               high = spatial(slice.high_padding);
    Dims dilates = spatial(layer_.dilation);
    for (int64_t& gap : dilates) --gap;  // oneDNN counts dilation from 0
    const dnnl::convolution_forward::primitive_desc hint(
        engine(), dnnl::prop_kind::forward_training, kDirect, x,
        forward ? packed_ : MemoryDesc(kernel_dims(), data_, Tag::any), y, strides, dilates, low,
        high, attributes());
    if (forward) return hint;
    if (layer_.direction == Direction::kInputGrad) {
      return dnnl::convolution_backward_data::primitive_desc(
          engine(), kDirect, x, packed_, y, strides, dilates, low, high, hint, attributes());
    }
    return dnnl::convolution_backward_weights::primitive_desc(
        engine(), kDirect, x, packed_, y, strides, dilates, low, high, hint, attributes());
  }

  Layer layer_;
  bool wide_;
  dnnl::memory::data_type data_;
  std::vector<Slice> slices_;
  int64_t parts_ = 1;
  MemoryDesc packed_;
  std::shared_ptr<const Primitive> reorder_;
};

std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  const int64_t size = layer.kernel_size();
  if (layer.ragged || layer.channels_first || size > kMaxSliceValues || layer.input_pixels() == 0 ||
      layer.output_pixels() == 0 || !takes_types(layer)) {
    return std::nullopt;
  }
  const Slicing slicing(layer, workers);
  const int64_t slices = slicing.groups * slicing.bands,
                copies = layer.is_kernel_grad() ? 2 * slicing.parts : 1;
  const bool pairs = layer.types.converts();
  const double depth = double(layer.groups * ceil_div(layer.group_sources(), 1 + pairs));
  const double per_tap = depth * double(ceil_div(layer.group_targets(), kLanes<float>));
  Work work =
      sum_over_subconvs(layer, [&](const Subconv& subconv, const Spatial& count) {
        double products =
            double(layer.images) * double(volume(count)) * double(volume(subconv.taps)) * per_tap;
        const bool skips_padding = !layer.is_kernel_grad() && layer.dilation == Spatial{1, 1, 1};
        for (int axis = 0; axis < 3 && skips_padding; ++axis)
          products *= subconv.valid_fraction(axis);
        Estimate one;
        one.work.add(pairs ? Cost::kOnednnPair : Cost::kOnednnMultiplyAdd, products);
        one.work.add(Cost::kOnednnGradient,
                     (layer.is_kernel_grad() || !subconv.has_contiguous_target()) * products);
        one.work.add(Cost::kOnednnLine, products / double(count[2]));
        one.work.add(Cost::kOnednnSum, double(layer.images) * double(volume(count)) * per_tap /
                                           depth * double(layer.groups));
        return one;
      }).work;
  // The other workers wait for the kernel.
  work.add(Cost::kOnednnReorder, double(size * workers));
  work.add(Cost::kOnednnSlice, double(slices));
  return Estimate{work, copies * size * int64_t(sizeof(float)),
                  layer.is_kernel_grad() ? std::min(slices, slicing.parts) : slices,
                  is_predictable(layer) && (!pairs || layer.machine.bfloat16_speed > 0)};
}

Runner<float> prepare(const Layer& layer, int64_t workers, bool forced) {
  OnednnConvolution convolution(layer);
  return convolution.prepare(workers, forced) ? Runner<float>(std::move(convolution)) : nullptr;
}

}  // namespace

ConvAlgorithm<float> convolution() {
  return {"onednn", "kernel to oneDNN's format", estimate, nullptr, prepare, 1.25, {}, true};
}

}  // namespace jaxops::cpu::onednn

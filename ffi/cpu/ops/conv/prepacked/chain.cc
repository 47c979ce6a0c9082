// Depth-first fusion of consecutive convolutions: they run on a band of image lines at a time, so
// that the intermediate tensors stay in cache. That pays around a depthwise convolution, which is
// otherwise memory-bound. With too few lines to share between the workers, they run one after
// another, each on all the workers.
#include <cstring>
#include <memory>

#include "ffi/common/calls/conv_chain.h"
#include "ffi/cpu/ops/conv/prepacked/packed_layout.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/exact.h"

namespace jaxops::cpu {
namespace {

class Stage {
 public:
  Stage(const ChainStage& given, const Context& context)
      : given_(given),
        call_(given.call),
        layout_(given.kernel),
        algorithm_(algorithm_named(given.kernel.algorithm)),
        layer_(Layer::unsimplified(call_, context)) {
    layout_.expect(given.packed);
    layer_.packed = true;
    const std::string& name = given.kernel.algorithm;
    const bool by_lines = name == "direct" || name == "pairs" || name == "depthwise";
    const auto estimate = by_lines ? algorithm_.estimate(layer_, 1) : std::nullopt;
    require(estimate.has_value(), "algorithm='", given.kernel.algorithm, "' cannot serve a stage");
    cycles_ = layer_.machine.cycles(estimate->work);
  }

  double cycles() const { return cycles_; }
  int64_t output_lines() const { return call_.output[1]; }
  int64_t input_size() const { return call_.x->shape.elements(); }
  int64_t input_line() const { return call_.input[2] * call_.input_channels; }

  // The most input lines that this many output lines read.
  int64_t reach(int64_t lines) const { return std::min(span(lines), call_.input[1]); }

  Range inputs_of(Range lines) const {
    if (lines.size() == 0) return {0, 0};
    const auto valid = [&](int64_t line) { return std::clamp<int64_t>(line, 0, call_.input[1]); };
    return {valid(origin(lines)), valid(origin(lines) + span(lines.size()))};
  }

  // Computes the output `lines`. `source` starts at `inputs_of(lines)`, and `at` is the lines'
  // offset in the whole output.
  void run(Range lines, float* source, float* target, int64_t at, CacheResidency cached) const {
    if (lines.size() == 0) return;
    const Range inputs = inputs_of(lines);
    const int64_t width = call_.output_channels;
    if (inputs.size() == 0) {
      zero(target, lines.size() * call_.output[2] * width);
      return epilogue_at(at).apply_in_place(
          {target, width, 0, lines.size() * call_.output[2], 1, {0, width}});
    }
    Layer layer = layer_;
    layer.images = 1;
    layer.typical_input[1] = inputs.size();
    layer.typical_output[1] = lines.size();
    layer.typical_padding[1] = inputs.begin - origin(lines);
    algorithm_.run(problem(layer, layer.typical_images(), source, target, at, cached), Workers());
  }

  // Gives a function that computes the whole batch's output from its whole input.
  std::function<void(float*, float*)> plan_whole(const Workers& all) const {
    const Workers workers = all.for_cost(cycles_);
    const auto runner =
        algorithm_.prepare ? algorithm_.prepare(layer_, workers.count(), true) : algorithm_.run;
    return [this, workers, runner](float* source, float* target) {
      runner(problem(layer_, layer_.typical_images(), source, target, 0, {true, true}), workers);
    };
  }

 private:
  ConvProblem<float> problem(const Layer& layer, const ImageList& images, float* source,
                             float* target, int64_t at, CacheResidency cached) const {
    return {layer,
            images,
            source,
            layout_.plain(given_.packed),
            target,
            epilogue_at(at),
            layout_.reordered(given_.packed),
            cached};
  }
  Epilogue<float> epilogue_at(int64_t at) const {
    return {given_.bias.as<float>(), given_.residual ? given_.residual->as<float>() + at : nullptr,
            call_.activation};
  }

  int64_t origin(Range lines) const {
    return lines.begin * call_.strides[1] - call_.low_padding[1];
  }
  int64_t span(int64_t lines) const {
    return (lines - 1) * call_.strides[1] + (call_.window[1] - 1) * call_.dilation[1] + 1;
  }

  const ChainStage& given_;
  const ConvCall& call_;
  PackedLayout layout_;
  const ConvAlgorithm<float>& algorithm_;
  Layer layer_;
  double cycles_;
};

// A sliding buffer of consecutive lines of a stage's input. Moving it down keeps the overlap.
class Band {
 public:
  Band(int64_t lines, int64_t line) : line_(line), buffer_(lines, line) {}

  float* at(int64_t line) const { return buffer_.data() + (line - held_.begin) * line_; }
  void reset() { held_ = {0, 0}; }

  // Returns the lines that are still to be computed.
  Range move_to(Range wanted) {
    const bool overlaps = held_.begin <= wanted.begin && wanted.begin < held_.end;
    const int64_t kept = overlaps ? std::min(held_.end, wanted.end) - wanted.begin : 0;
    if (kept) std::memmove(buffer_.data(), at(wanted.begin), kept * line_ * sizeof(float));
    held_ = wanted;
    return {wanted.begin + kept, wanted.end};
  }

 private:
  int64_t line_;
  ScratchBuffer<float> buffer_;
  Range held_{0, 0};
};

class Chain {
 public:
  Chain(const Call& raw, const Context& context) : call_(raw) {
    double cycles = 0;
    for (const ChainStage& stage : call_.stages)
      cycles += stages_.emplace_back(stage, context).cycles();
    workers_ = context.workers.for_cost(cycles);
    const Shape& shape = call_.y->shape;
    images_ = shape[1], height_ = shape[2], width_ = shape[3], channels_ = shape[4];
    const int64_t budget = Machine::of(context).caches.l2 / 2;
    while (lines_ < height_ && band_bytes(lines_ + 1) <= budget) ++lines_;
    // Enough pixels to repay reading a kernel, in whole pairs of lines for the depthwise tiles.
    lines_ = std::min(round_up(std::max(lines_, ceil_div(16 * kTileRows, width_)), 2), height_);

    constexpr int64_t kMinLinesPerPiece = 16;
    const int64_t all = images_ * height_, count = workers_.count();
    pieces_ = std::min(
        all, count * std::clamp<int64_t>(all / count / kMinLinesPerPiece, 1, count > 1 ? 4 : 1));
    // Stage by stage, each value between them is written and read once, beyond L2 if they are many.
    const bool stays_in_l2 = whole_bytes() <= count * 2 * budget;
    const double moves = (stays_in_l2 ? 1 : 8) * double(whole_bytes()) / kCacheLine;
    const double piece_turns = double(ceil_div(pieces_, count));
    const bool by_stage =
        count > 1 && (cycles + moves) / double(count) < piece_turns * piece_cycles();
    for (size_t i = 0; by_stage && i < stages_.size(); ++i)
      whole_stages_.push_back(stages_[i].plan_whole(workers_));
  }

  int64_t workspace_bytes() const {
    return whole_stages_.empty() ? workers_.count() * band_bytes(lines_) : whole_bytes();
  }

  void run() const {
    for (const ChainStage& stage : call_.stages) PackedLayout::check_header(stage.packed);
    const ScratchBuffer<float> line_sums(call_.sums ? images_ * height_ : 0, channels_);
    if (!whole_stages_.empty()) {
      run_stages(line_sums.data());
    } else {
      workers_.for_each(pieces_, [&](int64_t piece) {
        run_lines(Range{0, images_ * height_}.part(piece, pieces_), line_sums.data());
      });
    }
    for (int64_t image = 0; call_.sums && image < images_; ++image) {
      add_rows(&line_sums[image * height_ * channels_], height_,
               call_.sums->as<float>() + image * channels_);
    }
  }

 private:
  // The cycles of the longest piece, which computes the lines above its own first one again.
  double piece_cycles() const {
    int64_t lines = ceil_div(images_ * height_, pieces_);
    const int64_t whole_images = lines / height_;
    lines %= height_;
    double cycles = 0;
    for (size_t i = stages_.size(); i-- > 0; lines = lines ? stages_[i].reach(lines) : 0) {
      const double share = double(lines) / double(stages_[i].output_lines()) + double(whole_images);
      cycles += stages_[i].cycles() * share / double(images_);
    }
    return cycles;
  }

  int64_t whole_size(size_t stage) const {
    return has_band(stage) ? stages_[stage].input_size() : 0;
  }
  int64_t whole_bytes() const {
    int64_t values = 0;
    for (size_t i = 0; i < stages_.size(); ++i) values += whole_size(i);
    return checked_product(values, sizeof(float));
  }

  void run_stages(float* line_sums) const {
    std::deque<ScratchBuffer<float>> inputs;
    for (size_t i = 0; i < stages_.size(); ++i) inputs.emplace_back(whole_size(i));
    float *const x = call_.x->as<float>(), *const y = call_.y->as<float>();
    const auto for_lines = [&](const Tensor& images, auto body) {
      const int64_t line = images.shape[3] * images.shape[4];
      workers_.for_cost(double(images.shape.elements()) / 2)
          .for_ranges(images_ * images.shape[2], 1, [&](Range lines) {
            for (int64_t i = lines.begin; i < lines.end; ++i) body(i, i * line);
          });
    };
    if (call_.gate) {
      for_lines(*call_.x, [&](int64_t line, int64_t at) {
        apply_gate(line / call_.x->shape[2], x + at, &inputs[0][at], call_.x->shape[3]);
      });
    }
    for (size_t i = 0; i < stages_.size(); ++i) {
      whole_stages_[i](has_band(i) ? inputs[i].data() : x,
                       i + 1 < stages_.size() ? inputs[i + 1].data() : y);
    }
    if (!call_.sums) return;
    for_lines(*call_.y, [&](int64_t line, int64_t at) {
      add_rows(y + at, width_, line_sums + line * channels_);
    });
  }

  // Without a gate, the first stage reads x where it lies.
  bool has_band(size_t stage) const { return stage > 0 || call_.gate; }

  int64_t band_lines(size_t stage, int64_t lines) const {
    for (size_t i = stages_.size(); i-- > stage;) lines = stages_[i].reach(lines);
    return has_band(stage) ? lines : 0;
  }
  int64_t band_bytes(int64_t lines) const {
    double values = call_.sums ? double(lines * width_ * channels_) : 0;
    for (size_t i = 0; i < stages_.size(); ++i)
      values += double(band_lines(i, lines) * stages_[i].input_line());
    return int64_t(std::min(values * sizeof(float), 0x1p48));
  }

  // `range` numbers y's lines across all images.
  void run_lines(Range range, float* line_sums) const {
    std::deque<Band> bands;
    for (size_t i = 0; i < stages_.size(); ++i)
      bands.emplace_back(band_lines(i, lines_), stages_[i].input_line());
    const int64_t line = width_ * channels_;
    for (int64_t at = range.begin, count; at < range.end; at += count) {
      const int64_t first = at % height_, left = std::min(height_ - first, range.end - at);
      count = std::min({round_up(ceil_div(left, ceil_div(left, lines_)), 2), lines_, left});
      for (size_t i = 0; first == 0 && i < bands.size(); ++i) bands[i].reset();
      float* const target = call_.y->as<float>() + at * line;
      make(stages_.size() - 1, at / height_, {first, first + count}, target, at * line, bands);
      for (int64_t i = 0; call_.sums && i < count; ++i)
        add_rows(target + i * line, width_, line_sums + (at + i) * channels_);
    }
  }

  // Computes some lines of a stage's output, after the lines that they need from earlier stages.
  void make(size_t index, int64_t image, Range lines, float* target, int64_t at,
            std::deque<Band>& bands) const {
    const Stage& stage = stages_[index];
    const Range inputs = stage.inputs_of(lines);
    const CacheResidency cached{has_band(index), index + 1 < stages_.size()};
    const auto x_line = [&](int64_t line) {
      return call_.x->as<float>() + (image * call_.x->shape[2] + line) * stage.input_line();
    };
    if (!has_band(index)) return stage.run(lines, x_line(inputs.begin), target, at, cached);
    Band& band = bands[index];
    const Range missing = band.move_to(inputs);
    if (index > 0) {
      make(index - 1, image, missing, band.at(missing.begin), 0, bands);
    } else {
      apply_gate(image, x_line(missing.begin), band.at(missing.begin),
                 missing.size() * call_.x->shape[3]);
    }
    stage.run(lines, band.at(inputs.begin), target, at, cached);
  }

  void apply_gate(int64_t image, const float* from, float* to, int64_t pixels) const {
    const int64_t width = call_.x->shape[4];
    const float* const gate = call_.gate->as<float>() + image * width;
    for (; pixels > 0; --pixels, from += width, to += width) {
      for_vectors<float>(width, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        prefetch(from + i, 64 * kCacheLine / sizeof(float));
        store(to + i, load(from + i, lanes) * load(gate + i, lanes), lanes);
      });
    }
  }

  // A few rows at a time, so that the rounding error does not grow with a long line.
  void add_rows(const float* from, int64_t rows, float* total) const {
    constexpr int64_t kAtOnce = 32;
    const int64_t width = channels_;
    for_vectors<float>(width, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      Vec<float> run{}, sum{};
      for (int64_t first = 0; first < rows; first += kAtOnce) {
        for (int64_t row = first; row < std::min(first + kAtOnce, rows); ++row)
          run += load(from + row * width + i, lanes);
        kahan_add(run, sum);
      }
      store(total + i, sum + run, lanes);
    });
  }

  ConvChainCall call_;
  std::vector<Stage> stages_;
  Workers workers_;
  int64_t images_, height_, width_, channels_;  // of y
  int64_t pieces_;
  std::vector<std::function<void(float*, float*)>> whole_stages_;  // empty if it runs in bands
  int64_t lines_ = 1;                                              // of y, in a band
};

Plan plan(const Call& call, const Context& context) {
  const auto chain = std::make_shared<const Chain>(call, context);
  return {"bands", [chain] { chain->run(); }, "", chain->workspace_bytes()};
}

const RegisterOp kTarget{"conv_chain", plan};

}  // namespace
}  // namespace jaxops::cpu

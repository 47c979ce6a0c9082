// Cuts a batch into bands, and moves each through float32 scratch.
#include "ffi/cpu/ops/conv/bands.h"

#include "ffi/cpu/ops/conv/blocking.h"
#include "ffi/cpu/runtime/partial_sums.h"

namespace jaxops::cpu {
namespace {

// Some lines of one image, or a few whole images of a dense batch.
struct Piece {
  int64_t image, images;
  Range lines;  // of the target
};

// How many of the target's lines make a band. Beyond the image's own, they count whole images.
int64_t lines_per_band(const Layer& layer, const Image& image, int64_t workers) {
  const int axis = layer.first_axis();
  const int64_t lines = std::max<int64_t>(layer.target_size(image)[axis], 1);
  const double values = double(volume(image.input) * layer.input_channels +
                               volume(image.output) * layer.output_channels);
  const double room = std::min(double(layer.machine.caches.l2) / 2 / sizeof(float),
                               layer.values() / double(workers == 1 ? 1 : 4 * workers));
  // The lines that a window shares with the next band are widened twice.
  const int64_t least = std::min(std::max<int64_t>(layer.extent(axis) - 1, 1), lines);
  return std::max(int64_t(room / std::max(values, 1.0) * double(lines)), least);
}

std::vector<Piece> cut(const Layer& layer, const ImageList& images, int64_t workers) {
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < images.size();) {
    const Spatial size = layer.target_size(images[i]);
    const int64_t lines = size[layer.first_axis()],
                  most = lines_per_band(layer, images[i], workers);
    const int64_t count = images.uniform() ? std::clamp<int64_t>(most / std::max<int64_t>(lines, 1),
                                                                 1, images.size() - i)
                                           : 1;
    const Split bands = Split::at_most(lines, most, most > 2 ? 2 : 1);
    for (int64_t band = 0; volume(size) && band < bands.parts; ++band)
      pieces.push_back({i, count, bands[band]});
    i += count;
  }
  return pieces;
}

// The piece as a dense layer of its own, in float32.
Layer layer_of(const Layer& whole, const Image& band, int64_t images) {
  Layer layer = whole;
  layer.images = images;
  layer.typical_input = band.input, layer.typical_output = band.output;
  layer.typical_padding = band.low_padding;
  layer.ragged = false;
  layer.types = {};
  return layer;
}

// Where a piece's part of x or y lies.
struct Place {
  int64_t first;
  StoredRows rows;

  Place(const Layer& layer, const Image& image, const Image& band, int64_t images, bool is_x) {
    const int64_t channels = is_x ? layer.input_channels : layer.output_channels;
    const int64_t start = is_x ? image.input_start : image.output_start;
    const int64_t skipped = (is_x ? band.input_start : band.output_start) - start;
    const int64_t all = volume(is_x ? image.input : image.output);
    const int64_t own = volume(is_x ? band.input : band.output);
    const int64_t planes = layer.channels_first ? channels : 1, width = channels / planes;
    first = start * channels + skipped * width;
    rows = {own * width, images * planes, all * width, own * width};
  }

  int64_t size() const { return rows.size * rows.count; }
};

// For a kernel gradient, it adds to `w`.
void run_piece(const Runner<float>& run, const ConvProblem<float>& problem, const Piece& piece,
               float* w) {
  const Image image = problem.images[piece.image], band = problem.layer.band_of(image, piece.lines);
  const Layer layer = layer_of(problem.layer, band, piece.images);
  const ImageList images = layer.typical_images();
  const Place x(layer, image, band, piece.images, true), y(layer, image, band, piece.images, false);
  const Place &source = layer.is_input_grad() ? y : x, &target = layer.is_input_grad() ? x : y;
  const Epilogue<float>& whole = problem.epilogue;
  const ScratchBuffer<float> from(source.size()), to(target.size());
  const ScratchBuffer<float> other(layer.is_kernel_grad() ? layer.kernel_size()
                                   : whole.residual       ? target.size()
                                                          : 0);
  (problem.source() + source.first).read(from.data(), source.rows);
  if (layer.is_kernel_grad()) {
    if (source.size() == 0) return;
    (problem.y + y.first).read(to.data(), y.rows);
    run({layer, images, from.data(), other.data(), to.data(), {}, nullptr, {true, true}},
        Workers());
    return accumulate(w, other.data(), layer.kernel_size());
  }
  if (whole.residual) (whole.residual + y.first).read(other.data(), y.rows);
  const ConvProblem<float> wide{
      layer,
      images,
      (layer.is_input_grad() ? to : from).data(),
      w,
      (layer.is_input_grad() ? from : to).data(),
      {whole.bias, whole.residual ? other.data() : nullptr, whole.activation},
      problem.packed,
      {true, true}};
  if (source.size() > 0) {
    run(wide, Workers());
  } else {
    zero(to.data(), target.size());
    if (!layer.is_input_grad()) apply_epilogue_to_zeros(wide);
  }
  (problem.target() + target.first).write(to.data(), target.rows);
}

}  // namespace

std::optional<Estimate> estimate_in_bands(const ConvAlgorithm<float>& algorithm, const Layer& layer,
                                          int64_t workers) {
  const Image image = layer.typical_images()[0];
  const int axis = layer.first_axis();
  const int64_t lines = std::max<int64_t>(layer.target_size(image)[axis], 1);
  const int64_t most = std::min(lines_per_band(layer, image, workers), lines * layer.images);
  // One from the middle, since the first may lie in the padding.
  const int64_t own = std::min(most, lines), first = (lines - own) / 2;
  Image band = layer.band_of(image, {first, first + own});
  for (Spatial* size : {&band.input, &band.output})
    (*size)[axis] = std::max<int64_t>((*size)[axis], 1);
  const Layer piece = layer_of(layer, band, most / own);
  const auto each = algorithm.estimate(piece, 1);
  if (!each) return std::nullopt;
  const double pieces = double(lines * layer.images) / double(own * piece.images);
  Estimate all = *each;
  all.work = {};
  all.work.add(each->work, pieces);
  all.work.add(Cost::kCopy, pieces * piece.values() / kLanes<float>);
  all.work.add(Cost::kCopy,
               layer.is_kernel_grad() * pieces * double(layer.kernel_size()) / kLanes<float>);
  all.workspace_bytes = workers * (each->workspace_bytes + int64_t(4 * piece.values()));
  all.work_items = 0;
  return all;
}

void run_in_bands(const Runner<float>& run, const ConvProblem<float>& problem,
                  const Workers& workers) {
  const std::vector<Piece> pieces = cut(problem.layer, problem.images, workers.count());
  const int64_t count = int64_t(pieces.size()), size = problem.layer.kernel_size();
  if (!problem.layer.is_kernel_grad()) {
    const ScratchBuffer<float> packed(problem.w.converts() ? size : 0);
    if (problem.w.converts()) problem.w.read(packed.data(), {size});
    float* const w = problem.w.converts() ? packed.data() : problem.w.wide();
    return workers.for_each(count, [&](int64_t i) { run_piece(run, problem, pieces[i], w); });
  }
  const int64_t parts =
      std::max(count_parts(count, 4, 1, workers.count()), ceil_div(count, kBlocksPerSum));
  const PartialSums<float> partial(problem.w, size, parts);
  workers.for_each(parts, [&](int64_t part) {
    zero(partial[part], size);
    const Range own = Range{0, count}.part(part, parts);
    for (int64_t i = own.begin; i < own.end; ++i) run_piece(run, problem, pieces[i], partial[part]);
  });
  partial.add_up(workers);
}

}  // namespace jaxops::cpu

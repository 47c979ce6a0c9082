// The input gradient as a GEMM followed by col2im, for input channels too few to fill a vector.
// Each pixel of dy is multiplied out to its whole window, taps and channels side by side, and added
// to dx.
//
// An item owns some lines of dx along the first spatial axis, and computes every window that
// reaches them, so no two items write the same memory.
#include <cmath>

#include "ffi/cpu/batch/grid.h"
#include "ffi/cpu/ops/conv/blocking.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kRows = 8 * kTileRows, kMaxColumns = 4096;

int64_t count_columns(const Layer& layer) { return layer.taps() * layer.input_channels; }

// Adds the windows of `length` outputs along one line, starting at `at`, to the `box` of dx.
template <typename T>
void scatter(const Layer& layer, const Image& image, const std::array<Range, 3>& box,
             const Spatial& at, int64_t length, const T* windows, int64_t pitch, T* dx,
             const T* owned_end, std::vector<std::pair<T*, int64_t>>& lines) {
  const int64_t channels = layer.input_channels, taps = layer.window[2];
  const auto reach = [&](int axis, int64_t tap) {
    return at[axis] * layer.strides[axis] - image.low_padding[axis] + tap * layer.dilation[axis];
  };
  lines.clear();
  for (int64_t i = 0; i < layer.window[0]; ++i) {
    for (int64_t j = 0; j < layer.window[1]; ++j) {
      const int64_t depth = reach(0, i), row = reach(1, j);
      if (!inside(depth - box[0].begin, box[0].size()) ||
          !inside(row - box[1].begin, box[1].size())) {
        continue;
      }
      lines.emplace_back(dx + (depth * image.input[1] + row) * image.input[2] * channels,
                         (i * layer.window[1] + j) * taps * channels);
    }
  }
  const int64_t span = layer.dilation[2] == 1 ? taps : 1, stride = layer.strides[2];
  const Range columns = box[2];
  // Lines innermost: neighbouring windows overlap, and would wait for each other's stores.
  for (int64_t tap = 0; tap < taps; tap += span) {
    int64_t column = reach(2, tap);
    for (int64_t pixel = 0; pixel < length; ++pixel, column += stride) {
      const int64_t first = std::max(column, columns.begin);
      const int64_t size = (std::min(column + span, columns.end) - first) * channels;
      if (size <= 0) continue;
      const T* window = windows + pixel * pitch + (tap + first - column) * channels;
      for (const auto& [line, offset] : lines) {
        T* to = line + first * channels;
        const T* from = window + offset;
        if (owned_end - to < size + kLanes<T>) {
          accumulate(to, from, size);
          continue;
        }
        for_vectors<T>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
          store(to + i, load(to + i) + load(from + i, lanes));
        });
      }
    }
  }
}

template <typename T>
void run(const ConvProblem<T>& problem, const Workers& workers) {
  const Layer& layer = problem.layer;
  const int axis = 3 - int(layer.rank);
  const int64_t columns = count_columns(layer), depth = layer.output_channels;
  const ScratchBuffer<T> packed(RightMatrix<T>::packed_size(depth, columns));
  const auto kernel = RightMatrix<T>::packed(packed.data(), depth, columns);
  pack_panels(packed.data(), kernel, problem.w, depth, depth, columns, true);
  const PositionGrid lines(problem.images, [&](const Image& image) {
    return Spatial{1, 1, volume(image.input) ? image.input[axis] : 0};
  });
  const int64_t pitch = padded_pitch<T>(columns), stride = layer.strides[axis];
  const int64_t extent = (layer.window[axis] - 1) * layer.dilation[axis] + 1;
  // Windows that straddle a cut are computed twice, so cuts stay several windows apart.
  const int64_t pieces = std::min(workers.pieces(lines.size()),
                                  round_up(ceil_div(lines.size(), 16 * extent), workers.count()));

  workers.for_each(pieces, [&](int64_t piece) {
    const ScratchBuffer<T> windows(kRows, pitch);
    std::vector<std::pair<T*, int64_t>> line_list;
    Prefetcher prefetcher;
    const Range range = Range{0, lines.size()}.part(piece, pieces);
    lines.for_runs(range, [&](int64_t index, const Spatial& start, int64_t count) {
      const Image image = problem.images[index];
      std::array<Range, 3> box{{{0, image.input[0]}, {0, image.input[1]}, {0, image.input[2]}}};
      const Range owned = box[axis] = {start[2], start[2] + count};
      T* dx = problem.x.wide() + image.input_start * layer.input_channels;
      const int64_t line_size = volume(image.input) / image.input[axis] * layer.input_channels;
      std::memset(dx + owned.begin * line_size, 0, count * line_size * sizeof(T));
      if (volume(image.output) == 0) return;
      const int64_t padding = image.low_padding[axis];
      const int64_t line_outputs = volume(image.output) / image.output[axis];
      const auto clip = [&](int64_t line) {
        return std::clamp<int64_t>(line, 0, image.output[axis]) * line_outputs;
      };
      const int64_t end = clip(floor_div(owned.end - 1 + padding, stride) + 1);
      for (int64_t first = clip(ceil_div(owned.begin + padding - extent + 1, stride)); first < end;
           first += kRows) {
        const int64_t rows = std::min(kRows, end - first), width = image.output[2];
        const T* dy = problem.y.wide() + (image.output_start + first) * depth;
        prefetcher.clear();
        prefetcher.add(dy + rows * depth, std::min(kRows, end - first - rows) * depth);
        prefetcher.pace(rows * columns * depth);
        multiply({rows, columns, depth}, LeftMatrix<T>{dy, depth, 1}, kernel, windows.data(), pitch,
                 false, &prefetcher);
        for (int64_t row = 0, length; row < rows; row += length) {
          const int64_t line = (first + row) / width;
          const Spatial at{line / image.output[1], line % image.output[1], (first + row) % width};
          length = std::min(rows - row, width - at[2]);
          scatter(layer, image, box, at, length, &windows[row * pitch], pitch, dx,
                  dx + owned.end * line_size, line_list);
        }
      }
    });
  });
}

template <typename T>
std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  const int64_t columns = count_columns(layer);
  if (!layer.is_input_grad() || layer.groups != 1 || columns > kMaxColumns ||
      layer.channels_first) {
    return std::nullopt;
  }
  const int64_t span = layer.dilation[2] == 1 ? layer.window[2] : 1;
  const double rows = layer.output_pixels(), segments = rows * double(layer.taps() / span);
  const double per_image = double(std::max<int64_t>(volume(layer.typical_output), 1));
  const double block_rows = per_image / std::ceil(per_image / kRows);
  const double kernel_vectors = double(layer.kernel_size()) / kLanes<T>;
  Work work =
      product_work<T>(rows / block_rows, block_rows, columns, double(layer.output_channels));
  work.add(Cost::kScatterLine, segments);
  work.add(Cost::kScatter, segments * double(ceil_div(span * layer.input_channels, kLanes<T>)));
  work.add(Cost::kPackTransposed, kernel_vectors * double(workers));  // the others wait
  work.add(Cost::kFarVector,
           exceeds_l2(layer, kernel_vectors) * kernel_vectors * rows / block_rows);
  const int64_t workspace = RightMatrix<T>::packed_size(layer.output_channels, columns) +
                            workers * kRows * padded_pitch<T>(columns);
  return Estimate{work, workspace * int64_t(sizeof(T))};
}

}  // namespace

template <typename T>
ConvAlgorithm<T> col2im() {
  return {"col2im", "kernel to panels", estimate<T>, run<T>};
}

template ConvAlgorithm<float> col2im();
template ConvAlgorithm<double> col2im();

}  // namespace jaxops::cpu

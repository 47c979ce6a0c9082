// The indirection buffer, as in XNNPACK: a table of pointers through which the GEMM reads each
// patch (the source under one window) in place, so that no im2col matrix is built.
#pragma once

#include "ffi/cpu/ops/conv/blocking.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

// One K block of the GEMM: some lines of taps, some taps of one line, or some channels of one tap.
struct PatchChunk {
  Range taps, channels;
  int64_t span;  // the taps in a segment: the contiguous values behind one pointer

  int64_t depth() const { return taps.size() * channels.size(); }
  int64_t segments() const { return taps.size() / span; }
  int64_t segment_length() const { return span * channels.size(); }
};

class PatchChunks {
 public:
  PatchChunks(const Layer& layer, const Subconv& subconv, int64_t limit)
      : lines_(Split::at_most(subconv.taps[0] * subconv.taps[1],
                              limit / (subconv.taps[2] * layer.group_sources()))),
        columns_(Split::at_most(subconv.taps[2], limit / layer.group_sources())),
        channels_(Split::at_most(layer.group_sources(), limit, 16)),
        // Neighbouring taps read neighbouring memory. Joining them costs a copy at the image's
        // edges, which only short segments repay.
        joins_(layer.groups == 1 && subconv.tap_step[2] == 1 && layer.group_sources() < 32 &&
               channels_.parts == 1) {}

  int64_t size() const { return lines_.parts * columns_.parts * channels_.parts; }
  PatchChunk largest() const { return (*this)[0]; }
  PatchChunk operator[](int64_t i) const {
    const int64_t taps = i / channels_.parts, width = columns_.size;
    const Range lines = lines_[taps / columns_.parts], columns = columns_[taps % columns_.parts];
    return {{lines.begin * width + columns.begin, (lines.end - 1) * width + columns.end},
            channels_[i % channels_.parts],
            joins_ ? columns.size() : 1};
  }

  // The work of locating all chunks of `rows` patches that lie in `runs` runs.
  Work locate_work(double rows, double runs) const {
    const int64_t segments = lines_.size * (joins_ ? columns_.parts : columns_.size);
    Work work;
    work.add(Cost::kLocate, rows * double(segments));
    work.add(Cost::kRun, runs * double(segments));
    return work;
  }

 private:
  Split lines_, columns_, channels_;
  bool joins_;
};

template <typename T>
class IndirectionBuffer {
 public:
  // For up to `rows` patches at a time. A 16-bit source is packed as it is located, up to
  // `widened_channels` at a time.
  IndirectionBuffer(const ConvProblem<T>& problem, const Subconv& subconv,
                    const PatchChunk& largest, int64_t rows, int64_t widened_channels)
      : subconv_(subconv),
        source_(problem.source()),
        width_(problem.layer.source_channels()),
        widened_width_(std::min(width_, widened_channels)),
        pitch_(rows),
        starts_(largest.segments(), rows),
        zeros_(largest.span, width_),
        edges_(largest.span > 1 || source_.converts() ? rows : 0, largest.taps.size(),
               widened_width_) {
    zero(zeros_.data(), largest.span * width_);
  }

  // Fills in the pointers to the chunk's taps in the runs' patches. They serve all channels, or if
  // the source converts, only these.
  void locate(const std::vector<PixelRun>& runs, const PatchChunk& chunk, Range channels) {
    if (!source_.converts()) channels = {0, width_};
    first_channel_ = channels.begin;
    const int64_t span = chunk.span, step = subconv_.source_step[2], width = channels.size();
    const auto pixel = [&](int64_t index) { return source_ + (index * width_ + channels.begin); };
    const T* const zeros = zeros_.data();
    T* edge = edges_.data();
    Spatial tap = subconv_.tap_at(chunk.taps.begin);
    for (int64_t segment = 0, count = chunk.segments(); segment < count; ++segment) {
      const Spatial offset{tap[0] * subconv_.tap_step[0], tap[1] * subconv_.tap_step[1],
                           tap[2] * subconv_.tap_step[2]};
      const T** to = &starts_[segment * pitch_];
      for (const PixelRun& run : runs) {
        const int64_t line =
            run.view.source_line(run.source[0] + offset[0], run.source[1] + offset[1]);
        const int64_t columns = line < 0 ? 0 : run.view.source_size[2];
        const T** const end = to + run.length;
        for (int64_t column = run.source[2] + offset[2]; to < end; column += step) {
          if (column >= 0) {
            const T** const first = to;
            const int64_t first_pixel = line + column;
            for (; to < end && column + span <= columns; column += step) {
              *to++ = source_.wide() + (line + column) * width;
            }
            if (source_.converts() && to > first)
              edge = widen(pixel(first_pixel), span, width, first, to - first, edge);
            if (to == end) break;
          }
          const int64_t first = not_negative(column), last = std::min(column + span, columns);
          *to++ = first < last ? edge : zeros;
          if (first >= last) continue;
          zero(edge, span * width);
          pixel(line + first).read(edge + (first - column) * width, {(last - first) * width});
          edge += span * width;
        }
      }
      if ((tap[2] += span) < subconv_.taps[2]) continue;
      tap = tap[1] + 1 < subconv_.taps[1] ? Spatial{tap[0], tap[1] + 1, 0}
                                          : Spatial{tap[0] + 1, 0, 0};
    }
  }

  // A row for each patch, from source channel `channel` on.
  LeftRows<T> rows(const PatchChunk& chunk, int64_t channel) const {
    return {starts_.data(), pitch_, chunk.segment_length(), channel - first_channel_,
            zeros_.data()};
  }
  // One segment, with a column for each patch.
  LeftColumns<T> columns(int64_t segment, int64_t channel) const {
    return {&starts_[segment * pitch_], channel - first_channel_};
  }

 private:
  // Copies `count` neighbouring segments to `edge`, and points `starts` there. Returns their end.
  T* widen(Stored<T> from, int64_t span, int64_t width, const T** starts, int64_t count,
           T* edge) const {
    // Segments that overlap share one copy.
    const int64_t step = subconv_.source_step[2], apart = std::min(step, span) * width;
    const int64_t size = (count - 1) * apart + span * width;
    const bool has_gaps = span == 1 || step > span;
    from.read(edge,
              has_gaps ? StoredRows{span * width, count, step * width_, apart} : StoredRows{size});
    for (int64_t i = 0; i < count; ++i) starts[i] = edge + i * apart;
    return edge + size;
  }

  const Subconv& subconv_;
  Stored<T> source_;
  int64_t width_, widened_width_, pitch_, first_channel_ = 0;
  ScratchBuffer<const T*> starts_;
  ScratchBuffer<T> zeros_, edges_;  // for segments that lie in the padding, and for copies
};

}  // namespace jaxops::cpu

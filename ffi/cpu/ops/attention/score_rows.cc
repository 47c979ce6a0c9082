// Chooses a score loop's blocks and tiles, and moves values into and out of the tiles.
#include "ffi/cpu/ops/attention/score_rows.h"

#include "ffi/cpu/vector/masks.h"

namespace jaxops::cpu {
namespace {

using Result = ScoreLoopCall::Result;

float value_at(const Tensor& tensor, int64_t offset) {
  return tensor.type == DataType::kBool ? float(tensor.as<uint8_t>()[offset] != 0)
                                        : Stored<float>(tensor).get(offset);
}

// Writes whole vectors.
void read_row(float* to, const Tensor& tensor, int64_t offset, int64_t size) {
  if (tensor.type == DataType::kBool) {
    const uint8_t* const from = tensor.as<uint8_t>() + offset;
    return for_vectors<float>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      store(to + i, load_mask<float>(from + i, lanes) ? splat(1.0f) : Vec<float>{});
    });
  }
  (Stored<float>(tensor) + offset).visit([=](auto from) {
    for_vectors<float>(
        size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA { store(to + i, read(from + i, lanes)); });
  });
}

}  // namespace

ScoreLayout::ScoreLayout(const ScoreLoopCall& loop, const Caches& caches)
    : schedule(loop.program),
      pitch(score_pitch<float>(loop.columns)),
      buffers(int(loop.sources.size())) {
  // A product's weights overwrite scores that no later step reads.
  std::vector<bool> taken(loop.sources.size());
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const std::vector<int>& later = schedule.read_later[i];
    int source = 0;
    while (source < int(taken.size()) &&
           (taken[source] || std::count(later.begin(), later.end(), source)))
      ++source;
    const bool is_product = loop.results[i].kind != Result::kValues;
    const bool reuses = is_product && source < int(taken.size());
    if (reuses) taken[source] = true;
    buffer_of.push_back(reuses ? source : is_product ? buffers++ : -1);
  }
  const int64_t fitting = caches.l2 / 2 / (buffers * pitch * int64_t(sizeof(float)));
  blocks = Split::at_most(loop.rows, std::clamp(fitting, kBandRows, 2 * kBandRows), kTileRows);
  const int64_t room = std::clamp<int64_t>(caches.l1 / 4 / schedule.places, 512, 1024);
  tile_size = round_up(std::max(room, pitch), 16) + 16;
}

ScoreRows::ScoreRows(const ScoreLoopCall& loop, const ScoreLayout& layout)
    : loop_(loop),
      layout_(layout),
      buffers_(layout.buffers, layout.block_size()),
      tiles_(layout.schedule.places, layout.tile_size),
      offsets_(loop.reads.size()),
      reductions_(loop.program.values()) {
  for (int place = 0; place < layout.schedule.places; ++place) places_.push_back(tile_of(place));
  const LoopProgram& program = loop.program;
  for (size_t i = 0; i < program.constants.size(); ++i)
    fill(tile_of(int(program.inputs.size() + i)), program.constants[i], layout.tile_size);
}

void ScoreRows::read(size_t index, int64_t first, const TileShape& tile) {
  const ScoreLoopCall::Array& array = loop_.reads[index];
  float* const to = tile_of(int(loop_.sources.size() + index));
  if (!array.row_stride && !array.column_stride)
    return fill(to, value_at(*array.tensor, first), tile.rows * tile.pitch);
  for (int64_t r = 0; r < tile.rows; ++r, first += array.row_stride) {
    if (array.column_stride) {
      read_row(to + r * tile.pitch, *array.tensor, first, tile.columns);
    } else {
      to[r] = value_at(*array.tensor, first);
    }
  }
}

void ScoreRows::write(size_t index, float* to, const TileShape& tile) const {
  const Result& result = loop_.results[index];
  const int summed = layout_.schedule.summed_from[index];
  const float* const from = places_[summed < 0 ? layout_.schedule.first_result + index : summed];
  const bool adds = result.is_shared || result.sums_rows();
  for (int64_t r = 0; r < tile.rows; ++r, to += result.row_stride) {
    const float* const row = from + r * tile.pitch;
    if (result.column_stride) {
      adds ? accumulate(to, row, tile.columns) : copy(to, row, tile.columns);
    } else {
      const float value = summed < 0 ? from[r] : sum_of(row, tile.columns);
      *to = adds ? *to + value : value;
    }
  }
}

void ScoreRows::run(const ScoreLoopCall::Slice& slice, Range rows, Range columns,
                    const Stored<float>* targets) {
  const int64_t pitch = buffer(0, columns.size()).line_step;
  const int64_t most = std::min((layout_.tile_size - 16) / pitch, rows.size());
  for (size_t i = 0; i < loop_.reads.size(); ++i) {
    const ScoreLoopCall::Array& array = loop_.reads[i];
    offsets_[i] = loop_.offset_of(array, slice) + rows.begin * array.row_stride +
                  columns.begin * array.column_stride;
    if (!array.row_stride) read(i, offsets_[i], {most, columns.size(), pitch});
  }
  std::fill(reductions_.begin(), reductions_.end(), Interval::empty());
  TilePrefetcher idle;
  for (int64_t first = 0; first < rows.size(); first += most) {
    const TileShape tile{std::min(most, rows.size() - first), columns.size(), pitch};
    const auto part_of = [&](int index) { return buffer(index, columns.size())[first]; };
    for (size_t i = 0; i < loop_.sources.size(); ++i) places_[i] = part_of(int(i));
    for (size_t i = 0; i < loop_.reads.size(); ++i) {
      if (const int64_t stride = loop_.reads[i].row_stride)
        read(i, offsets_[i] + first * stride, tile);
    }
    for (size_t i = 0; i < loop_.results.size(); ++i) {
      if (layout_.buffer_of[i] >= 0)
        places_[layout_.schedule.first_result + i] = part_of(layout_.buffer_of[i]);
    }
    for (const TilePass& pass : layout_.schedule.passes) {
      run_pass(pass, places_.data(), tile, idle);
      for (int64_t r = 0;
           pass.kind == TilePass::kReduce && columns.size() < slice.columns && r < tile.rows; ++r)
        reductions_[pass.value].include(places_[pass.to][r]);
    }
    for (size_t i = 0; i < loop_.results.size(); ++i) {
      if (layout_.buffer_of[i] < 0)
        write(i, targets[i].wide() + (rows.begin + first) * loop_.results[i].row_stride, tile);
    }
  }
}

}  // namespace jaxops::cpu

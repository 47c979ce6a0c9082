// Chooses a score loop's blocks and tiles, and moves values into and out of the tiles.
#include "ffi/cpu/ops/attention/score_rows.h"

#include "ffi/cpu/vector/masks.h"

namespace jaxops::cpu {
namespace {

using Result = ScoreLoopCall::Result;

float value_at(const Tensor& tensor, int64_t offset) {
  return tensor.type == DataType::kBool ? float(tensor.as<uint8_t>()[offset] != 0)
                                        : tensor.as<float>()[offset];
}

// Writes whole vectors.
void read_row(float* to, const Tensor& tensor, int64_t offset, int64_t size) {
  if (tensor.type == DataType::kBool) {
    const uint8_t* const from = tensor.as<uint8_t>() + offset;
    return for_vectors<float>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      store(to + i, load_mask<float>(from + i, lanes) ? splat(1.0f) : Vec<float>{});
    });
  }
  const float* const from = tensor.as<float>() + offset;
  for_vectors<float>(
      size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA { store(to + i, load(from + i, lanes)); });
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
  tile_rows = std::clamp<int64_t>(room / pitch, 1, blocks.largest());
}

ScoreRows::ScoreRows(const ScoreLoopCall& loop, const ScoreLayout& layout)
    : loop_(loop),
      layout_(layout),
      buffers_(layout.buffers, layout.block_size()),
      tiles_(layout.schedule.places, layout.tile_size()),
      offsets_(loop.reads.size(), -1) {
  for (int place = 0; place < layout.schedule.places; ++place) places_.push_back(tile_of(place));
  const LoopProgram& program = loop.program;
  for (size_t i = 0; i < program.constants.size(); ++i)
    fill(tile_of(int(program.inputs.size() + i)), program.constants[i], layout.tile_size());
}

void ScoreRows::start_slice(int64_t slice) {
  for (size_t i = 0; i < loop_.reads.size(); ++i) {
    const int64_t offset = loop_.offset_of(loop_.reads[i], slice);
    if (std::exchange(offsets_[i], offset) != offset && !loop_.reads[i].row_stride)
      read(i, {0, layout_.tile_rows});
  }
}

void ScoreRows::read(size_t index, Range rows) {
  const ScoreLoopCall::Array& array = loop_.reads[index];
  float* const tile = tile_of(int(loop_.sources.size() + index));
  const int64_t first = offsets_[index] + rows.begin * array.row_stride;
  if (!array.row_stride && !array.column_stride)
    return fill(tile, value_at(*array.tensor, first), layout_.tile_size());
  for (int64_t r = 0; r < rows.size(); ++r) {
    const int64_t offset = first + r * array.row_stride;
    if (array.column_stride) {
      read_row(tile + r * layout_.pitch, *array.tensor, offset, loop_.columns);
    } else {
      tile[r] = value_at(*array.tensor, offset);
    }
  }
}

void ScoreRows::write(size_t index, Range rows, float* target) const {
  const Result& result = loop_.results[index];
  const int summed = layout_.schedule.summed_from[index];
  const float* const tile = places_[summed < 0 ? layout_.schedule.first_result + index : summed];
  const bool adds = result.is_shared || result.sums_rows();
  for (int64_t r = 0; r < rows.size(); ++r) {
    float* const to = target + (rows.begin + r) * result.row_stride;
    const float* const row = tile + r * layout_.pitch;
    if (result.column_stride) {
      adds ? accumulate(to, row, loop_.columns) : copy(to, row, loop_.columns);
    } else {
      const float value = summed < 0 ? tile[r] : sum_of(row, loop_.columns);
      *to = adds ? *to + value : value;
    }
  }
}

void ScoreRows::run(Range rows, float* const* targets) {
  TilePrefetcher idle;
  for (int64_t first = 0; first < rows.size(); first += layout_.tile_rows) {
    const Range tile =
        Range{first, std::min(first + layout_.tile_rows, rows.size())}.shifted(rows.begin);
    for (size_t i = 0; i < loop_.sources.size(); ++i) places_[i] = buffer(int(i))[first];
    for (size_t i = 0; i < loop_.reads.size(); ++i) {
      if (loop_.reads[i].row_stride) read(i, tile);
    }
    for (size_t i = 0; i < loop_.results.size(); ++i) {
      if (layout_.buffer_of[i] >= 0)
        places_[layout_.schedule.first_result + i] = buffer(layout_.buffer_of[i])[first];
    }
    for (const TilePass& pass : layout_.schedule.passes)
      run_pass(pass, places_.data(), {tile.size(), loop_.columns, layout_.pitch}, idle);
    for (size_t i = 0; i < loop_.results.size(); ++i) {
      if (layout_.buffer_of[i] < 0) write(i, tile, targets[i]);
    }
  }
}

}  // namespace jaxops::cpu

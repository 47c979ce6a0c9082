// Packs a convolution's kernel into GEMM panels, a block at a time.
#pragma once

#include <functional>
#include <tuple>

#include "ffi/cpu/gemm/gemm.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

// A block of the kernel: some taps of a sub-convolution, and some of one group's source and target
// channels.
struct KernelPart {
  const Subconv* subconv;
  Range taps;
  int64_t group;
  Range sources, targets;
};

// The kernel as `direct` packs it: a matrix for each group, with a row for each tap and source.
template <typename T>
PackedMatrices<T> direct_matrices(const Layer& layer, const T* data) {
  return {data, layer.taps() * layer.group_sources(), layer.group_targets()};
}

// Where w holds a weight, and the pitch of its rows, which count taps and then input channels.
template <typename T>
std::pair<Stored<T>, int64_t> locate_weight(const ConvProblem<T>& problem, int64_t group,
                                            int64_t row, int64_t output) {
  const Layer& layer = problem.layer;
  const int64_t width = layer.output_channels;
  if (!layer.in_panels)
    return {problem.w + (row * width + group * (width / layer.groups) + output), width};
  const RightMatrix<T> panel = direct_matrices(layer, problem.w.wide()).part(group, row, output);
  return {{panel.data + output % kPanel<T>, problem.w.storage()}, panel.depth_step};
}

// One tap's weights in w, as a matrix with a row for each input channel. If w is in panels, the
// part must lie within one.
template <typename T>
struct TapMatrix {
  Stored<T> data;
  int64_t rows, columns, pitch;
  bool transposed;  // the rows are targets

  TapMatrix(const ConvProblem<T>& problem, const KernelPart& part, int64_t tap)
      : transposed(problem.layer.is_input_grad()) {
    const Layer& layer = problem.layer;
    const Range inputs = transposed ? part.targets : part.sources;
    const Range outputs = transposed ? part.sources : part.targets;
    const int64_t row =
        part.subconv->kernel_tap(tap) * (layer.input_channels / layer.groups) + inputs.begin;
    std::tie(data, pitch) = locate_weight(problem, part.group, row, outputs.begin);
    rows = inputs.size();
    columns = outputs.size();
  }

  void pack(T* to, const RightMatrix<T>& layout) const {
    pack_panels(to, layout, data, pitch, transposed ? columns : rows, transposed ? rows : columns,
                transposed);
  }
};

template <typename T>
void prefetch_kernel(Prefetcher& prefetcher, const ConvProblem<T>& problem,
                     const KernelPart& part) {
  for (int64_t tap = part.taps.begin; tap < part.taps.end; ++tap) {
    const TapMatrix<T> matrix(problem, part, tap);
    prefetcher.add(matrix.data, matrix.columns, matrix.rows, matrix.pitch);
  }
}

// The packed blocks. If shared, all are packed up front; otherwise each is packed when it is
// needed.
template <typename T>
class KernelBlocks {
 public:
  using Locate = std::function<KernelPart(int64_t block)>;
  using Pack = std::function<void(const KernelPart&, T* to)>;

  KernelBlocks(const ConvProblem<T>& problem, int64_t blocks, int64_t block_size, bool shared,
               const Workers& workers, Locate locate, Pack pack)
      : problem_(problem),
        blocks_(blocks),
        block_size_(block_size),
        shared_(shared),
        locate_(std::move(locate)),
        pack_(std::move(pack)),
        data_(shared ? blocks : 0, block_size) {
    if (!shared) return;
    workers.for_cost(0.3 * double(blocks * block_size)).for_each(blocks, [&](int64_t block) {
      pack_(locate_(block), data_.data() + block * block_size_);
    });
  }

  // The size of the buffer that a worker passes to `get`.
  int64_t private_size() const { return shared_ ? 0 : block_size_; }

  // Blocks are packed on demand when there are few pixels, so the kernel is the memory to wait for.
  // `prefetcher` is therefore pointed at the next block, paced over this one's `products`.
  const T* get(int64_t block, T* buffer, Prefetcher& prefetcher, int64_t products) const {
    if (shared_) return data_.data() + block * block_size_;
    pack_(locate_(block), buffer);
    prefetcher.clear();
    if (block + 1 < blocks_) prefetch_kernel(prefetcher, problem_, locate_(block + 1));
    prefetcher.pace(products);
    return buffer;
  }

 private:
  const ConvProblem<T>& problem_;
  int64_t blocks_, block_size_;
  bool shared_;
  Locate locate_;
  Pack pack_;
  ScratchBuffer<T> data_;
};

}  // namespace jaxops::cpu

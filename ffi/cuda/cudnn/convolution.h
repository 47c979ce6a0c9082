// A convolution or one of its gradients, with cuDNN's algorithms for it.
#pragma once

#include <atomic>

#include "ffi/cuda/cudnn/descriptors.h"
#include "ffi/cuda/cudnn/handle.h"

namespace jaxops::cuda::cudnn {

struct Algorithm {
  Descriptors descriptors;  // its own, since they hold its math type
  int number;
  size_t workspace_bytes;
};

// Those within the settings, best first.
struct Ranking {
  std::vector<Algorithm> algorithms;
  // The first that is not known to fail. Calls start there.
  std::unique_ptr<std::atomic<size_t>> first = std::make_unique<std::atomic<size_t>>(0);
};

// One call's place in the ranking, which is cached by problem, device and settings.
class Convolution {
 public:
  Convolution(const Handle& handle, const Problem& problem, const Settings& settings);

  bool has_algorithm() const { return place_ < ranking_->algorithms.size(); }
  int64_t workspace_bytes() const { return int64_t(ranking_->algorithms[place_].workspace_bytes); }

  // Writes the direction's result, or adds to it. A failure may leave anything there.
  cudnnStatus_t run(const Handle& handle, void* x, void* w, void* y, void* workspace,
                    bool accumulate) const;

  void take_next_algorithm() { ++place_; }
  // Later calls skip what this one skipped. It is for a call that has succeeded: if all fail, the
  // cause may pass.
  void remember() const { *ranking_->first = place_; }

 private:
  Direction direction_;
  DataType type_;
  std::shared_ptr<const Ranking> ranking_;
  size_t place_;
};

}  // namespace jaxops::cuda::cudnn

// Runs a whole call, slice by slice, with the first of cuDNN's algorithms that works.
#pragma once

#include <algorithm>

#include "ffi/cuda/cudnn/convolution.h"
#include "ffi/cuda/cudnn/staging.h"

namespace jaxops::cuda::cudnn {

// One slice of the batch as cuDNN sees it. Its input is ours, moved by `shift`.
struct Framed {
  Problem problem;
  Spatial shift;
};

// cuDNN's workspace for all of a call's attempts, since none is freed before the call ends.
struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;

  bool grow_to(int64_t wanted, const Device& device) {
    try {
      if (wanted > bytes) *this = {device.allocate(wanted), wanted};
    } catch (const std::bad_alloc&) {
      return false;
    }
    return true;
  }
};

// A call in one layout. A failed attempt may have spoilt the result, so the next starts over.
class Attempts {
 public:
  Attempts(const Device& device, const Handle& handle, const ConvCall& conv, const Framed& framed,
           const Settings& settings)
      : device_(device), handle_(handle), conv_(conv), framed_(framed) {
    Problem slice = framed.problem;
    slices_.emplace_back(handle, slice, settings);
    slice.batch = conv.batch % slice.batch;
    if (slice.batch > 0) slices_.emplace_back(handle, slice, settings);
  }

  // Tries the algorithms in turn. If one fails, `failure` says how.
  bool run(bool onto_residual, Workspace& workspace, std::string& failure) {
    if (!has_algorithms()) return false;
    const Problem& p = framed_.problem;
    Staged staged{{device_, p, p.input_channels, conv_.input, p.input, framed_.shift},
                  {device_, p, p.output_channels, conv_.output, conv_.output},
                  {device_, p}};
    // Before the workspace, which unlike these can give way to a smaller one.
    staged.xs.reserve(conv_.x->data);
    staged.ys.reserve(conv_.y->data);
    while (has_algorithms()) {
      Convolution* failed = attempt(staged, onto_residual, workspace, failure);
      if (!failed) return true;
      failed->take_next_algorithm();
    }
    return false;
  }

  void remember() const {
    for (const Convolution& slice : slices_) slice.remember();
  }

 private:
  struct Staged {
    StagedImages xs, ys;
    StagedKernel kernel;
  };

  bool has_algorithms() const {
    return slices_.front().has_algorithm() && slices_.back().has_algorithm();
  }

  // Returns the slice whose algorithm failed, if any.
  Convolution* attempt(Staged& staged, bool onto_residual, Workspace& workspace,
                       std::string& failure) {
    Convolution &full = slices_.front(), &last = slices_.back();
    Convolution& hungrier = last.workspace_bytes() > full.workspace_bytes() ? last : full;
    if (!workspace.grow_to(hungrier.workspace_bytes(), device_)) {
      failure = "no memory for its workspace";
      return &hungrier;
    }
    if (onto_residual) {
      cuda::check(cudaMemcpyAsync(conv_.y->data, conv_.residual->data, conv_.y->bytes(),
                                  cudaMemcpyDeviceToDevice, device_.stream),
                  "copy the residual");
    }
    auto& [xs, ys, kernel] = staged;
    const int64_t slice = framed_.problem.batch;
    const bool to_x = conv_.direction == Direction::kInputGrad;
    const bool to_y = conv_.direction == Direction::kForward;
    const bool to_w = conv_.direction == Direction::kKernelGrad;
    for (int64_t member = 0; member < conv_.members; ++member) {
      char* w = conv_.w->as<char>() + member * kernel.bytes();
      if (!to_w) kernel.send(w);
      for (int64_t first = 0; first < conv_.batch; first += slice) {
        const int64_t images = std::min(slice, conv_.batch - first);
        char* x = conv_.x->as<char>() + (member * conv_.batch + first) * xs.bytes();
        char* y = conv_.y->as<char>() + (member * conv_.batch + first) * ys.bytes();
        Convolution& convolution = images == slice ? full : last;
        const cudnnStatus_t status =
            convolution.run(handle_, to_x ? xs.place(x) : xs.send(x, images), kernel.place(),
                            to_y && !onto_residual ? ys.place(y) : ys.send(y, images),
                            workspace.data, onto_residual || (to_w && first > 0));
        if (status != CUDNN_STATUS_SUCCESS) {
          failure = cudnnGetErrorString(status);
          return &convolution;
        }
        if (to_x) xs.receive(x, images);
        if (to_y) ys.receive(y, images);
      }
      if (to_w) kernel.receive(w);
    }
    return nullptr;
  }

  const Device& device_;
  const Handle& handle_;
  const ConvCall& conv_;
  Framed framed_;
  std::vector<Convolution> slices_;  // a full one, then the last if it is shorter
};

}  // namespace jaxops::cuda::cudnn

// Index and weight arithmetic for resizing along one axis, shared by the CPU and CUDA kernels.
#pragma once

#include "ffi/common/arithmetic.h"
#include "ffi/common/calls/resize.h"

namespace jaxops {

// Position i of y's m lies at (i * step + offset) / unit among x's n. These are integers, so that
// no size is too large to find its neighbours exactly. The source is x, or y if `transposed`.
class ResizeAxis {
 public:
  struct SourceRange {
    int64_t begin, end;
  };

  JAXOPS_HOST_DEVICE ResizeAxis(ResizeMethod method, ResizeCall::Alignment alignment,
                                bool transposed, int64_t source_size, int64_t target_size)
      : transposed_(transposed),
        nearest_(method == ResizeMethod::kNearest),
        n_(transposed ? target_size : source_size),
        m_(transposed ? source_size : target_size),
        step_(n_),
        unit_(m_) {
    const bool is_rounded = alignment >= ResizeCall::Alignment::kEdgesByRatio;
    if (is_rounded && m_ > 0 && n_ != m_) {
      const bool by_ratio = alignment == ResizeCall::Alignment::kEdgesByRatio;
      const float reciprocal = 1.0f / float(m_);
      first_factor_ = by_ratio ? reciprocal * float(n_) : float(n_);
      last_factor_ = by_ratio ? 1.0f : reciprocal;
    }
    if (alignment == ResizeCall::Alignment::kEdges || is_rounded) {
      // Nearest rounds down, so it goes half a pixel further.
      step_ = 2 * n_, unit_ = 2 * m_;
      offset_ = nearest_ ? n_ : n_ - m_;
    } else if (alignment == ResizeCall::Alignment::kCorners) {
      step_ = n_ - 1, unit_ = m_ > 1 ? m_ - 1 : 1;
    }
  }

  // The positions of the source that a position of the target sums, and their weights. None has
  // weight 0, which would let NaN through. The target must not be empty, nor must the source
  // unless this is nearest's gradient.
  JAXOPS_HOST_DEVICE SourceRange span(int64_t at) const {
    return nearest_ ? nearest(at) : linear(at);
  }
  template <typename W>
  JAXOPS_HOST_DEVICE W weight(int64_t source, int64_t target) const {
    if (nearest_) return 1;
    const int64_t apart =
        transposed_ ? place(source) - target * unit_ : place(target) - source * unit_;
    return W(unit_ - (apart < 0 ? -apart : apart)) / W(unit_);
  }

 private:
  JAXOPS_HOST_DEVICE SourceRange nearest(int64_t at) const {
    if (transposed_) return {first_picking(at), first_picking(at + 1)};
    const int64_t found = picked(at);
    return {found, found + 1};
  }
  JAXOPS_HOST_DEVICE int64_t picked(int64_t i) const {
    if (last_factor_ == 0) return (i * step_ + offset_) / unit_;
    return up_to(int64_t((float(i) + 0.5f) * first_factor_ * last_factor_), n_ - 1);
  }
  // The first output position whose nearest input is `position` or a later one.
  JAXOPS_HOST_DEVICE int64_t first_picking(int64_t position) const {
    int64_t i = first_from(position * unit_);
    while (last_factor_ != 0 && i > 0 && picked(i - 1) >= position) --i;
    while (last_factor_ != 0 && i < m_ && picked(i) < position) ++i;
    return i;
  }
  JAXOPS_HOST_DEVICE SourceRange linear(int64_t at) const {
    if (!transposed_) return {place(at) / unit_, ceil_div(place(at), unit_) + 1};
    return {at == 0 ? 0 : first_from((at - 1) * unit_ + 1),
            at == n_ - 1 ? m_ : first_from((at + 1) * unit_)};
  }
  JAXOPS_HOST_DEVICE int64_t place(int64_t i) const {
    return up_to(i * step_ + offset_, (n_ - 1) * unit_);
  }
  JAXOPS_HOST_DEVICE int64_t first_from(int64_t place) const {
    return up_to(ceil_div(place - offset_, step_), m_);
  }
  JAXOPS_HOST_DEVICE static int64_t up_to(int64_t value, int64_t most) {
    return value > most ? most : not_negative(value);
  }

  bool transposed_, nearest_;
  int64_t n_, m_, step_, unit_, offset_ = 0;
  float first_factor_ = 0, last_factor_ = 0;  // their product is n / m, if positions are rounded
};

}  // namespace jaxops

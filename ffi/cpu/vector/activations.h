// SIMD activations and their gradients, with jax.nn's results on NaN and infinities. `gradient`
// takes dy and `saved(x)`: the output, or the input if the derivative cannot be found from the
// output.
#pragma once

#include "ffi/common/calls/activation.h"
#include "ffi/cpu/vector/special.h"

namespace jaxops::cpu {

template <typename T>
struct Activations {
  using V = Vec<T>;

  struct SavesInput {
    JAXOPS_INLINE V saved(V x) const { return x; }
  };

  struct Identity : SavesInput {
    JAXOPS_INLINE V value(V x) const { return x; }
    JAXOPS_INLINE V gradient(V dy, V) const { return dy; }
  };
  // For the next three, `gradient` gives the same result from the input as from the output.
  struct Relu : SavesInput {
    JAXOPS_INLINE V value(V x) const { return max(V{}, x); }
    JAXOPS_INLINE V gradient(V dy, V y) const { return y > 0 ? dy : V{}; }
  };
  struct LeakyRelu : SavesInput {
    T alpha;
    JAXOPS_INLINE V value(V x) const { return x > 0 ? x : x * alpha; }
    JAXOPS_INLINE V gradient(V dy, V saved) const { return saved > 0 ? dy : dy * alpha; }
  };
  struct Relu6 : SavesInput {
    JAXOPS_INLINE V value(V x) const { return min(splat(T(6)), max(V{}, x)); }
    JAXOPS_INLINE V gradient(V dy, V y) const { return ((y > 0) & (y < 6)) ? dy : V{}; }
  };
  struct Elu {
    T alpha;
    JAXOPS_INLINE V value(V x) const { return x > 0 ? x : expm1(min(V{}, x)) * alpha; }
    JAXOPS_INLINE V saved(V x) const { return alpha < 0 ? x : value(x); }
    JAXOPS_INLINE V gradient(V dy, V saved) const {
      const V slope = alpha < 0 ? exp(min(V{}, saved)) * alpha : saved + alpha;
      return saved > 0 ? dy : dy * slope;
    }
  };
  struct Tanh {
    JAXOPS_INLINE V value(V x) const { return tanh(x); }
    JAXOPS_INLINE V saved(V x) const { return value(x); }
    JAXOPS_INLINE V gradient(V dy, V y) const { return dy * ((T(1) + y) * (T(1) - y)); }
  };
  struct Sigmoid {
    JAXOPS_INLINE V value(V x) const { return logistic(x); }
    JAXOPS_INLINE V saved(V x) const { return value(x); }
    JAXOPS_INLINE V gradient(V dy, V y) const { return dy * (y * (T(1) - y)); }
  };
  struct Silu : SavesInput {
    JAXOPS_INLINE V value(V x) const { return x * logistic(x); }
    JAXOPS_INLINE V gradient(V dy, V x) const {
      const V gate = logistic(x);
      return dy * (gate + x * (gate * (T(1) - gate)));
    }
  };
  struct Gelu : SavesInput {
    JAXOPS_INLINE V value(V x) const { return x * T(0.5) * erfc(x * T(-gelu::kRootHalf)); }
    JAXOPS_INLINE V gradient(V dy, V x) const {
      const V u = x * T(-gelu::kRootHalf);
      return dy * (T(0.5) * erfc(u) + x * (exp(-(u * u)) * T(gelu::kPeakDensity)));
    }
  };
  struct GeluTanh : SavesInput {
    JAXOPS_INLINE static V gate(V x) {
      return logistic(x * (x * x * T(gelu::kCubic) + T(gelu::kLinear)));
    }
    JAXOPS_INLINE V value(V x) const { return x * gate(x); }
    JAXOPS_INLINE V gradient(V dy, V x) const {
      const V open = gate(x), steepness = x * x * T(3 * gelu::kCubic) + T(gelu::kLinear);
      return dy * (open + x * (open * (T(1) - open)) * steepness);
    }
  };
  struct HardSwish : SavesInput {
    JAXOPS_INLINE static V gate(V x) { return Relu6{}.value(x + T(3)) * T(1.0 / 6); }
    JAXOPS_INLINE V value(V x) const { return x * gate(x); }
    JAXOPS_INLINE V gradient(V dy, V x) const {
      return dy * (gate(x) + (((x > -3) & (x < 3)) ? x * T(1.0 / 6) : V{}));
    }
  };
};

// Calls `body(function)` with the activation as a type, so that loops hold no switch.
template <typename T, typename Body>
void with_activation(const Activation& activation, Body&& body) {
  using All = Activations<T>;
  switch (activation.kind) {
    case Activation::kIdentity:
      return body(typename All::Identity{});
    case Activation::kRelu:
      if (activation.alpha == 0) return body(typename All::Relu{});
      return body(typename All::LeakyRelu{{}, T(activation.alpha)});
    case Activation::kRelu6:
      return body(typename All::Relu6{});
    case Activation::kElu:
      return body(typename All::Elu{T(activation.alpha)});
    case Activation::kTanh:
      return body(typename All::Tanh{});
    case Activation::kSigmoid:
      return body(typename All::Sigmoid{});
    case Activation::kSilu:
      return body(typename All::Silu{});
    case Activation::kGelu:
      return body(typename All::Gelu{});
    case Activation::kGeluTanh:
      return body(typename All::GeluTanh{});
    case Activation::kHardSwish:
      return body(typename All::HardSwish{});
  }
}

}  // namespace jaxops::cpu

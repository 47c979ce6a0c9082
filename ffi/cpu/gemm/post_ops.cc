// A function for each activation that finishes a column of a product's tile.
#include "ffi/cpu/gemm/post_ops.h"

#include "ffi/cpu/vector/fast_activations.h"

namespace jaxops::cpu {
namespace {

template <typename T, typename Function, typename V = Vec<T>>
void finish_column(const PostOps<T>& post_ops, int64_t row, int64_t column, int64_t rows,
                   int64_t lanes, V a, V b, V c, V d, V e, V f) {
  Function function{};
  if constexpr (!std::is_empty_v<Function>) function.alpha = T(post_ops.activation.alpha);
  const int64_t pitch = post_ops.pitch, first = row * pitch + column;
  const V bias = post_ops.bias ? load(post_ops.bias + column, lanes) : V{};
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  const Stored<T> residual = post_ops.residual;
  V sums[] = {a, b, c, d, e, f};
  with_writer<kIsFloat>(post_ops.target, [&](auto write) JAXOPS_LAMBDA {
    if (kIsFloat && rows == 6 && lanes == kLanes<T> && !residual) {
      return unroll<6>([&](auto i) JAXOPS_LAMBDA {
        write(first + i * pitch, fast_value(function, sums[i] + bias), kLanes<T>);
      });
    }
    for (int64_t i = 0; i < rows; ++i, a = b, b = c, c = d, d = e, e = f) {
      V sum = a + bias;
      if (residual) {
        with_reader<kIsFloat>(
            residual, [&](auto read) JAXOPS_LAMBDA { sum += read(first + i * pitch, lanes); });
      }
      write(first + i * pitch, fast_value(function, sum), lanes);
    }
  });
}

}  // namespace

template <typename T>
PostOps<T>::PostOps(Stored<T> target, int64_t pitch, int64_t columns, const T* bias,
                    Stored<T> residual, Activation activation)
    : target(target),
      bias(bias),
      residual(residual),
      pitch(pitch),
      columns(columns),
      activation(activation) {
  with_activation<T>(activation,
                     [&](auto function) { finish = finish_column<T, decltype(function)>; });
}

template struct PostOps<float>;
template struct PostOps<double>;

}  // namespace jaxops::cpu

// Widens and narrows rows of values.
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

template <typename To, typename From>
void convert(To* to, int64_t to_pitch, const From* from, int64_t pitch, int64_t size,
             int64_t count) {
  constexpr int64_t kStep = kLanes<Wide<To>>;
  if (pitch == size && to_pitch == size) size *= std::exchange(count, 1);
  if constexpr (std::is_same_v<To, From>) {
    for (; size == 1 && count > 0; --count, to += to_pitch, from += pitch) *to = *from;
  }
  for (int64_t row = 0; row < count; ++row) {
    const auto move = [=](int64_t i, int64_t lanes) JAXOPS_LAMBDA {
      write(to + row * to_pitch + i, read(from + row * pitch + i, lanes), lanes);
    };
    if (size < kStep) {
      if (size > 0) size == 1 ? move(0, 1) : move(0, size);
      continue;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < size - kStep; i += kStep) move(i, kStep);
    // The last vector overlaps the one before, which is faster than a part of one.
    move(size - kStep, kStep);
  }
}

}  // namespace

template <typename T>
void Stored<T>::read(T* to, const StoredRows& rows) const {
  visit([&](auto from) { convert(to, rows.wide_pitch, from, rows.pitch, rows.size, rows.count); });
}

template <typename T>
void Stored<T>::write(const T* from, const StoredRows& rows) const {
  visit([&](auto to) { convert(to, rows.pitch, from, rows.wide_pitch, rows.size, rows.count); });
}

template class Stored<float>;
template class Stored<double>;

}  // namespace jaxops::cpu

// Scratch memory for kernels. XLA offers none on the CPU, and fresh pages cost more than many
// kernels do, so blocks are kept between calls: small ones by each thread, in whose cache they may
// still be, and the rest in one store. Both are bounded for the whole process.
#pragma once

#include <cstdint>

#include "ffi/common/check.h"

namespace jaxops::cpu {

class ScratchBlock {
 public:
  // Aligned to a cache line, with a line to spare at the end for whole-vector accesses.
  explicit ScratchBlock(int64_t bytes);
  ~ScratchBlock();
  ScratchBlock(const ScratchBlock&) = delete;
  ScratchBlock& operator=(const ScratchBlock&) = delete;

  // For tests: fill each block with NaN as it is handed out.
  static void set_poison(bool poison);

  // What the process keeps between calls now, and the most that it ever will.
  static int64_t kept_bytes();
  static int64_t max_kept_bytes();

 protected:
  void* data_;
  int64_t capacity_;
};

// An uninitialised array, whose length is the product of `counts`.
template <typename T>
class ScratchBuffer : ScratchBlock {
 public:
  template <typename... Counts>
  explicit ScratchBuffer(Counts... counts) : ScratchBlock(checked_product(sizeof(T), counts...)) {}

  T* data() const { return static_cast<T*>(data_); }
  T& operator[](int64_t index) const { return data()[index]; }
};

}  // namespace jaxops::cpu

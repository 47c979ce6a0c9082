// Fewer page faults on XLA's buffers. XLA takes a run's temporary block and large results fresh
// from the system, and faulting them in 4 KiB at a time can cost more than the kernels that fill
// them. Nothing here changes any contents.
#pragma once

#include "ffi/common/call.h"

namespace jaxops::cpu {

// Called before a result is written. Asks for huge pages if its memory is untouched, as NumPy does,
// and releases the memory that malloc keeps if the process has grown.
void prepare_pages(const Tensor& result);
void set_huge_pages(bool wanted);

// Whether the process's allocator is glibc's. tcmalloc and jemalloc ignore what is asked below.
bool can_keep_memory();

// Whether malloc keeps freed blocks of any size, for the whole process.
void set_keeping_memory(bool keeping);

// Gives all free memory back, if there is clearly more of it than the `needed` bytes. Calls of this
// and of set_keeping_memory must not overlap.
void trim_surplus(int64_t needed);

// Gives all free memory back, from any thread.
void trim_free_memory();

}  // namespace jaxops::cpu

// The caching allocator behind scratch memory: a free list for each thread, and one that all share.
#include "ffi/cpu/runtime/scratch.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <thread>

#include "ffi/common/arithmetic.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kLine = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr bool kKeeps = false;  // exact blocks, so that overruns show
#else
constexpr bool kKeeps = true;
#endif
constexpr int64_t kThreadBytes = kKeeps * (8 << 20), kSharedBytes = kKeeps * (64 << 20);
constexpr int64_t kMaxThreadBlockBytes = kThreadBytes / 2;

// The bound on all threads' lists together: a share for each core, and one for the dispatching
// thread.
const int64_t kAllThreadsBytes = (int64_t(std::thread::hardware_concurrency()) + 1) * kThreadBytes;

std::atomic<bool> poisoning{false};

struct Allocation {
  void* data = nullptr;
  int64_t capacity = 0;
};

class FreeBlocks {
 public:
  int64_t bytes() const { return bytes_; }
  bool full() const { return count_ == int(blocks_.size()); }

  // The smallest block that is large enough and not wastefully so, or none.
  Allocation take(int64_t bytes) {
    int best = -1;
    for (int i = 0; i < count_; ++i) {
      const int64_t capacity = blocks_[i].capacity;
      if (capacity < bytes || capacity / 8 > bytes + 4096) continue;
      if (best < 0 || capacity <= blocks_[best].capacity) best = i;
    }
    return best < 0 ? Allocation{} : remove(best);
  }
  Allocation take_oldest() { return remove(0); }

  void add(Allocation block) {
    blocks_[count_++] = block;
    bytes_ += block.capacity;
  }

 private:
  Allocation remove(int index) {
    const Allocation block = blocks_[index];
    for (--count_; index < count_; ++index) blocks_[index] = blocks_[index + 1];
    bytes_ -= block.capacity;
    return block;
  }

  std::array<Allocation, 32> blocks_;  // least recently used first
  int count_ = 0;
  int64_t bytes_ = 0;
};

class SharedStore {
 public:
  Allocation take(int64_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return blocks_.take(bytes);
  }

  void keep(Allocation block) {
    if (block.capacity > kSharedBytes) return std::free(block.data);
    const std::lock_guard<std::mutex> lock(mutex_);
    while (blocks_.full() || blocks_.bytes() + block.capacity > kSharedBytes) {
      std::free(blocks_.take_oldest().data);
    }
    blocks_.add(block);
  }

  int64_t bytes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return blocks_.bytes();
  }

 private:
  std::mutex mutex_;
  FreeBlocks blocks_;
};

// Never destroyed: XLA may still be running a call while the interpreter exits.
SharedStore& shared_store = *new SharedStore;
std::atomic<int64_t> granted_to_threads{0};

// A thread's allowance only grows, so in the steady state it touches no shared data.
class ThreadStore {
 public:
  ~ThreadStore() {
    while (blocks_.bytes()) std::free(blocks_.take_oldest().data);
    granted_to_threads -= allowance_;
  }

  Allocation take(int64_t bytes) {
    const Allocation block = blocks_.take(bytes);
    return block.data ? block : shared_store.take(bytes);
  }

  void keep(Allocation block) {
    if (block.capacity > kMaxThreadBlockBytes) return shared_store.keep(block);
    grow_allowance(std::min(blocks_.bytes() + block.capacity, kThreadBytes) - allowance_);
    if (block.capacity > allowance_) return shared_store.keep(block);
    while (blocks_.full() || blocks_.bytes() + block.capacity > allowance_) {
      shared_store.keep(blocks_.take_oldest());
    }
    blocks_.add(block);
  }

 private:
  void grow_allowance(int64_t more) {
    if (more <= 0) return;
    for (int64_t granted = granted_to_threads; granted + more <= kAllThreadsBytes;) {
      if (!granted_to_threads.compare_exchange_weak(granted, granted + more)) continue;
      allowance_ += more;
      return;
    }
  }

  FreeBlocks blocks_;
  int64_t allowance_ = 0;
};

thread_local ThreadStore thread_store;

Allocation allocate(int64_t bytes) {
  Allocation block{nullptr, round_up(bytes, kLine)};
  if (posix_memalign(&block.data, kLine, block.capacity) != 0) throw std::bad_alloc();
  return block;
}

}  // namespace

ScratchBlock::ScratchBlock(int64_t bytes) {
  if (bytes > INT64_MAX / 2) throw std::bad_alloc();
  bytes += kLine;
  Allocation block = thread_store.take(bytes);
  if (!block.data) block = allocate(bytes);
  data_ = block.data;
  capacity_ = block.capacity;
  if (poisoning.load(std::memory_order_relaxed)) std::memset(data_, 0xff, bytes);
}

ScratchBlock::~ScratchBlock() { thread_store.keep({data_, capacity_}); }

void ScratchBlock::set_poison(bool poison) { poisoning = poison; }

int64_t ScratchBlock::kept_bytes() { return granted_to_threads + shared_store.bytes(); }
int64_t ScratchBlock::max_kept_bytes() { return kAllThreadsBytes + kSharedBytes; }

}  // namespace jaxops::cpu

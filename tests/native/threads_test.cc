// Tests the parallel loop, scratch memory and the LRU cache under ThreadSanitizer. Needs no XLA.
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <thread>

#include "ffi/common/lru_cache.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/runtime/workers.h"

namespace {

using namespace jaxops;
using namespace jaxops::cpu;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::printf("failed: %s\n", what);
  std::exit(1);
}

class Pool {
 public:
  explicit Pool(int threads) {
    while (threads--) threads_.emplace_back([this] { serve(); });
  }
  ~Pool() {
    for (size_t i = 0; i < threads_.size(); ++i) schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  const Workers::Schedule schedule = [this](std::function<void()> task) {
    const std::lock_guard<std::mutex> lock(mutex_);
    tasks_.push_back(std::move(task));
    ready_.notify_one();
  };

 private:
  void serve() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      ready_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (!task) return;
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

void each_item_runs_once(const Workers& workers, int64_t items) {
  std::vector<int64_t> sums(items);
  workers.for_each(items, [&](int64_t i) {
    const ScratchBuffer<int64_t> room(i + 1);
    std::iota(room.data(), room.data() + i + 1, 0);
    sums[i] += std::accumulate(room.data(), room.data() + i + 1, int64_t(1));
  });
  for (int64_t i = 0; i < items; ++i) expect(sums[i] == i * (i + 1) / 2 + 1, "each item runs once");
}

// Every thread of the pool is itself in a handler, so no queued helper can start.
void a_busy_pool_does_not_deadlock() {
  std::atomic<int> finished{0};
  Pool pool(4);
  for (int call = 0; call < 256; ++call) {
    pool.schedule([&, call] {
      each_item_runs_once(Workers(4, 4, &pool.schedule), call % 40);
      ++finished;
    });
  }
  while (finished < 256) each_item_runs_once(Workers(64, 4, &pool.schedule), 100);
}

void errors_reach_the_caller() {
  Pool pool(3);
  for (int round = 0; round < 200; ++round) {
    bool caught = false;
    try {
      Workers(3, 3, &pool.schedule).for_each(50, [&](int64_t i) {
        if (i % 7 == round % 7) ScratchBuffer<float>(int64_t(1) << 60).data();
      });
    } catch (const std::bad_alloc&) {
      caught = true;
    }
    expect(caught, "a failed allocation in an item reaches the caller");
  }
}

void the_cache_stays_bounded() {
  LruCache<int64_t> cache(8);
  Pool pool(4);
  Workers(4, 4, &pool.schedule).for_each(20000, [&](int64_t i) {
    const int64_t key = i * i % 23;
    expect(*cache.get({key}, [&] { return 3 * key; }) == 3 * key, "a key gives its own value");
  });
  expect(cache.size() == 8, "the cache is full and no more");
}

}  // namespace

int main() {
  a_busy_pool_does_not_deadlock();
  errors_reach_the_caller();
  the_cache_stays_bounded();
  std::puts("3 passed, 0 failed");
}

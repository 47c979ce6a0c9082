// Tests the team of threads, scratch memory and the LRU cache under ThreadSanitizer. Needs no XLA.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <thread>

#include "ffi/common/lru_cache.h"
#include "ffi/cpu/module/team.h"
#include "ffi/cpu/runtime/scratch.h"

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

  const Schedule schedule = [this](std::function<void()> task) {
    ++unfinished;
    const std::lock_guard<std::mutex> lock(mutex_);
    tasks_.push_back(std::move(task));
    ready_.notify_one();
  };
  const Workers::Loop loop = [this](int64_t items, int64_t threads, const Workers::Item& item) {
    run_on_team(items, threads, item, schedule);
  };
  std::atomic<int> unfinished{0};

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
      --unfinished;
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
      each_item_runs_once(Workers(4, 4, &pool.loop), call % 40);
      ++finished;
    });
  }
  while (finished < 256) each_item_runs_once(Workers(64, 4, &pool.loop), 100);
}

void loops_nest() {
  Pool pool(4);
  const Workers workers(4, 4, &pool.loop);
  for (int round = 0; round < 200; ++round)
    workers.for_each(3, [&](int64_t i) { each_item_runs_once(workers, 5 + i); });
}

// Each item waits for all the others to start, so a helper that never came, or never left, would
// hang.
void every_helper_comes_and_leaves() {
  Pool pool(3);
  for (int round = 0; round < 200; ++round) {
    std::atomic<int> started{0};
    Workers(4, 4, &pool.loop).for_each(4, [&](int64_t) {
      for (++started; started < 4;) std::this_thread::yield();
    });
    while (round % 10 == 0 && pool.unfinished > 0) std::this_thread::yield();
  }
}

// The child has no pool threads, though its memory says that helpers are at work.
void a_forked_child_works_alone() {
  Pool pool(3);
  const Workers::Loop unserved = [](int64_t items, int64_t threads, const Workers::Item& item) {
    run_on_team(items, threads, item, [](auto) {});
  };
  Workers(4, 4, &pool.loop).for_each(4, [&](int64_t i) {
    if (i > 0) return;
    const pid_t child = fork();
    if (child == 0) {
      int count = 0;
      Workers(4, 4, &unserved).for_each(50, [&](int64_t) { ++count; });
      _exit(count != 50);
    }
    int status = -1;
    waitpid(child, &status, 0);
    expect(status == 0, "a forked child finishes its loops");
  });
}

void errors_reach_the_caller() {
  Pool pool(3);
  for (int round = 0; round < 200; ++round) {
    bool caught = false;
    try {
      Workers(3, 3, &pool.loop).for_each(50, [&](int64_t i) {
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
  Workers(4, 4, &pool.loop).for_each(20000, [&](int64_t i) {
    const int64_t key = i * i % 23;
    expect(*cache.get({key}, [&] { return 3 * key; }) == 3 * key, "a key gives its own value");
  });
  expect(cache.size() == 8, "the cache is full and no more");
}

}  // namespace

int main() {
  a_busy_pool_does_not_deadlock();
  loops_nest();
  every_helper_comes_and_leaves();
  a_forked_child_works_alone();
  errors_reach_the_caller();
  the_cache_stays_bounded();
  std::puts("6 passed, 0 failed");
}

// The parallel loop: threads take items from a shared counter, and the caller waits for the last.
#include "ffi/cpu/runtime/workers.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace jaxops::cpu {
namespace {

// The caller may itself be a pool thread. So it takes items too, and waits only for items that
// others have begun, never for a queued task, which a busy pool might never reach. A task that
// starts late finds nothing left, and so never touches `item`, which is gone by then.
class Job {
 public:
  Job(int64_t items, const std::function<void(int64_t)>& item)
      : items_(items), unfinished_(items), item_(item) {}

  void work() {
    for (int64_t i; (i = next_.fetch_add(1, std::memory_order_relaxed)) < items_;) {
      try {
        if (!failed_.load(std::memory_order_relaxed)) item_(i);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      if (unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
        const std::lock_guard<std::mutex> lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  void wait() {
    const auto done = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
    // The last item usually ends sooner than a sleeping thread could be woken.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (!done()) {
      std::unique_lock<std::mutex> lock(mutex_);
      finished_.wait(lock, done);
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  const int64_t items_;
  std::atomic<int64_t> next_{0}, unfinished_;
  std::atomic<bool> failed_{false};
  const std::function<void(int64_t)>& item_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void Workers::for_each(int64_t items, const std::function<void(int64_t)>& item) const {
  const int64_t helpers = std::min(items, threads_) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < items; ++i) item(i);
    return;
  }
  const auto job = std::make_shared<Job>(items, item);
  try {
    for (int64_t i = 0; i < helpers; ++i) (*schedule_)([job] { job->work(); });
  } catch (const std::bad_alloc&) {
    // Carry on with fewer helpers. Throwing now would destroy `item` while others are running it.
  }
  job->work();
  job->wait();
}

}  // namespace jaxops::cpu

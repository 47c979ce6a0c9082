// Shares a loop's items between threads, and keeps the helpers at hand from one loop to the next.
#include "ffi/cpu/module/team.h"

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <fstream>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace jaxops::cpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Two cache lines, which some CPUs fetch together.
constexpr size_t kApart = 128;

#ifdef __linux__
int current_core() { return sched_getcpu(); }

// In the whole system, this one included. It follows the three load averages.
int running_threads() {
  double load;
  int running = 0;
  std::ifstream("/proc/loadavg") >> load >> load >> load >> running;
  return running;
}

// On a machine that has been busy, Linux wakes a thread where it last ran without looking for an
// idle core, and takes milliseconds to part two threads that then share one.
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  if (running_threads() > CPU_COUNT(&allowed)) return;  // then no other core is idle
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return -1; }
void leave_core(int) {}
#endif

// One loop at a time. A helper that comes after it has closed touches nothing of it.
class Job {
 public:
  void open(int64_t items, int64_t threads, const Workers::Item& item) {
    if (int64_t(shares_.size()) < threads) shares_ = std::vector<Share>(threads);
    for (int64_t i = 0; i < threads; ++i) {
      const Range own = Range{0, items}.part(i, threads);
      shares_[i].next.store(own.begin, std::memory_order_relaxed);
      shares_[i].end = own.end;
    }
    threads_ = threads, item_ = &item;
    failed_.store(false, std::memory_order_relaxed);
    gate_ += kOpen;
  }

  void help(int64_t share) {
    if (gate_++ >= kOpen) work(share);
    if (--gate_ > 0 || !is_awaited_) return;
    const std::lock_guard<std::mutex> lock(mutex_);
    emptied_.notify_one();
  }

  // The caller's part: it works until no item is left, and waits for those that others have begun.
  std::exception_ptr finish() {
    work(0);
    gate_ -= kOpen;
    const auto is_empty = [&] { return gate_ == 0; };
    // The last item usually ends sooner than a sleeping thread could be woken.
    for (const auto deadline = Clock::now() + 200us; !is_empty() && Clock::now() < deadline;) {
    }
    if (!is_empty()) {
      std::unique_lock<std::mutex> lock(mutex_);
      is_awaited_ = true;
      emptied_.wait(lock, is_empty);
      is_awaited_ = false;
    }
    return std::exchange(error_, nullptr);
  }

 private:
  static constexpr int64_t kOpen = int64_t(1) << 32;

  struct alignas(kApart) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // Its own share first, and then what is left of the others.
  void work(int64_t own) {
    for (int64_t turn = 0; turn < threads_; ++turn) {
      Share& share = shares_[(own + turn) % threads_];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
        try {
          if (i < share.end && !failed_.load(std::memory_order_relaxed)) (*item_)(i);
        } catch (...) {
          if (!failed_.exchange(true)) error_ = std::current_exception();
        }
      }
    }
  }

  std::vector<Share> shares_;
  int64_t threads_ = 0;
  const Workers::Item* item_ = nullptr;
  std::atomic<bool> failed_{false}, is_awaited_{false};
  std::exception_ptr error_;
  alignas(kApart) std::atomic<int64_t> gate_{0};  // the helpers inside, plus kOpen while it is open
  std::mutex mutex_;
  std::condition_variable emptied_;
};

class Team {
 public:
  static constexpr int64_t kSeats = 1024;

  std::exception_ptr run(int64_t items, int64_t threads, const Workers::Item& item,
                         const Schedule& schedule) {
    if (is_led_.exchange(true)) return run_apart(items, threads, item, schedule);
    const std::unique_ptr<Team, void (*)(Team*)> leading(this,
                                                         [](Team* team) { team->is_led_ = false; });
    job_.open(items, threads, item);
    leaders_core_.store(current_core(), std::memory_order_relaxed);
    latest_ = (latest_ / kSeats + 1) * kSeats + threads - 1;
    for (int64_t seat = 1; seat < threads; ++seat) {
      if (is_taken_[seat] || is_taken_[seat].exchange(true)) continue;
      if (!try_to(schedule, [this, seat] { serve(seat); })) is_taken_[seat] = false;
    }
    return job_.finish();
  }

 private:
  // A helper waits for the next loop no longer than this, and in all for no more than a fraction of
  // the time that it has worked. That bounds what it takes from a CPU quota, and how long XLA's own
  // tasks go without its thread.
  static constexpr Clock::duration kMaxLinger = 100us;
  static constexpr int kWorkPerLinger = 4;

  // Without the memory for a task, a loop goes on with fewer helpers: others have begun on it.
  template <typename Task>
  static bool try_to(const Schedule& schedule, Task task) {
    try {
      return schedule(task), true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }

  // For a loop inside another, or beside it: its helpers come for it alone.
  std::exception_ptr run_apart(int64_t items, int64_t threads, const Workers::Item& item,
                               const Schedule& schedule) {
    const auto job = std::make_shared<Job>();
    job->open(items, threads, item);
    for (int64_t share = 1; share < threads; ++share) {
      ++queued_apart_;
      if (!try_to(schedule, [this, job, share] { --queued_apart_, job->help(share); }))
        --queued_apart_;
    }
    return job->finish();
  }

  // Any other thread that wants this core gets it meanwhile. If one keeps it for long, the machine
  // is crowded, and there a thread that sleeps is run sooner than one that spins. Gives the time.
  template <typename Condition>
  Clock::time_point linger(Clock::time_point deadline, Condition is_wanted) {
    Clock::time_point now = Clock::now();
    while (now < deadline && now > crowded_until_.load() && !is_wanted() && queued_apart_ == 0) {
      std::this_thread::yield();
      const Clock::time_point before = std::exchange(now, Clock::now());
      if (now - before > 1ms) crowded_until_ = now + 100ms;
    }
    return now;
  }

  void serve(int64_t seat) {
    int64_t served = 0;
    const auto is_wanted = [&] {
      const int64_t latest = latest_;
      return latest != served && seat <= latest % kSeats;
    };
    Clock::duration allowance{};
    for (Clock::time_point start = Clock::now();;) {
      served = latest_;
      leave_core(leaders_core_.load(std::memory_order_relaxed));
      job_.help(seat);
      const Clock::time_point end = Clock::now();
      allowance = std::min(allowance + (end - start) / kWorkPerLinger, 2 * kMaxLinger);
      start = linger(end + std::min(allowance, kMaxLinger), is_wanted);
      allowance = std::max(allowance - (start - end), Clock::duration{});
      if (is_wanted()) continue;
      // A loop that began just now may have seen the seat as taken, and called nobody to it.
      is_taken_[seat] = false;
      if (!is_wanted() || is_taken_[seat].exchange(true)) return;
    }
  }

  Job job_;
  alignas(kApart) std::atomic<bool> is_led_{false};
  // The number of the latest loop, times kSeats, plus the last seat that it wants.
  alignas(kApart) std::atomic<int64_t> latest_{0};
  std::atomic<int64_t> queued_apart_{0};
  std::atomic<int> leaders_core_{-1};
  std::atomic<Clock::time_point> crowded_until_{};
  // Whether a seat's helper is queued, working or lingering. Seat 0 is the caller's.
  alignas(kApart) std::array<std::atomic<bool>, kSeats> is_taken_{};
};

// Never destroyed: XLA may still be running a call while the interpreter exits.
Team* team = new Team;

// A forked child has none of the helpers, so it must not wait for one that was inside a loop.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { team = new Team; });

}  // namespace

void run_on_team(int64_t items, int64_t threads, const Workers::Item& item,
                 const Schedule& schedule) {
  if (const auto error = team->run(items, std::min(threads, Team::kSeats), item, schedule))
    std::rethrow_exception(error);
}

}  // namespace jaxops::cpu

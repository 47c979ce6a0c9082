// Keeps a call's plan, and runs it on each new set of buffers.
#include "ffi/cpu/module/call_site.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <sstream>

#include "ffi/cpu/module/pages.h"
#include "ffi/cpu/module/records.h"
#include "ffi/cpu/module/simulation.h"
#include "ffi/cpu/module/team.h"

namespace jaxops::cpu {

class PlannedCall {
 public:
  // The call has no buffers yet, so a plan cannot depend on those of its first run.
  PlannedCall(const std::string& target, Call call, int64_t threads)
      : target_(target),
        call_(std::move(call)),
        threads_(threads),
        context_{workers(), settings_->kernel, settings_->caches},
        plan_(settings_->library->ops.at(target)(call_, context_)),
        runs_(records().planned(target, plan_.kernel)) {}

  bool is_current(int64_t threads) const {
    return threads == threads_ && settings_ == current_settings();
  }

  void run(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::ThreadPool& pool) {
    attach_buffers(call_, operands, results);
    pool_ = &pool;
    for (const Tensor& result : call_.results) prepare_pages(result);
    if (settings_->poison) poison_results();
    settings_->simulate ? simulate() : plan_.run();
    ++runs_;
  }

 private:
  Workers workers() const {
    const int64_t count = settings_->workers ? settings_->workers : threads_;
    return {count, settings_->simulate ? count : threads_, &run_loop_};
  }

  void poison_results() const {
    for (const Tensor& result : call_.results) {
      const auto shares = [&](const Tensor& operand) { return operand.data == result.data; };
      if (result.bytes() && std::none_of(call_.operands.begin(), call_.operands.end(), shares)) {
        std::memset(result.data, 0xff, result.bytes());
      }
    }
  }

  void simulate() {
    if (description_.empty()) {
      std::ostringstream text;
      text << target_ << ' ' << plan_.kernel;
      for (const Tensor& operand : call_.operands) text << ' ' << operand.shape;
      description_ = text.str();
    }
    const auto start = std::chrono::steady_clock::now();
    plan_.run();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    records().simulated({description_, taken.count(),
                         taken.count() - simulation_.take_seconds_saved(), plan_.workspace_bytes});
  }

  const std::string& target_;
  Call call_;
  const int64_t threads_;
  const std::shared_ptr<const Settings> settings_ = current_settings();
  ffi::ThreadPool* pool_ = nullptr;
  Simulation simulation_;
  std::string description_;
  const Workers::Loop run_loop_ = [this](int64_t items, int64_t threads, const auto& item) {
    if (settings_->simulate) return simulation_.run(items, threads, item);
    run_on_team(items, threads, item, [this](auto task) { pool_->Schedule(std::move(task)); });
  };
  const Context context_;
  const Plan plan_;
  std::atomic<int64_t>& runs_;
};

CallSite::CallSite() = default;
CallSite::~CallSite() = default;

std::unique_ptr<PlannedCall> CallSite::take_idle() {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (idle_.empty()) return nullptr;
  auto planned = std::move(idle_.back());
  idle_.pop_back();
  return planned;
}

void CallSite::run(const std::string& target, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, RawAttributes attributes, ffi::ThreadPool& pool) {
  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  auto planned = take_idle();
  if (!planned || !planned->is_current(threads)) {
    planned = std::make_unique<PlannedCall>(target, describe_call(operands, results, attributes),
                                            threads);
  }
  planned->run(operands, results, pool);
  const std::lock_guard<std::mutex> lock(mutex_);
  idle_.push_back(std::move(planned));
}

}  // namespace jaxops::cpu

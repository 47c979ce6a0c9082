// What the process has planned, run and simulated, for Python to read.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace jaxops::cpu {

class Records {
 public:
  using Key = std::pair<std::string, std::string>;  // the target and the kernel
  // A description, the seconds that it took and that it is predicted to take, and its scratch.
  using SimulatedCall = std::tuple<std::string, double, double, int64_t>;

  // Gives the counter of the new plan's runs.
  std::atomic<int64_t>& planned(const std::string& target, const char* kernel) {
    const std::lock_guard<std::mutex> lock(mutex_);
    ++plans_;
    return runs_.try_emplace({target, kernel}, 0).first->second;
  }

  void simulated(SimulatedCall call) {
    const std::lock_guard<std::mutex> lock(mutex_);
    simulated_.push_back(std::move(call));
  }

  int64_t plans() const { return plans_; }

  std::map<Key, int64_t> runs() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::map<Key, int64_t> counts;
    for (const auto& [key, count] : runs_) {
      if (count > 0) counts[key] = count;
    }
    return counts;
  }

  std::vector<SimulatedCall> take_simulated() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(simulated_, {});
  }

 private:
  std::mutex mutex_;
  std::atomic<int64_t> plans_{0};
  std::map<Key, std::atomic<int64_t>> runs_;
  std::vector<SimulatedCall> simulated_;
};

inline Records& records() {
  // Never destroyed: XLA may still be running a call while the interpreter exits.
  static Records& instance = *new Records;
  return instance;
}

}  // namespace jaxops::cpu

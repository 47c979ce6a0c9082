// Times a loop's items, and replays them on imaginary threads.
#include "ffi/cpu/module/simulation.h"

#include <chrono>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

namespace jaxops::cpu {
namespace {

// Assumed for starting and ending a loop whose helpers are at hand.
constexpr double kLoopSeconds = 2e-6, kHelperSeconds = 1e-7;

double makespan(const std::vector<double>& seconds, int64_t threads) {
  std::vector<Range> shares;
  for (int64_t i = 0; i < threads; ++i)
    shares.push_back(Range{0, int64_t(seconds.size())}.part(i, threads));
  std::vector<double> clocks(threads);
  for (size_t left = seconds.size(); left > 0; --left) {
    const auto first_free = std::min_element(clocks.begin(), clocks.end());
    int64_t share = first_free - clocks.begin();
    while (shares[share].size() == 0) share = (share + 1) % threads;
    *first_free += seconds[shares[share].begin++];
  }
  return *std::max_element(clocks.begin(), clocks.end());
}

}  // namespace

void Simulation::run(int64_t items, int64_t threads, const Workers::Item& item) {
  using Clock = std::chrono::steady_clock;
  ++depth_;
  const std::unique_ptr<int, void (*)(int*)> inside(&depth_, [](int* depth) { --*depth; });
  std::vector<double> seconds(items);
  for (int64_t i = 0; i < items; ++i) {
    const Clock::time_point start = Clock::now();
    item(i);
    seconds[i] = std::chrono::duration<double>(Clock::now() - start).count();
  }
  if (depth_ > 1) return;
  saved_ += std::accumulate(seconds.begin(), seconds.end(), 0.0) - makespan(seconds, threads) -
            kLoopSeconds - kHelperSeconds * double(threads);
}

double Simulation::take_seconds_saved() { return std::exchange(saved_, 0); }

}  // namespace jaxops::cpu

// Ranks the convolution algorithms by their estimated cost, and caches the choice for each layer.
#include "ffi/cpu/ops/conv/planner.h"

#include <algorithm>

#include "ffi/common/lru_cache.h"
#include "ffi/cpu/onednn/conv.h"
#include "ffi/cpu/ops/conv/bands.h"

namespace jaxops::cpu {
namespace {

constexpr size_t kCachedChoices = 512;  // for each type; one that is oneDNN's holds its code

template <typename T>
std::vector<ConvAlgorithm<T>> algorithms() {
  std::vector<ConvAlgorithm<T>> all{direct<T>(), col2im<T>(), depthwise<T>(), planar<T>(),
                                    filter<T>()};
  if constexpr (std::is_same_v<T, float>)
    all.insert(all.end(), {winograd4(), winograd3(), winograd2(), pairs()});
  if constexpr (std::is_same_v<T, float> && onednn::kConvolves)
    all.push_back(onednn::convolution());
  return all;
}

// Never destroyed: XLA may still be running a call while the interpreter exits.
template <typename T>
LruCache<Choice<T>>& cache() {
  static auto& instance = *new LruCache<Choice<T>>(kCachedChoices);
  return instance;
}

const RegisterInfo kCacheInfo("plan_cache", [] {
  const auto sum = [](auto count) {
    return std::to_string(count(cache<float>()) + count(cache<double>()));
  };
  return sum([](const auto& of) { return of.size(); }) + " held, " +
         sum([](const auto& of) { return of.builds(); }) + " made";
});

std::vector<int64_t> key_of(const Layer& layer, int64_t members, const Context& context) {
  const Caches& caches = layer.machine.caches;
  const auto forced =
      std::find(std::begin(kKernelNames), std::end(kKernelNames), context.forced_kernel);
  std::vector<int64_t> key;
  key.reserve(48);
  key = {layer.input_channels,
         layer.output_channels,
         int64_t(layer.direction),
         layer.images,
         layer.groups,
         layer.rank,
         int64_t(layer.precision),
         int64_t(layer.types.x),
         int64_t(layer.types.w),
         int64_t(layer.types.y),
         int64_t(layer.types.residual),
         layer.ragged,
         layer.may_pad,
         layer.channels_first,
         layer.packed,
         layer.in_panels,
         members,
         context.workers.count(),
         forced - std::begin(kKernelNames),
         caches.l1,
         caches.l2,
         caches.l3};
  for (const Spatial& values : {layer.typical_input, layer.typical_output, layer.typical_padding,
                                layer.window, layer.strides, layer.dilation}) {
    key.insert(key.end(), values.begin(), values.end());
  }
  return key;
}

template <typename T>
std::optional<Estimate> estimate_of(const ConvAlgorithm<T>& algorithm, const Layer& layer,
                                    int64_t workers) {
  if constexpr (std::is_same_v<T, float>) {
    if (layer.types.converts() && !algorithm.converts)
      return estimate_in_bands(algorithm, layer, workers);
  }
  return algorithm.estimate(layer, workers);
}

template <typename T>
Runner<T> runner_of(const ConvAlgorithm<T>& algorithm, const Layer& layer) {
  if constexpr (std::is_same_v<T, float>) {
    if (layer.types.converts() && !algorithm.converts) {
      return [run = algorithm.run](const ConvProblem<T>& problem, const Workers& workers) {
        run_in_bands(run, problem, workers);
      };
    }
  }
  return algorithm.run;
}

// The algorithms that can serve the layer, best first.
template <typename T>
std::vector<std::pair<ConvAlgorithm<T>, Choice<T>>> rank(const Layer& layer, int64_t members,
                                                         const Context& context) {
  std::vector<std::pair<ConvAlgorithm<T>, Choice<T>>> found;
  std::vector<std::pair<double, size_t>> order;
  for (const ConvAlgorithm<T>& algorithm : algorithms<T>()) {
    const bool only_own = context.forced_kernel == "own" || layer.packed;
    if (only_own && algorithm.name == std::string_view("onednn")) continue;
    if (layer.in_panels && std::string_view(algorithm.name).substr(0, 8) != "winograd") continue;
    const auto estimate_for = [&](int64_t workers) {
      auto estimate = estimate_of(algorithm, layer, workers);
      const double bytes = sizeof(T) * (layer.values() + double(layer.kernel_size()));
      if (estimate) estimate->work.add(Cost::kMemoryLine, bytes / kCacheLine);
      return estimate;
    };
    const auto serial = estimate_for(1);
    if (!serial) continue;
    const double cycles = double(members) * layer.machine.cycles(serial->work);
    const Workers workers = context.workers.for_cost(cycles);
    const int64_t inner = workers.per_member(members).count();
    const auto estimate = inner == 1 ? serial : estimate_for(inner);
    if (!estimate || (!estimate->reliable && context.forced_kernel != algorithm.name)) continue;
    const int64_t items = estimate->work_items;
    const double imbalance = items ? double(round_up(items, inner)) / double(items) : 1;
    const double time = layer.machine.cycles(estimate->work) * imbalance * algorithm.margin;
    order.emplace_back(context.forced_kernel == algorithm.name ? -1 : time, found.size());
    found.push_back(
        {algorithm,
         {algorithm.name, algorithm.reorders, runner_of(algorithm, layer), *estimate, cycles}});
  }
  std::sort(order.begin(), order.end());
  decltype(found) ranked;
  for (const auto& [time, index] : order) ranked.push_back(found[index]);
  return ranked;
}

template <typename T>
double cycles_of(const Layer& layer, int64_t members, const Context& context) {
  const auto choice = choose<T>(layer, members, context);
  return choice->run ? choice->cycles : std::numeric_limits<double>::infinity();
}

// The cost of XLA transposing every value of x and y around the call.
double transposing_cycles(const Layer& layer, int64_t members) {
  Work work;
  work.add(Cost::kTranspose, double(members) * layer.values());
  return layer.machine.cycles(work);
}

}  // namespace

const ConvAlgorithm<float>& algorithm_named(std::string_view name) {
  static const auto& all = *new auto(algorithms<float>());
  for (const ConvAlgorithm<float>& algorithm : all) {
    if (algorithm.name == name) return algorithm;
  }
  fail("algorithm='", name, "' is unknown");
}

template <typename T>
std::shared_ptr<const Choice<T>> choose(const Layer& layer, int64_t members,
                                        const Context& context) {
  return cache<T>().get(key_of(layer, members, context), [&] {
    if (members == 0 || layer.images == 0 || layer.kernel_size() == 0) return Choice<T>{};
    for (auto& [algorithm, choice] : rank<T>(layer, members, context)) {
      if (algorithm.prepare) {
        const Workers inner = context.workers.for_cost(choice.cycles).per_member(members);
        choice.run = algorithm.prepare(layer, inner.count(), context.forced_kernel == choice.name);
      }
      if (choice.run) return choice;
    }
    return Choice<T>{};
  });
}

template std::shared_ptr<const Choice<float>> choose(const Layer&, int64_t, const Context&);
template std::shared_ptr<const Choice<double>> choose(const Layer&, int64_t, const Context&);

// The three directions are decided together, since XLA then shares their transposes or needs none.
template <typename T>
bool is_faster_channels_first(Layer layer, int64_t members, const Context& context) {
  double gain = 0;
  for (const Direction direction :
       {Direction::kForward, Direction::kInputGrad, Direction::kKernelGrad}) {
    layer.direction = direction;
    layer.channels_first = false;
    gain += cycles_of<T>(layer, members, context) + transposing_cycles(layer, members);
    layer.channels_first = true;
    gain -= cycles_of<T>(layer, members, context);
  }
  return gain > 0;
}

template bool is_faster_channels_first<float>(Layer, int64_t, const Context&);
template bool is_faster_channels_first<double>(Layer, int64_t, const Context&);

}  // namespace jaxops::cpu

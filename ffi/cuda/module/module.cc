// jaxops._cuda: gives XLA a handler for each op, and Python the planner and the settings.
// Importing it touches no GPU.
#include <cudnn.h>
#include <nanobind/nanobind.h>

#include <array>
#include <mutex>

#include "ffi/common/python_call.h"
#include "ffi/common/xla_call.h"
#include "ffi/cuda/runtime/op.h"
#include "ffi/cuda/runtime/xla_flags.h"

namespace jaxops::cuda {
namespace {

namespace nb = nanobind;

// XLA tells a handler nothing of its target, so each target needs a function of its own.
constexpr size_t kSlots = 48;

struct State {
  std::mutex mutex;
  Settings settings;
  std::map<std::pair<std::string, std::string>, int64_t> runs;  // by target and kernel
  std::array<const ffi::Ffi*, kSlots> bindings;                 // in the order of ops()
};

// Never destroyed: XLA may still be running a call while the interpreter exits.
State& state = *new State;

Settings current_settings() {
  const std::lock_guard<std::mutex> lock(state.mutex);
  return state.settings;
}

void configure(int64_t cudnn_workspace_limit, bool cudnn_deterministic) {
  require(cudnn_workspace_limit >= 0, "cudnn_workspace_limit must not be negative");
  const std::lock_guard<std::mutex> lock(state.mutex);
  state.settings.cudnn_workspace_limit = cudnn_workspace_limit;
  state.settings.cudnn_deterministic = cudnn_deterministic;
}

void force_ragged_tile(int64_t index) {
  const std::lock_guard<std::mutex> lock(state.mutex);
  state.settings.ragged_tile = index;
}

// XLA takes the scratch back when the handler returns, and reuses it only behind this stream's
// work.
void run(const std::string& target, const Call& call, cudaStream_t stream,
         ffi::ScratchAllocator& scratch) {
  const auto allocate = [&](int64_t bytes) {
    const auto block = scratch.Allocate(bytes, 16);
    if (!block) throw std::bad_alloc();
    return *block;
  };
  // XLA has read its flags by now, and does not read them again.
  static const bool xla_is_deterministic = xla_flags_ask_for_determinism();
  Settings settings = current_settings();
  settings.cudnn_deterministic |= xla_is_deterministic;
  const Plan plan = plan_call(target, call, settings);
  plan.run({stream, allocate});
  const std::lock_guard<std::mutex> lock(state.mutex);
  ++state.runs[{target, plan.kernel}];
}

void bind_targets() {
  size_t slot = 0;
  for (const auto& op : ops()) {
    const auto handler = [&target = op.first](cudaStream_t stream, ffi::ScratchAllocator scratch,
                                              ffi::RemainingArgs operands,
                                              ffi::RemainingRets results,
                                              RawAttributes attributes) {
      return reporting_errors(target, [&] {
        Call call = describe_call(operands, results, attributes);
        attach_buffers(call, operands, results);
        run(target, call, stream, scratch);
      });
    };
    auto binding = ffi::Ffi::Bind()
                       .Ctx<ffi::PlatformStream<cudaStream_t>>()
                       .Ctx<ffi::ScratchAllocator>()
                       .RemainingArgs()
                       .RemainingRets()
                       .Attrs<RawAttributes>();
    state.bindings.at(slot++) =
        op.second.scratch == Scratch::kNone
            ? binding.To(handler, {ffi::Traits::kCmdBufferCompatible}).release()
            : binding.To(handler).release();
  }
}

template <size_t... Slot>
constexpr std::array<XLA_FFI_Handler*, kSlots> make_entries(std::index_sequence<Slot...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return state.bindings[Slot]->Call(frame); }...};
}

nb::dict handlers() {
  constexpr auto kEntries = make_entries(std::make_index_sequence<kSlots>());
  nb::dict capsules;
  size_t slot = 0;
  for (const auto& op : ops()) {
    capsules[op.first.c_str()] = nb::capsule(reinterpret_cast<void*>(kEntries[slot++]));
  }
  return capsules;
}

std::string dotted(size_t major, size_t minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

nb::dict info() {
  const size_t cudnn = cudnnGetVersion();
  nb::dict facts;
  facts["cuda"] = dotted(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  facts["cudnn"] = dotted(cudnn / 10000, cudnn / 100 % 100) + "." + std::to_string(cudnn % 100);
  facts["architectures"] = JAXOPS_CUDA_ARCHITECTURES;
  facts["deterministic"] =
      current_settings().cudnn_deterministic || xla_flags_ask_for_determinism();
  facts["ffi_api"] = dotted(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  return facts;
}

nb::dict plan(const std::string& target, const PythonTensors& operands,
              const PythonTensors& results, const PythonAttributes& attributes, int64_t) {
  const Call call = to_call(operands, results, attributes);
  return describe(plan_call(target, call, current_settings()));
}

auto runs() {
  const std::lock_guard<std::mutex> lock(state.mutex);
  return state.runs;
}

}  // namespace
}  // namespace jaxops::cuda

NB_MODULE(_cuda, module) {
  using namespace jaxops::cuda;
  using namespace nanobind::literals;
  bind_targets();
  module.def("handlers", &handlers, "The FFI handlers, by target.");
  module.def("info", &info, "Library versions and the architectures built.");
  module.def("plan", &plan, "target"_a, "operands"_a, "results"_a, "attributes"_a, "threads"_a,
             "What a call would run. Operands and results are (type name, shape) pairs.");
  module.def("runs", &runs, "How many calls have been queued, by (target, kernel).");
  module.def("configure", &configure, "cudnn_workspace_limit"_a, "cudnn_deterministic"_a,
             "Process-wide, from the next call on. Use jaxops.config.");
  module.def("force_ragged_tile", &force_ragged_tile, "index"_a,
             "For benchmarks and tests: a tile size from 0 to 2, or -1 for the planner's.");
}

// The Python extension jaxops._cpu. It gives XLA an FFI handler for each op, and gives Python the
// planner and the settings for tests.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "ffi/common/python_call.h"
#include "ffi/common/xla_call.h"
#include "ffi/cpu/module/call_site.h"
#include "ffi/cpu/module/instruction_sets.h"
#include "ffi/cpu/module/pages.h"
#include "ffi/cpu/module/records.h"

namespace jaxops::cpu {
namespace {

namespace nb = nanobind;

struct State {
  std::mutex mutex;
  std::shared_ptr<const Settings> settings;
  std::vector<std::string> targets;  // by handler slot; fixed at import
};

// Never destroyed: XLA may still be running a call while the interpreter exits.
State& state = *new State;

void configure(std::string instruction_set, std::string kernel, int64_t workers, bool poison,
               const std::vector<int64_t>& caches, bool simulate = false) {
  require(caches.empty() ||
              (caches.size() == 3 && *std::min_element(caches.begin(), caches.end()) >= 1024),
          "caches must hold three sizes in bytes, each at least 1024");
  require(0 <= workers && workers <= 4096, "workers=", workers, " must be from 0 to 4096");
  if (instruction_set.empty()) instruction_set = usable_instruction_sets().front();
  const Library& library = load_library(instruction_set);
  library.set_poison(poison);
  const std::lock_guard<std::mutex> lock(state.mutex);
  state.settings = std::make_shared<const Settings>(
      Settings{instruction_set, kernel, workers, poison, simulate,
               caches.empty() ? Caches{} : Caches{caches[0], caches[1], caches[2]}, &library});
}

XLA_FFI_Error* handle(size_t slot, XLA_FFI_CallFrame* frame);

// XLA tells a handler nothing of its target, so each target needs a function of its own.
constexpr size_t kSlots = 64;

template <size_t... Slot>
constexpr std::array<XLA_FFI_Handler*, kSlots> make_entries(std::index_sequence<Slot...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return handle(Slot, frame); }...};
}

std::array<const ffi::Ffi*, kSlots> bindings;

XLA_FFI_Error* handle(size_t slot, XLA_FFI_CallFrame* frame) { return bindings[slot]->Call(frame); }

void bind_targets() {
  for (const auto& op : current_settings()->library->ops) state.targets.push_back(op.first);
  for (size_t slot = 0; slot < state.targets.size(); ++slot) {
    const auto handler = [&target = state.targets[slot]](
                             CallSite* site, ffi::ThreadPool pool, ffi::RemainingArgs operands,
                             ffi::RemainingRets results, RawAttributes attributes) {
      return reporting_errors(target,
                              [&] { site->run(target, operands, results, attributes, pool); });
    };
    auto binding = ffi::Ffi::Bind()
                       .Ctx<ffi::State<CallSite>>()
                       .Ctx<ffi::ThreadPool>()
                       .RemainingArgs()
                       .RemainingRets();
    bindings.at(slot) = std::move(binding).Attrs<RawAttributes>().To(handler).release();
  }
}

ffi::ErrorOr<std::unique_ptr<CallSite>> make_site(ffi::RemainingArgs, ffi::RemainingRets,
                                                  RawAttributes) {
  return std::make_unique<CallSite>();
}

XLA_FFI_DEFINE_HANDLER(
    kInstantiate, make_site,
    ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs<RawAttributes>());

nb::dict state_types() {
  static XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<CallSite>();
  nb::dict site, types;
  site["type_id"] = nb::capsule(&CallSite::id);
  site["type_info"] = nb::capsule(&info);
  types["jaxops_call_site"] = site;
  return types;
}

nb::dict handlers() {
  constexpr auto kEntries = make_entries(std::make_index_sequence<kSlots>());
  nb::dict capsules;
  for (size_t slot = 0; slot < state.targets.size(); ++slot) {
    nb::dict stages;
    stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(kInstantiate));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(kEntries[slot]));
    capsules[state.targets[slot].c_str()] = stages;
  }
  return capsules;
}

nb::dict info() {
  const auto settings = current_settings();
  nb::dict entries;
  entries["instruction_set"] = settings->instruction_set;
  entries["instruction_sets"] = usable_instruction_sets();
  entries["kernel"] = settings->kernel.empty() ? "automatic" : settings->kernel;
  entries["onednn"] = nb::none();
  for (const auto& [name, describe] : settings->library->info_entries)
    entries[name.c_str()] = describe();
  entries["ffi_api"] = std::to_string(XLA_FFI_API_MAJOR) + "." + std::to_string(XLA_FFI_API_MINOR);
  return entries;
}

nb::dict plan(const std::string& target, const PythonTensors& operands,
              const PythonTensors& results, const PythonAttributes& attributes, int64_t threads) {
  const auto settings = current_settings();
  require(settings->library->ops.count(target), "there is no CPU target '", target, "'");
  const Call call = to_call(operands, results, attributes);
  const int64_t workers = settings->workers ? settings->workers : std::max<int64_t>(threads, 1);
  const Context context{Workers(workers, 1, nullptr), settings->kernel, settings->caches,
                        /*describe_only=*/true};
  const Plan found = settings->library->ops.at(target)(call, context);
  nb::dict described = describe(found);
  described["takes_as_given"] = found.takes_as_given;
  described["work"] = std::map<std::string, double>(found.work.begin(), found.work.end());
  return described;
}

template <typename... Traits>
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu, Traits...>;

// Through XLA, each shape of kernel would first be compiled, which takes longer than packing it.
void pack(const PythonTensors& operands, const PythonTensors& results,
          const PythonAttributes& attributes, Bytes<nb::ro> kernel, Bytes<> packed) {
  const auto settings = current_settings();
  Call call = to_call(operands, results, attributes);
  const Context context{Workers(), settings->kernel, settings->caches};
  const Plan found = settings->library->ops.at("jaxops_pack_kernel")(call, context);
  require(int64_t(kernel.size()) == call.operands[0].bytes() &&
              int64_t(packed.size()) == call.results[0].bytes(),
          "the buffers do not have the sizes of their types");
  call.operands[0].data = const_cast<uint8_t*>(kernel.data());
  call.results[0].data = packed.data();
  const nb::gil_scoped_release unlocked;
  found.run();
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The kernel that JAXOPS_CPU_KERNEL forces. An unknown name is ignored, with a warning.
std::string kernel_from_environment() {
  const std::string name = environment("JAXOPS_CPU_KERNEL");
  std::string known;
  for (const std::string_view kernel : kKernelNames) {
    if (kernel == "onednn" && !current_settings()->library->info_entries.count("onednn")) continue;
    if (name.empty() || name == kernel) return name;
    known.append(known.empty() ? "" : ", ").append(kernel);
  }
  const std::string message =
      "jaxops: JAXOPS_CPU_KERNEL='" + name +
      "' is not a kernel of this build, so it is ignored; unset it, or use one of: " + known + ".";
  nb::module_::import_("warnings").attr("warn")(message);
  return "";
}

}  // namespace

std::shared_ptr<const Settings> current_settings() {
  const std::lock_guard<std::mutex> lock(state.mutex);
  return state.settings;
}

}  // namespace jaxops::cpu

NB_MODULE(_cpu, module) {
  using namespace jaxops::cpu;
  using namespace nanobind::literals;
  configure(environment("JAXOPS_CPU_ISA"), "", 0, false, {});
  configure(environment("JAXOPS_CPU_ISA"), kernel_from_environment(), 0, false, {});
  set_huge_pages(environment("JAXOPS_HUGE_PAGES") != "0");
  bind_targets();
  module.def("handlers", &handlers, "The FFI handlers, by target and stage.");
  module.def("state_types", &state_types, "The types of the handlers' states, by name.");
  module.def("info", &info, "Library versions and the instruction set in use.");
  module.def("plan", &plan, "target"_a, "operands"_a, "results"_a, "attributes"_a, "threads"_a,
             "What a call would run. Operands and results are (type name, shape) pairs.");
  module.def("pack", &pack, "operands"_a, "results"_a, "attributes"_a, "kernel"_a,
             "packed"_a.noconvert(),
             "Runs jaxops_pack_kernel on this thread, from one array's bytes into another's.");
  module.def(
      "runs", [] { return records().runs(); },
      "How many calls have finished, by (target, kernel).");
  module.def("plans", [] { return records().plans(); }, "How many calls have been planned to run.");
  module.def(
      "take_simulated", [] { return records().take_simulated(); },
      "Each call simulated since the last time: its description, its seconds on one thread, "
      "its predicted seconds, and its bytes of scratch.");
  module.def("set_keeping_memory", &set_keeping_memory, "keeping"_a,
             "Whether malloc keeps freed blocks of any size.");
  module.def("can_keep_memory", &can_keep_memory, "Whether malloc is glibc's.");
  module.def("trim_surplus", &trim_surplus, "needed"_a,
             "Gives free memory back, if there is clearly more of it than `needed` bytes.");
  module.def("trim", &trim_free_memory, "Gives malloc's free memory back.");
  module.def("configure", &configure, "instruction_set"_a = "", "kernel"_a = "", "workers"_a = 0,
             "poison"_a = false, "caches"_a = std::vector<int64_t>(), "simulate"_a = false,
             "For tests, process-wide: forces an instruction set, a kernel wherever it can "
             "serve, or simulated workers or cache sizes, and fills results and scratch with NaN "
             "before each call. `simulate` runs the workers' items on one thread, for "
             "`take_simulated`. With no arguments, restores the defaults.");
}

// The registry of a kernel library's ops, and the one symbol that the library exports.
#include "ffi/cpu/runtime/op.h"

#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

std::string describe_scratch() {
  return std::to_string(ScratchBlock::kept_bytes() >> 20) + " of " +
         std::to_string(ScratchBlock::max_kept_bytes() >> 20) + " MiB kept";
}

}  // namespace

Library& library() {
  // Never destroyed: XLA may still be running a call while the interpreter exits.
  static Library* const instance =
      new Library{{}, {{"scratch", describe_scratch}}, ScratchBlock::set_poison};
  return *instance;
}

RegisterOp::RegisterOp(const std::string& name, Planner planner) {
  library().ops["jaxops_" + name] = planner;
}

RegisterInfo::RegisterInfo(const char* name, std::string (*describe)()) {
  library().info_entries[name] = describe;
}

}  // namespace jaxops::cpu

extern "C" [[gnu::visibility("default")]] const jaxops::cpu::Library* jaxops_cpu_library() {
  return &jaxops::cpu::library();
}

// Runtime dispatch: detects the CPU's instruction sets, and opens the matching kernel library.
#include "ffi/cpu/module/instruction_sets.h"

#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace jaxops::cpu {
namespace {

// The module's own folder, unless a test of emulated kernels names another.
std::string library_folder() {
  if (const char* named = std::getenv("JAXOPS_CPU_LIBRARIES")) return named;
  Dl_info self;
  if (!dladdr(reinterpret_cast<void*>(&library_folder), &self)) {
    throw std::runtime_error("cannot find the folder of jaxops._cpu");
  }
  const std::string module = self.dli_fname;
  return module.substr(0, module.rfind('/'));
}

std::string library_path(const std::string& instruction_set) {
  return library_folder() + "/libjaxops_cpu_" + instruction_set + ".so";
}

// Loading oneDNN loads OpenMP, which under OMP_PROC_BIND or OMP_PLACES pins this thread to one
// core, and with it every thread that XLA starts later.
void* open_keeping_affinity(const std::string& path) {
#ifdef __linux__
  cpu_set_t allowed[8];  // for up to 8,192 cores
  const bool known = sched_getaffinity(0, sizeof allowed, allowed) == 0;
#endif
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
#ifdef __linux__
  if (known) sched_setaffinity(0, sizeof allowed, allowed);
#endif
  return handle;
}

}  // namespace

std::vector<std::string> usable_instruction_sets() {
  bool avx2 = false, avx512 = false;
#ifdef __x86_64__
  avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
  // Every 64-bit Arm CPU has NEON, and no other gets that library.
  const std::pair<const char*, bool> candidates[] = {
      {"avx512", avx512},        {"avx2", avx2},         {"neon", true}, {"portable", true},
      {"avx512_emulated", avx2}, {"neon_emulated", true}};
  std::vector<std::string> usable;
  for (const auto& [name, runs] : candidates) {
    if (runs && access(library_path(name).c_str(), R_OK) == 0) usable.push_back(name);
  }
  if (usable.empty()) throw std::runtime_error("no kernel library for this CPU was built");
  return usable;
}

const Library& load_library(const std::string& instruction_set) {
  const std::vector<std::string> usable = usable_instruction_sets();
  if (std::find(usable.begin(), usable.end(), instruction_set) == usable.end()) {
    std::string names;
    for (const std::string& name : usable) names += " " + name;
    fail("the instruction set '", instruction_set, "' is not usable here; choose from:", names);
  }
  void* handle = open_keeping_affinity(library_path(instruction_set));
  void* entry = handle ? dlsym(handle, "jaxops_cpu_library") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return *reinterpret_cast<const Library* (*)()>(entry)();
}

}  // namespace jaxops::cpu

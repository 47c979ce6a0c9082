// The process's choice of kernel library, and what tests and benchmarks can force on its calls.
#pragma once

#include <memory>
#include <string>

#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {

struct Settings {
  std::string instruction_set, kernel;
  int64_t workers = 0;  // 0 follows XLA's pool
  bool poison = false, simulate = false;
  Caches caches;  // zeros follow the CPU
  const Library* library = nullptr;
};

// Calls that were planned under other settings are planned again. Defined in module.cc.
std::shared_ptr<const Settings> current_settings();

}  // namespace jaxops::cpu

// One custom call in a compiled program. XLA makes this state when it loads the program, and hands
// it to every run, so the call is decoded and planned once. That happens in its first run, since
// only then does XLA say how many threads there are.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ffi/common/xla_call.h"
#include "ffi/cpu/module/settings.h"

namespace jaxops::cpu {

class PlannedCall;

class CallSite {
 public:
  // XLA would assign one, but JAX registers handlers before types when its backend starts after our
  // import, and a handler's type must have its number by then. These are the bytes of "jaxops".
  static inline ffi::TypeId id{0x6a61786f7073};

  CallSite();
  ~CallSite();

  void run(const std::string& target, ffi::RemainingArgs operands, ffi::RemainingRets results,
           RawAttributes attributes, ffi::ThreadPool& pool);

 private:
  std::unique_ptr<PlannedCall> take_idle();

  // A plan points at its call's buffers, so runs that overlap need one each.
  std::mutex mutex_;
  std::vector<std::unique_ptr<PlannedCall>> idle_;
};

}  // namespace jaxops::cpu

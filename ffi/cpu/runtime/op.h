// The interface of a CPU op: a function from a call to a plan, registered under its FFI target.
// Each instruction set's library holds all the ops.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "ffi/common/call.h"
#include "ffi/cpu/runtime/caches.h"
#include "ffi/cpu/runtime/workers.h"
#include "ffi/cpu/vector/stored.h"

namespace jaxops::cpu {

// The kernels that a user may force. "own" is any but oneDNN; the others are values of
// `Plan::kernel`.
inline constexpr std::string_view kKernelNames[] = {
    "own",       "onednn", "direct", "col2im", "winograd4", "winograd3", "winograd2",
    "depthwise", "planar", "filter", "vector", "separable", "pairs"};

struct Context {
  Workers workers;
  // The kernel to use wherever it can serve the call; empty leaves it to the planner.
  std::string_view forced_kernel;
  Caches caches{};             // to plan for in place of this CPU's, in tests
  bool describe_only = false;  // the plan will not run; also fill in `takes_as_given` and `work`
};

// The choices for one call. They depend on shapes alone: the call has no buffers while it is
// planned, and others in each run. One plan's runs never overlap.
struct Plan {
  const char* kernel;
  std::function<void()> run;  // may refer to the call and the context
  const char* reorders = "";
  int64_t workspace_bytes = 0;  // about, over all workers
  int64_t work_items = 0;       // 0 where the op simply splits its rows evenly
  // False if the caller would do better to transpose the arrays around the call.
  bool takes_as_given = true;
  // The estimate's counts by kind, which the tool that fits the costs reads.
  std::vector<std::pair<const char*, double>> work = {};
  double cycles = 0;  // a convolution's estimate, on one worker
};

using Planner = Plan (*)(const Call&, const Context&);

// What the module sees of a library, through the one function that it exports.
struct Library {
  using Op = std::function<Plan(const Call&, const Context&)>;

  std::map<std::string, Op> ops;                                     // by FFI target
  std::map<std::string, std::function<std::string()>> info_entries;  // for `backends()`
  void (*set_poison)(bool);
};

Library& library();

// A static instance adds the op whose FFI target is "jaxops_" + name.
struct RegisterOp {
  RegisterOp(const std::string& name, Planner planner);
};

// A static instance adds an entry to `backends()`.
struct RegisterInfo {
  RegisterInfo(const char* name, std::string (*describe)());
};

// One of the `members` equal parts of a tensor, which may be absent.
template <typename T>
T* member_of(const Tensor* tensor, int64_t member, int64_t members) {
  return tensor ? tensor->as<T>() + member * (tensor->shape.elements() / members) : nullptr;
}

template <typename T>
Stored<T> stored_member_of(const Tensor* tensor, int64_t member, int64_t members,
                           DataType rounded = DataType::kFloat32) {
  return tensor ? Stored<T>(*tensor, rounded) + member * (tensor->shape.elements() / members)
                : Stored<T>();
}

}  // namespace jaxops::cpu

// The interface through which a CUDA op registers its FFI target with the Python module.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "ffi/common/call.h"

namespace jaxops::cuda {

struct Settings {
  int64_t cudnn_workspace_limit = int64_t(1) << 30;
  bool cudnn_deterministic = false;
  int64_t cudnn_max_elements = kMaxExtent;  // of one tensor; larger batches go in slices
  int64_t ragged_tile = -1;  // forces one of the ragged product's tile sizes, to compare them
};

// What XLA lends to one call.
struct Device {
  cudaStream_t stream;
  // 16-byte aligned, and valid for the work that the call puts on the stream. Throws on failure.
  std::function<void*(int64_t bytes)> allocator;
  // XLA waits about 10 seconds before it refuses a request, and a call frees nothing until it ends.
  // So a request as large as one that was refused fails at once.
  mutable std::optional<int64_t> refused_bytes = std::nullopt;

  template <typename T = char>
  T* allocate(int64_t count) const {
    if (count == 0) return nullptr;
    const int64_t bytes = checked_product(count, sizeof(T));
    if (refused_bytes && bytes >= *refused_bytes) throw std::bad_alloc();
    try {
      return static_cast<T*>(allocator(bytes));
    } catch (const std::bad_alloc&) {
      refused_bytes = bytes;
      throw;
    }
  }
};

// The choices for one call. They need neither data nor a GPU, so `explain` can make them.
struct Plan {
  const char* kernel;
  std::function<void(const Device&)> run;  // may refer to the call
  std::string reorders = "";
  int64_t workspace_bytes = 0;  // without cuDNN's own, which depends on the device
  int64_t work_items = 0;       // the main kernel's blocks, where the op tiles its work
};

using Planner = Plan (*)(const Call&, const Settings&);

// XLA may record an op that takes no scratch into a CUDA graph.
enum class Scratch { kSome, kNone };

struct Op {
  Planner planner;
  Scratch scratch;
};

// By FFI target. Never destroyed: XLA may still be running a call while the interpreter exits.
inline std::map<std::string, Op>& ops() {
  static auto* const instance = new std::map<std::string, Op>;
  return *instance;
}

// A static instance adds the op whose FFI target is "jaxops_" + name.
struct RegisterOp {
  RegisterOp(const std::string& name, Planner planner, Scratch scratch = Scratch::kSome) {
    ops()["jaxops_" + name] = {planner, scratch};
  }
};

inline Plan plan_call(const std::string& target, const Call& call, const Settings& settings) {
  require(ops().count(target), "there is no CUDA target '", target, "'");
  return ops().at(target).planner(call, settings);
}

inline Plan nothing_to_do() {
  return {"empty", [](const Device&) {}};
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

// Whether 16-byte accesses may start at each pointer. Null, as in a plan, counts as aligned.
template <typename... Pointers>
bool aligned(Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

constexpr int64_t sum_size_of(DataType type) { return type == DataType::kFloat64 ? 8 : 4; }

}  // namespace jaxops::cuda

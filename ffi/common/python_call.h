// Conversions between Python and C++ for `explain`: a `Call` without buffers in, and its plan out.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ffi/common/call.h"

namespace jaxops {

using PythonTensors = std::vector<std::pair<std::string, std::vector<int64_t>>>;
using PythonAttributes =
    std::map<std::string, std::variant<int64_t, double, std::string, std::vector<int64_t>>>;

inline std::vector<Tensor> to_tensors(const PythonTensors& described) {
  std::vector<Tensor> tensors;
  for (const auto& [name, dims] : described) {
    int type = 0;
    while (type < int(DataType::kOther) && kTypeNames[type] != name) ++type;
    tensors.push_back({DataType(type), Shape(dims.begin(), dims.end()), nullptr});
  }
  return tensors;
}

inline Call to_call(const PythonTensors& operands, const PythonTensors& results,
                    const PythonAttributes& attributes) {
  Call call{to_tensors(operands), to_tensors(results), {}};
  for (const auto& entry : attributes) {
    std::visit(
        [&](const auto& value) {
          if constexpr (std::is_same_v<decltype(value), const std::vector<int64_t>&>) {
            call.attributes.set(entry.first, Shape(value.begin(), value.end()));
          } else {
            call.attributes.set(entry.first, value);
          }
        },
        entry.second);
  }
  call.attributes.check_version();
  return call;
}

// Either backend's plan, as `explain` reads it.
template <typename Plan>
nanobind::dict describe(const Plan& plan) {
  nanobind::dict described;
  described["kernel"] = plan.kernel;
  described["reorders"] = plan.reorders;
  described["workspace_bytes"] = plan.workspace_bytes;
  described["work_items"] = plan.work_items;
  return described;
}

}  // namespace jaxops

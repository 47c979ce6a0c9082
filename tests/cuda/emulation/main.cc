// Serves FFI calls from standard input; tests/cuda/emulator.py is the other end.
//
// A request is a line: the target, the options, the attributes, then the operands' and results'
// types and shapes. The operands' bytes follow. The reply is "error <message>", or a line that
// starts with "ok", followed by the results' bytes.
#include <cstring>
#include <iostream>
#include <memory>

#include "ffi/cuda/runtime/op.h"
#include "tests/cuda/emulation/cudnn_stand_in.h"
#include "tests/cuda/emulation/scheduler.h"

namespace jaxops::cuda {
namespace {

template <typename T = int64_t>
T next() {
  T value{};
  std::cin >> value;
  emulation::expect(bool(std::cin), "the request is malformed");
  return value;
}

Shape next_shape() {
  Shape shape(next<size_t>());
  for (int64_t& size : shape) size = next();
  return shape;
}

Attributes next_attributes() {
  Attributes attributes;
  for (int64_t count = next(); count > 0; --count) {
    const auto name = next<std::string>();
    const char kind = next<char>();
    if (kind == 'i') attributes.set(name, next());
    if (kind == 'f') attributes.set(name, std::strtod(next<std::string>().c_str(), nullptr));
    if (kind == 's') attributes.set(name, next<std::string>());
    if (kind == 'a') attributes.set(name, next_shape());
  }
  return attributes;
}

std::vector<Tensor> next_tensors() {
  std::vector<Tensor> tensors(next());
  for (Tensor& tensor : tensors) {
    const auto name = next<std::string>();
    for (int type = 0; type < int(DataType::kOther); ++type) {
      if (kTypeNames[type] == name) tensor.type = DataType(type);
    }
    tensor.shape = next_shape();
  }
  return tensors;
}

struct Request {
  std::string target = next<std::string>();
  Settings settings{next(), next<bool>(), next(), next()};
  emulation::CudnnFaults cudnn_faults{next<bool>(), next<bool>(), next()};
  int64_t largest_allocation = next();
  bool misalign = next<bool>();
  Attributes attributes = next_attributes();
  std::vector<Tensor> operands = next_tensors(), results = next_tensors();
  Shape aliases = next_shape();  // for each result, the operand that it overwrites, or -1
  std::vector<std::string> inputs;

  Request() {
    std::cin.ignore();
    for (const Tensor& operand : operands) {
      std::cin.read(inputs.emplace_back(operand.bytes(), 0).data(), operand.bytes());
    }
  }
};

struct Outcome {
  std::string kernel;
  emulation::Counts counts;
  int64_t scratch_bytes = 0, planned_bytes;
  std::vector<std::string> outputs;
};

// Each buffer is an allocation of its exact size, and starts as NaN. Empty ones are null.
Outcome execute(const Request& request) {
  std::vector<std::unique_ptr<char[]>> memory;
  const auto allocate = [&](int64_t bytes, int64_t offset) -> void* {
    if (bytes == 0) return nullptr;
    return std::memset(memory.emplace_back(new char[offset + bytes]).get() + offset, 0xff, bytes);
  };
  Call call{request.operands, request.results, request.attributes};
  call.attributes.check_version();
  for (auto* tensors : {&call.operands, &call.results}) {
    for (Tensor& tensor : *tensors)
      tensor.data = allocate(tensor.bytes(), request.misalign * size_of(tensor.type));
  }
  auto inputs = request.inputs;
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs[i].copy(call.operands[i].as<char>(), inputs[i].size());
  for (size_t i = 0; i < call.results.size(); ++i) {
    if (request.aliases[i] < 0) continue;
    call.results[i].data = call.operands[request.aliases[i]].data;
    inputs[request.aliases[i]].clear();
  }

  Outcome outcome;
  emulation::counts = {};
  int64_t refused = INT64_MAX;
  const Plan plan = plan_call(request.target, call, request.settings);
  plan.run({emulation::kStream, [&](int64_t bytes) {
              emulation::expect(ops().at(request.target).scratch == Scratch::kSome,
                                "an op that may be recorded into a CUDA graph took scratch");
              emulation::expect(bytes < refused, "XLA would wait 10 seconds to refuse this too");
              if (bytes > request.largest_allocation) {
                refused = bytes;
                throw std::bad_alloc();
              }
              outcome.scratch_bytes += bytes;
              return allocate(bytes, 0);
            }});
  outcome.kernel = plan.kernel;
  outcome.counts = emulation::counts;
  outcome.planned_bytes = plan.workspace_bytes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    emulation::expect(inputs[i] == std::string_view(call.operands[i].as<char>(), inputs[i].size()),
                      "an operand was overwritten");
  }
  for (const Tensor& result : call.results) {
    outcome.outputs.emplace_back(std::string_view(result.as<char>(), result.bytes()));
  }
  return outcome;
}

void serve(const Request& request) {
  auto& cudnn = emulation::cudnn;
  cudnn.faults = request.cudnn_faults;
  emulation::reversed = false;
  const Outcome outcome = execute(request);
  emulation::reversed = true;
  emulation::expect(execute(request).outputs == outcome.outputs,
                    "a race: the results depend on the order of the threads");
  std::cout << "ok " << outcome.kernel;
  for (int64_t figure :
       {outcome.counts.launches, outcome.counts.fetched_bytes, outcome.counts.tensor_products,
        outcome.counts.bank_conflicts, outcome.scratch_bytes, outcome.planned_bytes, cudnn.handles,
        cudnn.rankings, cudnn.failures, int64_t(cudnn.algorithm), int64_t(cudnn.math),
        int64_t(cudnn.channels_last)}) {
    std::cout << ' ' << figure;
  }
  std::cout << '\n';
  for (const std::string& output : outcome.outputs) std::cout << output;
}

}  // namespace
}  // namespace jaxops::cuda

int main() {
  std::ios::sync_with_stdio(false);
  while (std::cin.peek() != EOF) {
    try {
      jaxops::cuda::serve(jaxops::cuda::Request());
    } catch (const std::exception& problem) {
      std::cout << "error " << problem.what() << '\n';
    }
    std::cout.flush();
  }
}

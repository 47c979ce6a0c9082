// Runs under the emulator, and serves calls to a kernel library from its standard input.
//
//   server LIBRARY
#include <dlfcn.h>

#include "tests/arm/emulation/wire.h"

namespace jaxops::cpu::remote {
namespace {

void serve(const Library& library, Request& request, Reader& in, Writer& out) {
  std::map<void*, std::vector<char>> buffers;
  if (request.runs) {
    for (const auto& [address, size] : buffer_sizes(request)) {
      buffers[address].resize(size);
      in.bytes(buffers[address].data(), size);
    }
  }
  Call call{request.operands, request.results, {}};
  for (auto* tensors : {&call.operands, &call.results}) {
    for (Tensor& tensor : *tensors) tensor.data = buffers[tensor.data].data();
  }
  for (const auto& [name, value] : request.attributes) call.attributes.set(name, value);
  const Context context{Workers(request.workers, 1, nullptr), request.forced_kernel, request.caches,
                        request.describe_only};
  library.set_poison(request.poison);
  Reply reply;
  try {
    const Plan plan = library.ops.at(request.target)(call, context);
    if (request.runs) plan.run();
    reply = {"",
             plan.kernel,
             plan.reorders,
             plan.workspace_bytes,
             plan.work_items,
             plan.takes_as_given,
             {plan.work.begin(), plan.work.end()}};
  } catch (const std::exception& error) {
    reply.error = error.what();
  }
  pass(out, reply);
  if (!request.runs || !reply.error.empty()) return;
  for (const Tensor& result : call.results) out.bytes(result.data, result.bytes());
}

}  // namespace
}  // namespace jaxops::cpu::remote

int main(int argc, char** argv) {
  using namespace jaxops::cpu;
  using namespace jaxops::cpu::remote;
  void* handle = argc == 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  if (!handle) return std::fputs(argc == 2 ? dlerror() : "usage: server LIBRARY", stderr), 2;
  const Library& library =
      *reinterpret_cast<const Library* (*)()>(dlsym(handle, "jaxops_cpu_library"))();
  Reader in{stdin};
  Writer out{stdout};
  std::vector<std::string> targets;
  for (const auto& op : library.ops) targets.push_back(op.first);
  pass(out, targets);
  while (std::fflush(stdout) == 0 && std::ungetc(std::getchar(), stdin) != EOF) {
    Request request;
    pass(in, request);
    serve(library, request, in, out);
  }
}

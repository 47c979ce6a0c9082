// A kernel library for the host that sends every call to the real one under an emulator. The usual
// tests then check that library, while Python and XLA run at full speed.
// JAXOPS_EMULATED_SERVER is the shell command that starts server.cc.
#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>

#include "tests/arm/emulation/wire.h"

namespace jaxops::cpu::remote {
namespace {

class Server {
 public:
  Server() {
    const char* command = std::getenv("JAXOPS_EMULATED_SERVER");
    int requests[2], replies[2];
    if (!command || pipe2(requests, O_CLOEXEC) || pipe2(replies, O_CLOEXEC)) {
      throw std::runtime_error("cannot start the server in JAXOPS_EMULATED_SERVER");
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, requests[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, replies[1], STDOUT_FILENO);
    const char* words[] = {"sh", "-c", command, nullptr};
    posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(words), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(requests[0]), close(replies[1]);
    out_.file = fdopen(requests[1], "w"), in_.file = fdopen(replies[0], "r");
    pass(in_, targets);
  }

  Reply ask(Request request) {
    const std::lock_guard<std::mutex> lock(mutex_);
    pass(out_, request);
    if (request.runs) {
      for (const auto& [address, size] : buffer_sizes(request)) out_.bytes(address, size);
    }
    std::fflush(out_.file);
    Reply reply;
    pass(in_, reply);
    if (!reply.error.empty()) throw std::invalid_argument(reply.error);
    if (request.runs) {
      for (const Tensor& result : request.results) in_.bytes(result.data, result.bytes());
    }
    return reply;
  }

  // A plan's texts outlive it.
  const char* lasting(const std::string& text) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return texts_.insert(text).first->c_str();
  }

  std::vector<std::string> targets;

 private:
  std::mutex mutex_;
  Writer out_{};
  Reader in_{};
  std::set<std::string> texts_;
};

std::atomic<bool> poisoning{false};

Plan plan(Server& server, const std::string& target, const Call& call, const Context& context) {
  Request request{target,
                  std::string(context.forced_kernel),
                  call.operands,
                  call.results,
                  call.attributes.entries(),
                  context.workers.count(),
                  context.caches,
                  context.describe_only,
                  poisoning};
  const Reply reply = server.ask(request);
  const auto run = [&server, &call, request]() mutable {
    request.runs = true, request.operands = call.operands, request.results = call.results;
    server.ask(request);
  };
  Plan found{server.lasting(reply.kernel),
             run,
             server.lasting(reply.reorders),
             reply.workspace_bytes,
             reply.work_items,
             reply.takes_as_given};
  for (const auto& [kind, count] : reply.work) found.work.emplace_back(server.lasting(kind), count);
  return found;
}

const Library* connect() {
  Server* const server = new Server;
  Library* const library = new Library{{}, {}, [](bool poison) { poisoning = poison; }};
  for (const std::string& target : server->targets) {
    library->ops[target] = [=](const Call& call, const Context& context) {
      return plan(*server, target, call, context);
    };
  }
  return library;
}

}  // namespace
}  // namespace jaxops::cpu::remote

extern "C" [[gnu::visibility("default")]] const jaxops::cpu::Library* jaxops_cpu_library() {
  static const jaxops::cpu::Library* const library = jaxops::cpu::remote::connect();
  return library;
}

// The team of threads that runs parallel loops. Its helpers are tasks on XLA's pool. Each stays a
// moment after a loop, since the next usually starts sooner than a sleeping thread could wake, and
// always takes the same share of a loop, whose data may still be in its core's cache.
#pragma once

#include <cstdint>
#include <functional>

#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu {

// Queues a task on the pool.
using Schedule = std::function<void(std::function<void()>)>;

// Runs each item once, on the caller and up to `threads - 1` helpers, and rethrows the first
// exception. The caller may itself be a pool thread. So it waits only for helpers that have begun,
// never for a queued task, which a busy pool might never reach.
void run_on_team(int64_t items, int64_t threads, const Workers::Item& item,
                 const Schedule& schedule);

}  // namespace jaxops::cpu

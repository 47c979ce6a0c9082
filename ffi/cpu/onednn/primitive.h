// A cache of single-threaded oneDNN primitives. Ops spread slices of their work over XLA's pool, so
// the process has one pool and no spinning OpenMP threads.
#pragma once

#include <dnnl.hpp>
#include <initializer_list>

#include "ffi/common/lru_cache.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu::onednn {

const dnnl::engine& engine();

// Every primitive takes its scratchpad from us: oneDNN's own is not safe across threads.
dnnl::primitive_attr attributes();

class Primitive {
 public:
  using Key = std::vector<int64_t>;

  // Built once for each key, and kept in a bounded cache. Null if oneDNN has no such primitive.
  static std::shared_ptr<const Primitive> get(
      const Key& key, const std::function<dnnl::primitive_desc_base()>& describe);

  // Pairs of DNNL_ARG_* and its buffer.
  void run(std::initializer_list<std::pair<int, const void*>> buffers) const;

  dnnl::memory::desc layout(int argument) const {
    return description_.query_md(dnnl::query::exec_arg_md, argument);
  }
  // Whether it is one of the plain loops that oneDNN falls back on.
  bool is_reference() const;

 private:
  dnnl::primitive_desc_base description_;
  dnnl::primitive primitive_;
};

}  // namespace jaxops::cpu::onednn

// Creates, caches and runs oneDNN primitives, with OpenMP limited to the calling thread.
#include "ffi/cpu/onednn/primitive.h"

#include <dlfcn.h>

#include <cstring>

#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu::onednn {
namespace {

// Limits the calling thread's OpenMP regions to itself. PyTorch and scikit-learn share the
// runtime, and the caller may be the user's own thread, so the old limit is put back.
class SingleThreadScope {
 public:
  SingleThreadScope() : before_(runtime().get ? runtime().get() : 1) {
    if (before_ != 1) runtime().set(1);
  }
  ~SingleThreadScope() {
    if (before_ != 1) runtime().set(before_);
  }

 private:
  struct Runtime {
    int (*get)() = nullptr;
    void (*set)(int) = nullptr;
  };

  // Looked up through oneDNN's library, to reach whichever OpenMP it was linked with, if any.
  static const Runtime& runtime() {
    static const Runtime found = [] {
      Dl_info where;
      if (!dladdr(reinterpret_cast<void*>(&dnnl_version), &where)) return Runtime{};
      void* handle = dlopen(where.dli_fname, RTLD_NOW | RTLD_NOLOAD);
      if (!handle) return Runtime{};
      return Runtime{reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_max_threads")),
                     reinterpret_cast<void (*)(int)>(dlsym(handle, "omp_set_num_threads"))};
    }();
    return found;
  }

  int before_;
};

constexpr size_t kCachedPrimitives = 1024;

// Never destroyed, as the engine: XLA may still be running a call while the interpreter exits.
LruCache<Primitive>& cache = *new LruCache<Primitive>(kCachedPrimitives);

const RegisterInfo kVersionInfo("onednn", [] {
  const dnnl_version_t* version = dnnl_version();
  return std::to_string(version->major) + "." + std::to_string(version->minor) + "." +
         std::to_string(version->patch);
});

const RegisterInfo kCacheInfo("onednn_cache", [] {
  return std::to_string(cache.size()) + " of " + std::to_string(kCachedPrimitives) + " held, " +
         std::to_string(cache.builds()) + " built";
});

}  // namespace

const dnnl::engine& engine() {
  static const dnnl::engine& instance = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return instance;
}

dnnl::primitive_attr attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  // The default follows ONEDNN_DEFAULT_FPMATH_MODE, which may round float32 to 16 bits.
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

std::shared_ptr<const Primitive> Primitive::get(
    const Key& key, const std::function<dnnl::primitive_desc_base()>& describe) {
  auto found = cache.get(key, [&] {
    const SingleThreadScope single_thread;
    Primitive built;
    try {
      built.description_ = describe();
      built.primitive_ = dnnl::primitive(built.description_.get());
    } catch (const dnnl::error& error) {
      if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
      // The refusal is cached too, and the caller turns to our own kernels.
    }
    return built;
  });
  return found->primitive_ ? found : nullptr;
}

void Primitive::run(std::initializer_list<std::pair<int, const void*>> buffers) const {
  const SingleThreadScope single_thread;
  const ScratchBuffer<char> scratchpad(layout(DNNL_ARG_SCRATCHPAD).get_size());
  std::unordered_map<int, dnnl::memory> arguments;
  const auto add = [&](int argument, const void* data) {
    arguments.emplace(argument, dnnl::memory(layout(argument), engine(), const_cast<void*>(data)));
  };
  for (const auto& [argument, data] : buffers) {
    if (data) add(argument, data);
  }
  add(DNNL_ARG_SCRATCHPAD, scratchpad.data());
  dnnl::stream stream(engine());
  primitive_.execute(stream, arguments);
  stream.wait();
}

bool Primitive::is_reference() const { return std::strstr(description_.impl_info_str(), "ref"); }

}  // namespace jaxops::cpu::onednn

// The pipe protocol between the host and the emulator. Both are 64-bit and little-endian.
// One `pass` describes each type for both directions.
#pragma once

#include <cstdio>
#include <stdexcept>

#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu::remote {

struct Writer {
  std::FILE* file;

  void bytes(void* data, size_t size) {
    if (size && std::fwrite(data, size, 1, file) != 1) throw std::runtime_error("a pipe closed");
  }
};

struct Reader {
  std::FILE* file;

  void bytes(void* data, size_t size) {
    if (size && std::fread(data, size, 1, file) != 1) throw std::runtime_error("a pipe closed");
  }
};

struct Request {
  std::string target, forced_kernel;
  std::vector<Tensor> operands, results;
  std::vector<std::pair<std::string, Attributes::Value>> attributes;
  int64_t workers = 1;
  Caches caches;
  bool describe_only = false, poison = false;
  bool runs = false;  // if so, the bytes of each distinct buffer follow
};

// The bytes of each result follow, if the call ran.
struct Reply {
  std::string error, kernel, reorders;
  int64_t workspace_bytes = 0, work_items = 0;
  bool takes_as_given = true;
  std::vector<std::pair<std::string, double>> work;
};

template <typename T>
constexpr bool kIsPair = false;
template <typename A, typename B>
constexpr bool kIsPair<std::pair<A, B>> = true;

template <typename Stream, typename... Values>
void pass_all(Stream& stream, Values&... values);

template <typename Stream, typename T>
void pass(Stream& stream, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    stream.bytes(&value, sizeof value);
  } else if constexpr (kIsPair<T>) {
    pass_all(stream, value.first, value.second);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    pass_all(stream, value.type, value.shape, value.data);  // the address only names the buffer
  } else if constexpr (std::is_same_v<T, Attributes::Value>) {
    const T kinds[] = {int64_t(), double(), std::string(), Shape()};
    size_t kind = value.index();
    pass(stream, kind);
    if (kind != value.index()) value = kinds[kind];
    std::visit([&](auto& held) { pass(stream, held); }, value);
  } else if constexpr (std::is_same_v<T, Request>) {
    pass_all(stream, value.target, value.forced_kernel, value.operands, value.results,
             value.attributes, value.workers, value.caches, value.describe_only, value.poison,
             value.runs);
  } else if constexpr (std::is_same_v<T, Reply>) {
    pass_all(stream, value.error, value.kernel, value.reorders, value.workspace_bytes,
             value.work_items, value.takes_as_given, value.work);
  } else {
    size_t size = value.size();
    pass(stream, size);
    value.resize(size);
    for (auto& element : value) pass(stream, element);
  }
}

template <typename Stream, typename... Values>
void pass_all(Stream& stream, Values&... values) {
  (pass(stream, values), ...);
}

// The bytes of each buffer, by its address on the host. A result may share an operand's.
inline std::map<void*, int64_t> buffer_sizes(const Request& request) {
  std::map<void*, int64_t> sizes;
  for (const auto* tensors : {&request.operands, &request.results}) {
    for (const Tensor& tensor : *tensors) {
      sizes[tensor.data] = std::max(sizes[tensor.data], tensor.bytes());
    }
  }
  return sizes;
}

}  // namespace jaxops::cpu::remote

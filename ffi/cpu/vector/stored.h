// A pointer to values whose stored type is known only at run time. Kernels compute in float32 or
// float64, and convert a cache's worth at a time, so one copy of a kernel serves every type.
#pragma once

#include <type_traits>

#include "ffi/common/call.h"

namespace jaxops::cpu {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// A float32 that is read as if it had first been cast to S.
template <typename S>
struct RoundedTo {
  float value;
};

// kWide is the type that the kernel computes in.
enum class Storage { kWide, kBFloat16, kFloat16, kRoundedToBFloat16, kRoundedToFloat16 };

// float32 is read as if it had been cast to `rounded`.
constexpr Storage storage_of(DataType type, DataType rounded = DataType::kFloat32) {
  if (type == DataType::kBFloat16) return Storage::kBFloat16;
  if (type == DataType::kFloat16) return Storage::kFloat16;
  if (type != DataType::kFloat32 || rounded == DataType::kFloat32) return Storage::kWide;
  return rounded == DataType::kBFloat16 ? Storage::kRoundedToBFloat16 : Storage::kRoundedToFloat16;
}

constexpr bool gives_bfloat16(Storage storage) {
  return storage == Storage::kBFloat16 || storage == Storage::kRoundedToBFloat16;
}

// `count` rows of `size` values. They are `pitch` apart as stored, and `wide_pitch` apart widened.
struct StoredRows {
  int64_t size, count = 1, pitch = 0, wide_pitch = 0;
};

// T is the computed type. float64 is always stored as it is.
template <typename T>
class Stored {
 public:
  Stored(const T* data = nullptr) : Stored(data, Storage::kWide) {}
  Stored(const void* data, Storage storage)
      : data_(static_cast<char*>(const_cast<void*>(data))), storage_(storage) {}
  explicit Stored(const Tensor& tensor, DataType rounded = DataType::kFloat32)
      : Stored(tensor.data, storage_of(tensor.type, rounded)) {}

  explicit operator bool() const { return data_; }
  Stored operator+(int64_t values) const { return {data_ + values * value_bytes(), storage_}; }

  void* data() const { return data_; }
  Storage storage() const { return storage_; }
  bool converts() const { return storage_ != Storage::kWide; }
  int64_t value_bytes() const {
    return storage_ == Storage::kBFloat16 || storage_ == Storage::kFloat16 ? 2 : sizeof(T);
  }
  // Only if it does not convert.
  T* wide() const { return reinterpret_cast<T*>(data_); }

  void read(T* to, const StoredRows& rows) const;
  void write(const T* from, const StoredRows& rows) const;
  T get(int64_t index) const {
    T value;
    return converts() ? ((*this + index).read(&value, {1}), value) : wide()[index];
  }

  // Calls `function` with a pointer of the stored type, for `read` and `write` in storage.h.
  template <typename Function>
  void visit(Function&& function) const {
    if constexpr (std::is_same_v<T, float>) {
      switch (storage_) {
        case Storage::kBFloat16:
          return function(reinterpret_cast<BFloat16*>(data_));
        case Storage::kFloat16:
          return function(reinterpret_cast<Float16*>(data_));
        case Storage::kRoundedToBFloat16:
          return function(reinterpret_cast<RoundedTo<BFloat16>*>(data_));
        case Storage::kRoundedToFloat16:
          return function(reinterpret_cast<RoundedTo<Float16>*>(data_));
        case Storage::kWide:
          break;
      }
    }
    function(wide());
  }

 private:
  char* data_;
  Storage storage_;
};

// Calls `function(T{})` for the type in which data of a float `type` is computed.
template <typename Function>
auto with_wide_type(DataType type, Function&& function) {
  require(type < DataType::kInt32, "the data is ", type, "; it must be a float type");
  return type == DataType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace jaxops::cpu

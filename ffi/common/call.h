// An FFI call's buffers and attributes as plain data. Handlers decode it from XLA, and `explain`
// from Python without buffers.
//
// Every operand and result starts with the same leading axes, any number of them. Each of their
// positions is a "member": an independent problem, with a kernel of its own.
//
// Exported functions store targets and attributes, so these are a format: to change one's
// meaning, raise kAttributesVersion here and in custom_call.py, and keep reading the old versions.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ffi/common/check.h"

namespace jaxops {

inline constexpr int64_t kAttributesVersion = 2;  // 2 added channels_first

enum class DataType {
  kFloat32,
  kFloat64,
  kBFloat16,
  kFloat16,
  kInt32,
  kComplex64,
  kComplex128,
  kBool,
  kOther
};

inline constexpr std::string_view kTypeNames[] = {"float32",    "float64", "bfloat16",
                                                  "float16",    "int32",   "complex64",
                                                  "complex128", "bool",    "an unsupported type"};

inline std::ostream& operator<<(std::ostream& out, DataType type) {
  return out << kTypeNames[int(type)];
}

constexpr int64_t size_of(DataType type) {
  constexpr int64_t kSizes[] = {4, 8, 2, 2, 4, 8, 16, 1, 0};
  return kSizes[int(type)];
}

constexpr bool is_computed_in_float32(DataType type) {
  return type == DataType::kFloat32 || size_of(type) == 2;
}

constexpr bool is_complex(DataType type) {
  return type == DataType::kComplex64 || type == DataType::kComplex128;
}

struct Shape : std::vector<int64_t> {
  using std::vector<int64_t>::vector;

  // Negative axes count from the end.
  int64_t dim(int64_t axis) const { return at(axis < 0 ? axis + rank() : axis); }
  int64_t rank() const { return int64_t(size()); }
  int64_t elements(int64_t from, int64_t to) const {
    int64_t product = 1;
    for (int64_t axis = from; axis < to; ++axis) product = checked_product(product, at(axis));
    return product;
  }
  int64_t elements() const { return elements(0, rank()); }
  Shape first(int64_t count) const { return Shape(begin(), begin() + count); }
  Shape then(const Shape& rest) const {
    Shape joined = *this;
    joined.insert(joined.end(), rest.begin(), rest.end());
    return joined;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '(';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ')';
}

// Dense and row-major. `data` is null while a call is being planned on the CPU, or described.
struct Tensor {
  DataType type = DataType::kOther;
  Shape shape;
  void* data = nullptr;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int64_t bytes() const { return checked_product(shape.elements(), size_of(type)); }

  const Tensor& expect(std::string_view name, DataType wanted_type, const Shape& wanted) const {
    require(type == wanted_type && shape == wanted, name, " is ", type, shape, ", but the other ",
            "arguments need ", wanted_type, wanted);
    return *this;
  }
  // As `expect`, but any two types that are computed in float32 go together.
  const Tensor& expect_mixed(std::string_view name, DataType other, const Shape& wanted) const {
    const bool mixes = is_computed_in_float32(type) && is_computed_in_float32(other);
    return expect(name, mixes ? type : other, wanted);
  }
  const Tensor& expect_floats(std::string_view name, int64_t min_rank) const {
    require(type < DataType::kInt32, name, " is ", type, "; it must be a float type");
    require(shape.rank() >= min_rank, name, " has shape ", shape, "; it needs at least ", min_rank,
            " axes");
    bytes();
    return *this;
  }
};

class Attributes {
 public:
  using Value = std::variant<int64_t, double, std::string, Shape>;

  void set(std::string_view name, Value value) { entries_.emplace_back(name, std::move(value)); }

  int64_t integer(std::string_view name, int64_t min, int64_t max = kMaxExtent) const {
    const int64_t value = get<int64_t>(name);
    require(min <= value && value <= max, name, "=", value, " must be from ", min, " to ", max);
    return value;
  }
  bool flag(std::string_view name) const { return integer(name, 0, 1); }
  double number(std::string_view name) const { return get<double>(name); }
  const std::string& text(std::string_view name) const { return get<std::string>(name); }

  // A negative count accepts any length.
  const Shape& integers(std::string_view name, int64_t count, int64_t min) const {
    const Shape& values = get<Shape>(name);
    require(count < 0 || values.rank() == count, name, "=", values, " must have ", count,
            " entries");
    for (int64_t value : values) {
      require(min <= value && value <= kMaxExtent, name, "=", values, " must hold values from ",
              min, " to ", kMaxExtent);
    }
    return values;
  }

  // The enumerator at the position of the attribute's text in `names`.
  template <typename Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> names) const {
    const std::string& value = text(name);
    for (const std::string_view& known : names) {
      if (known == value) return Enum(&known - names.begin());
    }
    fail(name, "='", value, "' is unknown");
  }

  bool has(std::string_view name) const { return find(name) != nullptr; }
  const std::vector<std::pair<std::string, Value>>& entries() const { return entries_; }

  void check_version() const {
    const int64_t version = integer("version", 1);
    require(version <= kAttributesVersion, "the call has attributes of version ", version,
            ", from a later jaxops; upgrade jaxops to run it");
  }

 private:
  const Value* find(std::string_view name) const {
    for (const auto& [key, value] : entries_) {
      if (key == name) return &value;
    }
    return nullptr;
  }
  template <typename T>
  const T& get(std::string_view name) const {
    const T* value = std::get_if<T>(find(name));
    require(value != nullptr, "the attribute '", name, "' is missing or of the wrong type");
    return *value;
  }

  std::vector<std::pair<std::string, Value>> entries_;
};

// Whether the images' channels come right after the batch axis. Only the CPU takes that.
inline bool is_channels_first(const Attributes& attributes) {
  return attributes.has("channels_first") && attributes.flag("channels_first");
}

// The type to which a product rounds its float32 factors as it reads them.
inline DataType rounded_type(const Attributes& attributes) {
  if (!attributes.has("rounded")) return DataType::kFloat32;
  return attributes.choice<bool>("rounded", {"bfloat16", "float16"}) ? DataType::kFloat16
                                                                     : DataType::kBFloat16;
}

struct Call {
  std::vector<Tensor> operands, results;
  Attributes attributes;

  // For a call that restates another, with as many tensors.
  void use_buffers_of(const Call& other) {
    for (size_t i = 0; i < operands.size(); ++i) operands[i].data = other.operands[i].data;
    for (size_t i = 0; i < results.size(); ++i) results[i].data = other.results[i].data;
  }

  void expect_counts(size_t operand_count, size_t result_count) const {
    require(operands.size() == operand_count && results.size() == result_count, "the call has ",
            operands.size(), " operands and ", results.size(), " results, not ", operand_count,
            " and ", result_count);
  }
};

}  // namespace jaxops

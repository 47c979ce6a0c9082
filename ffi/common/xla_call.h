// Converts XLA's FFI buffers and attributes to a `Call`, and exceptions to XLA errors.
#pragma once

#include <algorithm>
#include <exception>
#include <new>
#include <string>
#include <string_view>

#include "ffi/common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

// Bind with `.Attrs<RawAttributes>()`. ffi::Dictionary cannot list attributes of unknown types.
struct RawAttributes {
  const XLA_FFI_Attrs* attrs;
};

}  // namespace jaxops

template <>
struct xla::ffi::AttrDecoding<jaxops::RawAttributes> {
  using Type = jaxops::RawAttributes;
  static std::optional<Type> Decode(XLA_FFI_AttrType, void* attrs, DiagnosticEngine&) {
    return Type{static_cast<const XLA_FFI_Attrs*>(attrs)};
  }
};

namespace jaxops {

namespace ffi = xla::ffi;

inline Tensor to_tensor(const ffi::AnyBuffer& buffer) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::F64, ffi::BF16, ffi::F16,
                                      ffi::S32, ffi::C64, ffi::C128, ffi::PRED};
  int type = 0;
  while (type < int(DataType::kOther) && kTypes[type] != buffer.element_type()) ++type;
  const auto dimensions = buffer.dimensions();
  return {DataType(type), Shape(dimensions.begin(), dimensions.end())};
}

inline Attributes to_attributes(RawAttributes raw) {
  Attributes attributes;
  for (int64_t i = 0; i < raw.attrs->size; ++i) {
    const std::string_view name(raw.attrs->names[i]->ptr, raw.attrs->names[i]->len);
    const void* value = raw.attrs->attrs[i];
    if (raw.attrs->types[i] == XLA_FFI_AttrType_STRING) {
      const auto* text = static_cast<const XLA_FFI_ByteSpan*>(value);
      attributes.set(name, std::string(text->ptr, text->len));
    } else if (raw.attrs->types[i] == XLA_FFI_AttrType_SCALAR) {
      const auto [type, data] = *static_cast<const XLA_FFI_Scalar*>(value);
      if (type == XLA_FFI_DataType_S64) attributes.set(name, *static_cast<const int64_t*>(data));
      if (type == XLA_FFI_DataType_F64) attributes.set(name, *static_cast<const double*>(data));
    } else if (raw.attrs->types[i] == XLA_FFI_AttrType_ARRAY) {
      const auto* array = static_cast<const XLA_FFI_Array*>(value);
      const auto* first = static_cast<const int64_t*>(array->data);
      if (array->dtype == XLA_FFI_DataType_S64)
        attributes.set(name, Shape(first, first + array->size));
    }
  }
  attributes.check_version();
  return attributes;
}

// Calls `use(tensor, buffer)` for each operand and result.
template <typename Use>
void for_buffers(Call& call, ffi::RemainingArgs operands, ffi::RemainingRets results, Use use) {
  call.expect_counts(operands.size(), results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "operand ", i, " is not a buffer");
    use(call.operands[i], *buffer);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "result ", i, " is not a buffer");
    use(call.results[i], **buffer);
  }
}

// The call without its data.
inline Call describe_call(ffi::RemainingArgs operands, ffi::RemainingRets results,
                          RawAttributes attributes) {
  Call call{std::vector<Tensor>(operands.size()), std::vector<Tensor>(results.size()),
            to_attributes(attributes)};
  for_buffers(call, operands, results,
              [](Tensor& tensor, const ffi::AnyBuffer& buffer) { tensor = to_tensor(buffer); });
  return call;
}

inline void attach_buffers(Call& call, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  for_buffers(call, operands, results, [](Tensor& tensor, const ffi::AnyBuffer& buffer) {
    const auto dimensions = buffer.dimensions();
    require(
        std::equal(dimensions.begin(), dimensions.end(), tensor.shape.begin(), tensor.shape.end()),
        "a buffer no longer has the shape ", tensor.shape, " for which the call was planned");
    tensor.data = buffer.untyped_data();
  });
}

// Runs `handle`, and lets no exception past.
template <typename Handle>
ffi::Error reporting_errors(std::string_view target, Handle&& handle) noexcept {
  const auto error = [&](ffi::ErrorCode code, const char* message) {
    return ffi::Error(code, std::string(target) + ": " + message + ".");
  };
  try {
    handle();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& problem) {
    return error(ffi::ErrorCode::kInvalidArgument, problem.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch space");
  } catch (const std::exception& problem) {
    return error(ffi::ErrorCode::kInternal, problem.what());
  } catch (...) {
    return error(ffi::ErrorCode::kInternal, "unknown error");
  }
}

}  // namespace jaxops

// Argument checks. A failed one throws, and the FFI handler turns that into an XLA error.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace jaxops {

// Sizes, strides and padding along one axis stay below this, so their products fit 64 bits.
inline constexpr int64_t kMaxExtent = 2147483647;

// Any printable value. Hiding its type keeps each of the hundreds of messages quick to compile.
class MessagePart {
 public:
  MessagePart(const char* text) : value_(text), print_(print_text) {}
  template <typename T>
  MessagePart(const T& value) : value_(&value), print_(print_value<T>) {}

  void print(std::ostream& out) const { print_(out, value_); }

 private:
  static void print_text(std::ostream& out, const void* text) {
    out << static_cast<const char*>(text);
  }
  template <typename T>
  static void print_value(std::ostream& out, const void* value) {
    out << *static_cast<const T*>(value);
  }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

[[noreturn, gnu::cold, gnu::noinline]] inline void fail_with(
    std::initializer_list<MessagePart> parts) {
  std::ostringstream message;
  for (const MessagePart& part : parts) part.print(message);
  throw std::invalid_argument(message.str());
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  fail_with({parts...});
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail_with({parts...});
}

template <typename... Factors>
int64_t checked_product(Factors... factors) {
  int64_t product = 1;
  for (int64_t factor : {int64_t(factors)...}) {
    require(factor == 0 || (factor > 0 && product <= INT64_MAX / factor),
            "a size overflows 64 bits; use smaller tensors or windows");
    product *= factor;
  }
  return product;
}

}  // namespace jaxops

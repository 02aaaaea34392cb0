// Lets Python call a kernel's entry, whatever its parameters are. It is compiled after the kernel,
// with EMU_ENTRY defined as the entry's name.
#include <cstring>
#include <string>
#include <tuple>

#include "kernel_operator.h"

namespace emu {

// NumPy's code for a number, "P" for a pointer, or "V" for a struct; then the size in bytes.
template <typename T>
std::string CodeOf() {
  const char* kind = std::is_pointer_v<T>                                     ? "P"
                     : std::is_same_v<T, bool>                                ? "b"
                     : std::is_floating_point_v<T> || std::is_same_v<T, half> ? "f"
                     : std::is_class_v<T>                                     ? "V"
                     : std::is_unsigned_v<T>                                  ? "u"
                                                                              : "i";
  return kind + std::to_string(sizeof(T)) + " ";
}

template <typename... Parameters>
std::string CodesOf(void (*)(Parameters...)) {
  return (std::string() + ... + CodeOf<Parameters>());
}

template <typename T>
T Take(const char*& bytes) {
  static_assert(std::is_trivially_copyable_v<T>, "an entry takes pointers, numbers and structs");
  T value;
  std::memcpy(&value, bytes, sizeof value);
  bytes += sizeof value;
  return value;
}

// The arguments lie one after the other, with no padding. Braces take them in order.
template <typename... Parameters>
void CallWith(void (*entry)(Parameters...), [[maybe_unused]] const char* bytes) {
  std::apply(entry, std::tuple<Parameters...>{Take<Parameters>(bytes)...});
}

}  // namespace emu

extern "C" __attribute__((visibility("default"))) const char* emu_parameters() {
  static const std::string codes = emu::CodesOf(&EMU_ENTRY);
  return codes.c_str();
}

extern "C" __attribute__((visibility("default"))) void emu_call(const char* arguments) {
  emu::CallWith(&EMU_ENTRY, arguments);
}

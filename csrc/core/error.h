#pragma once

#include <concepts>
#include <ranges>
#include <stdexcept>
#include <string>
#include <string_view>

namespace mg {

// Each kind becomes the Python exception that PyTorch raises for the same mistake.
enum class ErrorKind { Runtime, Value, Type, Index, NotImplemented, OutOfMemory, Trace };

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}

  ErrorKind kind;
  std::string recorded_at;  // the user's line, when the failing operation belongs to a program
};

std::string to_text(double value);
inline std::string to_text(std::string_view text) { return std::string(text); }
std::string to_text(std::integral auto value) { return std::to_string(value); }

// Sequences read as Python tuples: (32, 784), (10,), ().
template <std::ranges::sized_range Range>
  requires(!std::convertible_to<Range, std::string_view>)
std::string to_text(const Range& items) {
  std::string text = "(";
  for (const auto& item : items) text += (text.size() > 1 ? ", " : "") + to_text(item);
  return text + (std::ranges::size(items) == 1 ? ",)" : ")");
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  ((text += to_text(parts)), ...);
  return text;
}

// fail<ErrorKind::Index>("gather: index ", i, " is out of range for size ", n);
template <ErrorKind kind = ErrorKind::Runtime, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

}  // namespace mg

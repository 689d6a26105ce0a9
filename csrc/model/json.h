#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

// The JSON of a saved model, as Python writes it: with NaN and Infinity, and with floats that never
// pass for integers. The usual libraries refuse the former, and a build from source would need one
// installed or downloaded.
namespace mg {

// Asking for a value as what it is not raises a ValueError.
class Json {
 public:
  using List = std::vector<Json>;
  struct Object {
    List entries;  // keys and values in turn
  };
  static constexpr int kMaxNesting = 128;
  static constexpr size_t kMaxFields = 64;  // of an object that is searched by key

  static Json parse(std::string_view text);

  Json() = default;
  template <class T>
  explicit Json(T value) : value_(std::move(value)) {}

  // For nullptr_t, bool, int64_t, double, std::string, List and Object.
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(value_);
  }
  template <class T>
  const T& as() const {
    if (!is<T>()) fail_unexpected();
    return std::get<T>(value_);
  }
  template <class T>
  T& as() {
    if (!is<T>()) fail_unexpected();
    return std::get<T>(value_);
  }
  bool is(std::string_view text) const { return is<std::string>() && as<std::string>() == text; }

  // A list with this many items, or at least so many.
  std::span<const Json> items(size_t count, bool or_more = false) const;
  const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;
  Json& operator[](std::string_view key) { return const_cast<Json&>(std::as_const(*this)[key]); }
  void set(std::string_view key, Json value);

  // For a message: short, and in ASCII.
  friend std::string to_text(const Json& json);

 private:
  [[noreturn]] void fail_unexpected() const;
  void show(std::string& text) const;

  std::variant<std::nullptr_t, bool, int64_t, double, std::string, List, Object> value_;
};

// Some text from a file, for a message.
inline std::string shown(std::string_view text) { return to_text(Json(std::string(text))); }

}  // namespace mg

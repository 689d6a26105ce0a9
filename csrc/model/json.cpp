#include "model/json.h"

#include <charconv>
#include <cmath>
#include <cstdlib>

#include "core/error.h"

namespace mg {
namespace {

class JsonParser {
 public:
  explicit JsonParser(std::string_view text) : rest_(text), size_(text.size()) {}

  Json whole() {
    Json json = value(0);
    if (skip_spaces(), !rest_.empty()) fail_here();
    return json;
  }

 private:
  [[noreturn]] void fail_here() const {
    fail<ErrorKind::Value>("its JSON is corrupt at byte ", size_ - rest_.size());
  }

  std::string_view span_of(std::string_view characters) {
    const std::string_view found = rest_.substr(0, rest_.find_first_not_of(characters));
    rest_.remove_prefix(found.size());
    return found;
  }
  void skip_spaces() { span_of(" \t\r\n"); }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  void expect(std::string_view word) {
    if (skip_spaces(), !take(word)) fail_here();
  }

  Json value(int depth) {
    skip_spaces();
    if (take("\"")) return Json(text());
    if (take("[")) return Json(members(depth + 1, false));
    if (take("{")) return Json(Json::Object{members(depth + 1, true)});
    if (take("null")) return {};
    if (take("true")) return Json(true);
    if (take("false")) return Json(false);
    if (take("NaN")) return Json(double(NAN));
    if (take("Infinity")) return Json(double(INFINITY));
    if (take("-Infinity")) return Json(-double(INFINITY));
    return number();
  }

  Json::List members(int depth, bool has_keys) {
    if (depth > Json::kMaxNesting)
      fail<ErrorKind::Value>("its JSON nests more than ", Json::kMaxNesting, " deep");
    const std::string_view end = has_keys ? "}" : "]";
    Json::List list;
    if (skip_spaces(), take(end)) return list;
    do {
      if (has_keys) expect("\""), list.emplace_back(text()), expect(":");
      list.push_back(value(depth));
    } while (skip_spaces(), take(","));
    expect(end);
    return list;
  }

  std::string_view digits() {
    const std::string_view found = span_of("0123456789");
    if (found.empty()) fail_here();
    return found;
  }

  // An integer beyond 64 bits becomes a float.
  Json number() {
    std::string plain = take("-") ? "-" : "";
    plain += digits();
    const std::string_view fraction = take(".") ? digits() : "";
    const bool has_exponent = take("e") || take("E");
    int64_t integer = 0;
    const auto read = [&](std::string_view all) {
      return std::from_chars(all.data(), all.data() + all.size(), integer).ec == std::errc();
    };
    if (fraction.empty() && !has_exponent) {
      if (read(plain)) return Json(integer);
    } else if (has_exponent) {
      const bool is_negative = !take("+") && take("-");
      if (!read(digits()) || integer > INT32_MAX) fail_here();
      if (is_negative) integer = -integer;
    }
    // Without its point, the number reads alike in every locale.
    plain += concat(fraction, "e", integer - std::ssize(fraction));
    return Json(std::strtod(plain.c_str(), nullptr));
  }

  uint32_t code_unit() {
    uint32_t code = 0;
    const char* const end = rest_.data() + std::min<size_t>(rest_.size(), 4);
    if (rest_.size() < 4 || std::from_chars(rest_.data(), end, code, 16).ptr != end) fail_here();
    rest_.remove_prefix(4);
    return code;
  }

  void append_escaped(std::string& to) {
    if (!take("u")) {
      const size_t which =
          rest_.empty() ? rest_.npos : std::string_view("\"\\/bfnrt").find(rest_[0]);
      if (which == rest_.npos) fail_here();
      to += "\"\\/\b\f\n\r\t"[which];
      return rest_.remove_prefix(1);
    }
    uint32_t code = code_unit();
    if (code >> 10 == 0x36 && take("\\u")) {
      const uint32_t low = code_unit();
      if (low >> 10 != 0x37) fail_here();
      code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    to += char((more ? 0xFF80 >> more : 0) | code >> 6 * more);
    for (int i = more; i-- > 0;) to += char(0x80 | (code >> 6 * i & 0x3F));
  }

  // After its opening quote.
  std::string text() {
    std::string found;
    while (!take("\"")) {
      if (rest_.empty() || uint8_t(rest_[0]) < ' ') fail_here();
      take("\\") ? append_escaped(found) : (found += rest_[0], rest_.remove_prefix(1));
    }
    return found;
  }

  std::string_view rest_;
  size_t size_;
};

constexpr size_t kMostShown = 100;

std::string with_point(std::string number) {
  return number.find_first_not_of("-0123456789") == number.npos ? number + ".0" : number;
}

}  // namespace

Json Json::parse(std::string_view text) { return JsonParser(text).whole(); }

void Json::fail_unexpected() const {
  fail<ErrorKind::Value>("it is corrupt: ", *this, " is out of place");
}

std::span<const Json> Json::items(size_t count, bool or_more) const {
  const List& list = as<List>();
  if (or_more ? list.size() < count : list.size() != count) fail_unexpected();
  return list;
}

const Json* Json::find(std::string_view key) const {
  const List& entries = as<Object>().entries;
  if (entries.size() > 2 * kMaxFields) fail_unexpected();
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (entries[i].is(key)) return &entries[i + 1];
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  if (const Json* const found = find(key)) return *found;
  fail<ErrorKind::Value>("it is corrupt: ", *this, " lacks ", shown(key));
}

void Json::set(std::string_view key, Json value) {
  if (find(key)) return void((*this)[key] = std::move(value));
  as<Object>().entries.emplace_back(std::string(key));
  as<Object>().entries.push_back(std::move(value));
}

void Json::show(std::string& text) const {
  if (is<std::string>()) {
    text += '\'';
    for (const uint8_t c : std::string_view(as<std::string>()).substr(0, kMostShown)) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      text += c >= ' ' && c <= '~' ? std::string(1, c)
                                   : std::string{'\\', 'x', kDigits[c >> 4], kDigits[c & 15]};
    }
    text += '\'';
  } else if (is<List>() || is<Object>()) {
    const List& members = is<List>() ? as<List>() : as<Object>().entries;
    text += is<List>() ? '[' : '{';
    for (size_t i = 0; i < members.size() && text.size() <= kMostShown; ++i) {
      text += i == 0 ? "" : i % 2 && is<Object>() ? ": " : ", ";
      members[i].show(text);
    }
    text += is<List>() ? ']' : '}';
  } else {
    text += is<int64_t>()  ? mg::to_text(as<int64_t>())
            : is<double>() ? with_point(mg::to_text(as<double>()))
            : !is<bool>()  ? "null"
            : as<bool>()   ? "true"
                           : "false";
  }
}

std::string to_text(const Json& json) {
  std::string text;
  json.show(text);
  return text.size() > kMostShown ? text.substr(0, kMostShown) + "..." : text;
}

}  // namespace mg

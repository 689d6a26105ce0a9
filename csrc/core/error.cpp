#include "core/error.h"

#include <charconv>

namespace mg {

std::string to_text(double value) {
  char digits[32];
  return {digits, std::to_chars(digits, digits + sizeof digits, value).ptr};
}

}  // namespace mg

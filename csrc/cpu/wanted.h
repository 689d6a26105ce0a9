#pragma once

#include <cstdint>

namespace mg::cpu {

// Memory that will be needed next. A loop that is bound by its arithmetic fetches it meanwhile.
struct Wanted {
  struct Rows {
    const char* start;
    int64_t count, bytes, stride;
  };
  static constexpr int kMost = 3;

  Rows parts[kMost];
  int count = 0;
  int64_t done = 0;  // bytes of the first row of the last part
};

}  // namespace mg::cpu

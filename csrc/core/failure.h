#pragma once

#include "core/attrs.h"
#include "core/error.h"

namespace mg {

// What a run-time check raises if its condition does not hold.
struct Failure : Payload {
  explicit Failure(Error error) : error(std::move(error)) {}
  std::string describe() const override { return error.what(); }

  Error error;
};

}  // namespace mg

#pragma once

#include "core/attrs.h"
#include "core/error.h"

namespace mg {

// The payload of "inverted_residual": a 1 x 1 convolution, a 3 x 3 depthwise one and another 1 x 1,
// on dense channels-last images. Its inputs are the image, and each one's prepared weights and
// bias.
struct InvertedResidual : Payload {
  std::string_view activations[2];  // elementwise operations after the first two, if any
  int64_t stride;

  std::string describe() const override { return concat(activations[0], " ", activations[1]); }
};

}  // namespace mg

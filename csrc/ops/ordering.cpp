#include "ops/ops.h"

namespace mg {

void register_ordering_ops() {}

}  // namespace mg

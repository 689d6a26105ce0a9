#include "cpu/kernels.h"

namespace mg::cpu {

void register_ordering_kernels() {}

}  // namespace mg::cpu

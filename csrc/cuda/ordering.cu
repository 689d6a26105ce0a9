#include "cuda/kernels.h"

namespace mg::cuda {

void register_ordering_kernels() {}

}  // namespace mg::cuda

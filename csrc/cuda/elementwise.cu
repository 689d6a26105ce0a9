#include "cuda/kernels.h"

namespace mg::cuda {

void register_elementwise_kernels() {}

}  // namespace mg::cuda

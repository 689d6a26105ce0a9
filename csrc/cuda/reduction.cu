#include "cuda/kernels.h"

namespace mg::cuda {

void register_reduction_kernels() {}

}  // namespace mg::cuda

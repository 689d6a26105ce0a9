#include "cuda/kernels.h"

namespace mg::cuda {

void register_matmul_kernel() {}

}  // namespace mg::cuda

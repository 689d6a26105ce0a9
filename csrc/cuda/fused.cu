#include "cuda/kernels.h"

namespace mg::cuda {

void register_fused_kernel() {}

}  // namespace mg::cuda

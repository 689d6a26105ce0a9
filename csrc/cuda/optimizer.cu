#include "cuda/kernels.h"

namespace mg::cuda {

void register_optimizer_kernels() {}

}  // namespace mg::cuda

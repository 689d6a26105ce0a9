#include "cuda/kernels.h"

namespace mg::cuda {

void register_random_kernels() {}

}  // namespace mg::cuda

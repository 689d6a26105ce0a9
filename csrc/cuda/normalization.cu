#include "cuda/kernels.h"

namespace mg::cuda {

void register_normalization_kernels() {}

}  // namespace mg::cuda

#include "cuda/kernels.h"

namespace mg::cuda {

void register_pooling_kernels() {}

}  // namespace mg::cuda

#include "cuda/kernels.h"

namespace mg::cuda {

void register_copy_kernels() {}

}  // namespace mg::cuda

#include "cuda/kernels.h"

namespace mg::cuda {

void register_convolution_kernels() {}

}  // namespace mg::cuda

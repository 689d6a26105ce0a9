#include "cuda/kernels.h"

namespace mg::cuda {

void register_softmax_kernels() {}

}  // namespace mg::cuda

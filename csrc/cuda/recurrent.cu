#include "cuda/kernels.h"

namespace mg::cuda {

void register_recurrent_kernels() {}

}  // namespace mg::cuda

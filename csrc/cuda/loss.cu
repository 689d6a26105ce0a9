#include "cuda/kernels.h"

namespace mg::cuda {

void register_loss_kernels() {}

}  // namespace mg::cuda

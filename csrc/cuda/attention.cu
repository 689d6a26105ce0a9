#include "cuda/kernels.h"

namespace mg::cuda {

void register_attention_kernels() {}

}  // namespace mg::cuda

#include "cuda/kernels.h"

namespace mg::cuda {

void register_indexing_kernels() {}

}  // namespace mg::cuda

#pragma once

#include "core/kernel.h"

namespace mg::cuda {

// Queues a copy between arrays of one dtype that have any strides. `from` broadcasts.
void copy(const Array& to, const Array& from);

// Each file of kernels registers its own. cuda::initialize() calls these.
void register_transfer_kernel();
void register_elementwise_kernels();
void register_fused_kernel();
void register_copy_kernels();
void register_optimizer_kernels();
void register_recurrent_kernels();
void register_reduction_kernels();
void register_ordering_kernels();
void register_indexing_kernels();
void register_random_kernels();
void register_softmax_kernels();
void register_loss_kernels();
void register_normalization_kernels();
void register_pooling_kernels();
void register_matmul_kernel();
void register_convolution_kernels();
void register_attention_kernels();

}  // namespace mg::cuda

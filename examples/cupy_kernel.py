"""Write an operation of your own in CUDA C: SwiGLU, forward and backward, as CuPy kernels."""

import sys

import cupy

import minigrad
from minigrad.autograd.function import Function, once_differentiable
from minigrad.nn.functional import silu

SOURCE = r"""
extern "C" __global__ void forward(long long n, const float* gate, const float* x, float* y) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < n) y[i] = gate[i] / (1 + expf(-gate[i])) * x[i];
}

extern "C" __global__ void backward(long long n, const float* gate, const float* x,
                                    const float* grad, float* grad_gate, float* grad_x) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float sigmoid = 1 / (1 + expf(-gate[i]));
  grad_gate[i] = grad[i] * x[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
  grad_x[i] = grad[i] * gate[i] * sigmoid;
}
"""
FORWARD, BACKWARD = cupy.RawKernel(SOURCE, "forward"), cupy.RawKernel(SOURCE, "backward")
THREADS = 256


def launch(kernel, inputs, n_results):
    """Run one thread per element, and return the results.

    CuPy works in the tensors' own memory. Its default stream and minigrad's stream wait for each
    other, so nothing here is copied or synchronized.
    """
    shape, device, n = inputs[0].shape, inputs[0].device, inputs[0].numel()
    if any((t.shape, t.device, t.dtype) != (shape, device, minigrad.float32) for t in inputs):
        raise ValueError("expected float32 tensors of one shape, on one GPU")
    results = tuple(minigrad.empty(shape, device=device) for _ in range(n_results))
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.null:
        arrays = [cupy.from_dlpack(t.detach().contiguous()) for t in (*inputs, *results)]
        kernel((n // THREADS + 1,), (THREADS,), (cupy.int64(n), *arrays))
    return results


class SwiGLU(Function):
    """`silu(gate) * x`, with one kernel in each direction."""

    @staticmethod
    def forward(ctx, gate, x):
        ctx.save_for_backward(gate, x)
        return launch(FORWARD, (gate, x), 1)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return launch(BACKWARD, (*ctx.saved_tensors, grad), 2)


def main():
    minigrad.manual_seed(0)
    try:
        hidden = minigrad.randn(100, 2 * 333, device="cuda", requires_grad=True)
    except RuntimeError as error:
        sys.exit(str(error))

    def result_and_gradient(operation):
        result = operation(*hidden.chunk(2, dim=1))
        return result, *minigrad.autograd.grad(result.square().sum(), hidden)

    ours = result_and_gradient(SwiGLU.apply)
    composed = result_and_gradient(lambda gate, x: silu(gate) * x)
    minigrad.testing.assert_close(ours, composed, rtol=1e-4, atol=1e-5)
    print("The kernels agree with the composed form, forward and backward.")


if __name__ == "__main__":
    main()

#include "cuda/elementwise.h"

namespace mg::cuda {
namespace {

// Matrices of the state's shape: side by side in an array of rank 2, or stacked in one of rank 3.
template <class T>
struct Parts {
  Parts(const Array& x, int64_t columns)
      : data(x.as<T>()),
        down(x.strides[x.rank() - 2]),
        across(x.strides.back()),
        next(x.rank() == 2 ? columns * across : x.strides[0]) {}

  T* data;
  int64_t down, across, next;
};

// A thread has one element of the state. The backward direction computes the gates again.
template <class T, bool kBackward>
__global__ void step(Parts<T> of_input, Parts<T> of_hidden, Parts<T> cells, Parts<T> grad,
                     Parts<T> out, Parts<T> cell_grad, int64_t count, int64_t columns) {
  using functions::sigmoid, functions::sigmoid_backward, functions::tanh_backward;
  for (int64_t i = first_thread(); i < count; i += all_threads()) {
    const int64_t row = i / columns, column = i - row * columns;
    const auto at = [&](const Parts<T>& x, int part = 0) -> T& {
      return x.data[part * x.next + row * x.down + column * x.across];
    };
    const auto gate = [&](int part) { return at(of_input, part) + at(of_hidden, part); };
    const T admit = sigmoid(gate(0)), keep = sigmoid(gate(1)), news = functions::tanh(gate(2)),
            emit = sigmoid(gate(3));
    const T cell = at(cells), next = keep * cell + admit * news, shown = functions::tanh(next);
    if constexpr (kBackward) {
      const T g = at(grad, 0), total = tanh_backward(g * emit, shown) + at(grad, 1);
      at(out, 0) = sigmoid_backward(total * news, admit);
      at(out, 1) = sigmoid_backward(total * cell, keep);
      at(out, 2) = tanh_backward(total * admit, news);
      at(out, 3) = sigmoid_backward(g * shown, emit);
      at(cell_grad) = total * keep;
    } else {
      at(out, 0) = emit * shown;
      at(out, 1) = next;
    }
  }
}

template <bool kBackward>
void lstm_cell(const Call& call) {
  const int64_t count = call.in[2].numel(), columns = call.in[2].shape[1];
  dispatch_floating(call.in[2].dtype, [&]<class T>() {
    const auto parts = [&](const Array& x) { return Parts<T>(x, columns); };
    launch(step<T, kBackward>, thread_each(count), parts(call.in[0]), parts(call.in[1]),
           parts(call.in[2]), parts(call.in.back()), parts(call.out[0]), parts(call.out.back()),
           count, columns);
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("lstm_cell", DeviceType::CUDA, {lstm_cell<false>});
  register_kernel("lstm_cell_backward", DeviceType::CUDA, {lstm_cell<true>});
});

}  // namespace mg::cuda

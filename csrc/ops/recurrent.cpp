#include "autograd/engine.h"
#include "core/context.h"
#include "ops/ops.h"

namespace mg {
namespace {

void infer_lstm_cell(Inference& c) {
  const Dims &gates = c.in[0]->shape, &cell = c.in[2]->shape;
  if (known_different(gates, {cell[0], cell[1] * 4}) || known_different(gates, c.in[1]->shape)) {
    c.fail("projections ", gates, " and ", c.in[1]->shape, " do not fit a state of shape ", cell);
  }
  c.result({2, cell[0], cell[1]}, c.floats({0, 1, 2}));
}

// Gives the gradients of the gates and the cell state.
Primitive lstm_cell_backward_op = Op{.name = "lstm_cell_backward",
                                     .inputs = {"input_gates", "hidden_gates", "cell", "grad"},
                                     .infer = [](Inference& c) {
                                       for (size_t i : {0, 2})
                                         c.result(c.in[i]->shape, c.in[i]->dtype);
                                     }};

// The same from differentiable parts.
Tensors composed_lstm_cell_backward(const Backward& b) {
  const Tensor gates = widened(b.input(0)) + widened(b.input(1)), cell = widened(b.input(2));
  const Tensor grad = widened(b.grad()), of_hidden = select(grad, 0, 0);
  const auto gate = [&](int i) {
    return unary(i == 2 ? tanh_op : sigmoid_op,
                 narrow(gates, 1, cell->shape[1] * i, cell->shape[1]));
  };
  const Tensor admit = gate(0), keep = gate(1), news = gate(2), emit = gate(3);
  const Tensor shown = unary(tanh_op, keep * cell + admit * news);
  const Tensor total = select(grad, 0, 1) + of_hidden * emit * (1 - shown * shown);
  return {cat({total * news * admit * (1 - admit), total * cell * keep * (1 - keep),
               total * admit * (1 - news * news), of_hidden * shown * emit * (1 - emit)},
              1),
          total * keep};
}

Tensor lstm_cell_gradient(Backward& b, size_t input) {
  if (b.shared.empty()) {
    b.shared = context().grad_enabled
                   ? composed_lstm_cell_backward(b)
                   : apply(lstm_cell_backward_op, {b.input(0), b.input(1), b.input(2), b.grad()});
  }
  return b.shared[input == 2];
}

// Takes the (N, 4 H) projections of the input and of the hidden state, and the (N, H) cell state.
// Gives the next hidden and cell states, stacked. As parts, it would put 14 nodes on the tape.
Primitive lstm_cell_op = Op{.name = "lstm_cell",
                            .tags = kStored,
                            .inputs = {"input_gates", "hidden_gates", {"cell", Input::kRows}},
                            .infer = infer_lstm_cell,
                            .gradient = lstm_cell_gradient,
                            .reads = {kIn0 | kIn1 | kIn2, kIn0 | kIn1 | kIn2, kIn0 | kIn1 | kIn2}};

}  // namespace

}  // namespace mg

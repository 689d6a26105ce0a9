#include "program/scan.h"

#include "ops/ops.h"
#include "program/builder.h"

namespace mg {
namespace {

// The inputs of the operation are the sequence, the state, and what the step captured. Those of
// the step are the same, with one element for the sequence. ints: the values of `symbols`.
struct Scan : Payload {
  Program step;
  size_t states;
  bool reverse;
  std::vector<Dim> symbols;

  std::string describe() const override { return concat("\n", step); }
};

void infer_scan(Inference& c) {
  Dims& shape = c.result({c.in[0]->shape[0]}, c.in[1]->dtype).shape;
  shape.append(c.in[1]->shape);
  for (size_t i = 1; i <= c.attrs.payload_as<Scan>().states; ++i)
    c.result(c.in[i]->shape, c.in[i]->dtype);
}

bool expand_scan(const Inputs& in, const Attrs& attrs, Tensors& results) {
  if (!strides_known()) return false;
  const Scan& scan = attrs.payload_as<Scan>();
  Bindings bindings;
  for (Dim symbol : scan.symbols)
    bindings.emplace_back(symbol, attrs[kBoundSizes.sizes][bindings.size()]);
  Tensors inputs, elements;
  for (const Tensor& input : in) inputs.push_back(input);
  const int64_t length = in[0]->shape[0].value();
  for (int64_t at = 0; at < length; ++at) elements.push_back(select(in[0], 0, at));
  for (int64_t done = 0; done < length; ++done) {
    Tensor& element = elements[scan.reverse ? length - 1 - done : done];
    inputs[0] = element;
    Tensors state;
    replay(scan.step, inputs, bindings, [&](Event event) { state = std::move(event.tensors); });
    std::ranges::copy(state, inputs.begin() + 1);
    element = state[0];
  }
  results.push_back(stack(elements, 0));
  results.append(std::span<const Tensor>(inputs).subspan(1, scan.states));
  return true;
}

// Its gradient rule is never called: it only makes the results require a gradient in the trace.
const Op scan_op = {.name = "scan",
                    .tags = kManyGradients,
                    .schema = &kBoundSizes,
                    .infer = infer_scan,
                    .gradient = [](Backward&, size_t) { return Tensor(); },
                    .expand = expand_scan};

}  // namespace

Tensors scan(const Body& step, const Tensor& sequence, const Tensors& state, bool reverse) {
  Recorder* const outer = context().recorder;
  if (!outer) fail("scan: expected to be recorded");
  Tensors inputs = {sequence};
  inputs.append(state);
  auto scan = std::make_shared<Scan>();
  {
    Builder builder(false, outer);
    const Scoped recording(context().recorder, &builder);
    Tensors parameters;
    for (const Tensor& input : inputs) {
      const Dims shape(std::span<const Dim>(input->shape).subspan(parameters.empty()));
      parameters.push_back(builder.add_input(shape, input->dtype, true, input->device()));
    }
    const Tensors next = step(parameters);
    for (size_t i = 0; i < state.size(); ++i) {
      if (next[i]->dtype != state[i]->dtype || next[i]->shape != state[i]->shape)
        fail<ErrorKind::Trace>("scan: a step turns a ", state[i], " state into ", next[i]);
    }
    builder.emit(0, next);
    inputs.append(std::span<const Tensor>(builder.sources).subspan(inputs.size()));
    scan->step = std::move(builder.program);
  }
  scan->states = state.size();
  scan->reverse = reverse;
  scan->symbols = symbols_of(scan->step);
  return apply(scan_op, inputs, {.ints = Dims(scan->symbols), .payload = scan});
}

}  // namespace mg

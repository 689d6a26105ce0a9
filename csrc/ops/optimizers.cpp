#include <map>

#include "core/recorder.h"
#include "core/update_rules.h"
#include "ops/apply.h"
#include "ops/ops.h"

// An update takes the rate (0-d) and the settings (a vector), both float64 so that they are data.
// The vector ends with a ticket, by which a GPU names an update that a fault has stopped.
// Then come, for each parameter: itself, its gradient, that gradient's optional `present` flag, its
// step count, and its slots, which have at least 32 bits. core/update_rules.h says what each
// optimizer makes of these.
namespace mg {
namespace {

constexpr size_t kShared = 2, kGrad = 1, kPresent = 2, kStep = 3, kFirstSlot = 4;

template <size_t kSettings, size_t kSlots>
void infer_update(Inference& c) {
  const auto is = [](const Tensor& t, DType dtype, const Dims& shape) {
    return t->dtype == dtype && !known_different(t->shape, shape);
  };
  if (!is(c.in[0], DType::Float64, {}) || !is(c.in[1], DType::Float64, {kSettings + 1}) ||
      (c.in.size() - kShared) % (kFirstSlot + kSlots) != 0) {
    c.fail("expected a rate, ", kSettings, " settings and a ticket, and ", kSlots,
           " slots per parameter");
  }
  for (size_t first = kShared; first < c.in.size(); first += kFirstSlot + kSlots) {
    const Tensor &parameter = c.in[first], &grad = c.in[first + kGrad];
    if (!is(grad, c.floats({first}), parameter->shape)) {
      c.fail("a ", parameter, " parameter has a ", grad, " gradient");
    }
    if (!is(c.in[first + kStep], DType::Int64, {})) c.fail("expected an int64 step count");
    for (size_t i = first + kFirstSlot; i < first + kFirstSlot + kSlots; ++i) {
      if (!known_equal(c.in[i]->shape, {0}) &&
          !is(c.in[i], widened(parameter->dtype), parameter->shape)) {
        c.fail("a ", parameter, " parameter has ", c.in[i],
               " state; make the optimizer after converting the model");
      }
    }
  }
}

template <size_t kSettings, size_t kSlots>
Op optimizer(std::string_view name) {
  static_assert(kSettings <= update_rules::kMaxSettings && kSlots <= update_rules::kMaxSlots);
  const auto writes = [](size_t input) {
    const size_t role = (input - kShared) % (kFirstSlot + kSlots);
    return input >= kShared && role != kGrad && role != kPresent;
  };
  return Op{.name = name,
            .tags = kUpdate | kUploads,
            .inputs = {"rate", "settings", {"parameters", Input::kRepeats | Input::kOptional}},
            .infer = infer_update<kSettings, kSlots>,
            .writes = writes};
}

Primitive sgd_op = optimizer<5, 1>("sgd");
Primitive adam_op = optimizer<7, 3>("adam");
Primitive rmsprop_op = optimizer<6, 3>("rmsprop");
Primitive adagrad_op = optimizer<4, 1>("adagrad");
Primitive adadelta_op = optimizer<4, 2>("adadelta");
Primitive adamax_op = optimizer<5, 2>("adamax");

// The call, in which each gradient exists only where `flag` holds too.
Tensors gated(Tensors inputs, size_t stride, const Tensor& flag) {
  for (size_t i = kShared + kPresent; i < inputs.size(); i += stride) {
    inputs[i] =
        inputs[i] ? binary(bitwise_and_op, inputs[i], transfer(flag, inputs[i]->device())) : flag;
  }
  return inputs;
}

}  // namespace

void optimizer_update(const Op& op, std::span<const UpdateGroup> groups) {
  if (!op.is(kUpdate)) fail<ErrorKind::Value>(op.name, " is not an optimizer");
  struct Part {  // of one group, in one memory
    int memory;
    Tensors inputs;
  };
  std::vector<Part> parts;
  size_t stride = 0;
  for (const UpdateGroup& group : groups) {
    const size_t first = parts.size();
    for (const UpdateTarget& target : group.targets) {
      const int memory = lifted(target.parameter)->device().memory();
      auto part = std::ranges::find(parts.begin() + first, parts.end(), memory, &Part::memory);
      stride = kStep + target.state.size();
      if (part == parts.end()) {
        part = parts.insert(part, {memory, {group.rate, group.settings}});
        part->inputs.reserve(kShared + group.targets.size() * stride);
      }
      for (const Tensor* x : {&target.parameter, &target.grad.value, &target.grad.present})
        part->inputs.push_back(*x);
      part->inputs.append(target.state);
    }
  }
  const Scoped update(context().updating, true);
  // A late fault would stop only its own GPU. So all wait for a value from each, which raises it.
  const auto is_elsewhere = [&](const Part& part) { return part.memory != parts[0].memory; };
  if (std::ranges::any_of(parts, is_elsewhere)) {
    std::map<int, Tensor> counts;  // one from each memory
    for (const Part& part : parts) counts[part.memory] = part.inputs[kShared + kStep];
    for (const auto& [memory, count] : counts) {
      if (count->device().is_host()) continue;
      const Tensor has_arrived = binary(le_op, 0, transfer(count, {}));
      for (Part& part : parts) part.inputs = gated(part.inputs, stride, has_arrived);
    }
  }
  // Without gradients, a call only makes its checks.
  for (size_t i = 1; i < parts.size(); ++i) {
    context().recorder ? declared_results(op, parts[i].inputs)
                       : apply(op, gated(parts[i].inputs, stride, full({}, false, DType::Bool)));
  }
  for (const Part& part : parts) apply(op, part.inputs);
}

}  // namespace mg

#include "autograd/engine.h"
#include "core/recorder.h"
#include "ops/apply.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

// The order of the dimensions in memory, as cast_op takes it.
Ints order_of(MemoryFormat format, const Tensor& x) {
  if (format == MemoryFormat::Preserve) return {};
  if (format == MemoryFormat::ChannelsLast) {
    if (x->rank() != 4) fail("channels_last: expected 4 dimensions, got shape ", x->shape);
    return {1, 3, 2, 0};
  }
  Ints order;
  for (int d = x->rank(); d-- > 0;) order.push_back(d);
  return order;
}

constexpr struct Contiguity : Schema {
  List<int64_t> order = list("order", Attribute::kOrder);  // as a cast's
} kContiguous;

Tensor copy_in_order(const Tensor& x, std::span<const int64_t> order) {
  return apply_one(cast_op, {x}, named(kCast.order(order), kCast.dtype(x->dtype)));
}

void infer_cast(Inference& c) {
  const auto order = c.attrs[kCast.order];
  broadcast_result(c, c.attrs.dtype);
  if (c.has_strides && !order.empty())
    c.out[0]->strides = dense_strides(c.in[0]->shape, Ints(order));
}

bool expand_contiguous(const Inputs& in, const Attrs& attrs, Tensors& results) {
  if (!strides_known()) return false;
  const Tensor& x = in[0];
  const Layout wanted{x->shape, dense_strides(x->shape, Ints(attrs[kContiguous.order]))};
  const bool fits = x->matches(wanted) || x->extent() == 0;
  results.push_back(fits ? x : copy_in_order(x, attrs[kContiguous.order]));
  return true;
}

// Whether it copies depends on strides, so an explicit program keeps it whole.
Primitive contiguous_op = Op{.name = "contiguous",
                             .tags = kView | kStored,
                             .inputs = {"input"},
                             .schema = &kContiguous,
                             .infer = infer_like_input,
                             .gradient = [](Backward& b, size_t) { return b.grad(); },
                             .expand = expand_contiguous};

bool expand_arranged(const Inputs& in, const Attrs&, Tensors& results) {
  if (in[0]->rank() != in[1]->rank())
    fail("arranged_like: cannot arrange ", in[0], " like ", in[1]);
  if (!strides_known()) return false;
  const Layout* const model[] = {in[1].get()};
  return expand_contiguous({in[0]}, named(kContiguous.order(memory_order(in[1]->shape, model))),
                           results);
}

// An explicit program learns the strides of the model only when it runs.
Primitive arranged_like_op = Op{.name = "arranged_like",
                                .tags = kStored,
                                .inputs = {"input", "model"},
                                .infer = infer_like_input,
                                .gradient = [](Backward& b, size_t) { return b.grad(); },
                                .expand = expand_arranged};

void infer_copy(Inference& c) {
  if (cannot_broadcast_to(c.in[1]->shape, c.in[0]->shape)) {
    c.fail("cannot broadcast ", c.in[1]->shape, " to ", c.in[0]->shape);
  }
}

bool expand_overlapping_copy(const Inputs& in, const Attrs& attrs, Tensors&) {
  if (!strides_known() || !may_overlap(*in[0], *in[1])) return false;
  apply(copy_op, {in[0], clone(in[1])}, attrs);
  return true;
}

Tensor copy_gradient(Backward& b, size_t input) {
  if (input == 1) return b.grad();
  return b.attrs[kCopy.from_target] ? Tensor() : full_like(b.grad(), 0);
}

// The elements under the view belong to the source, and the others to the old base.
Tensor copy_into_view_gradient(Backward& b, size_t input) {
  const auto [base, view] = zero_base_and_view(b.attrs, b.grad());
  copy_(base, b.grad());
  if (input == 1) return view;
  copy_(view, 0);
  return base;
}

// Finishes an in-place operation whose result was computed apart.
void write_back(const Tensor& target, const Tensor& result) {
  apply(copy_op, {target, result}, named(kCopy.from_target(true)));
}

void check_in_place(const Op& op, const Tensor& target, DType dtype, const Dims& other) {
  if (category(dtype) > category(target->dtype)) {
    fail(op.name, "_: a ", dtype, " result cannot be stored in a ", target->dtype, " tensor");
  }
  if (cannot_broadcast_to(other, target->shape)) {
    fail(op.name, "_: cannot broadcast ", other, " to ", target->shape);
  }
}

bool on_tape(const Inputs& inputs) {
  return context().grad_enabled && std::ranges::any_of(inputs, [](const Tensor& input) {
           return requires_grad(lifted(input));
         });
}

// The target as an input: a copy, if the gradient will need the old values.
Tensor before_write(const Op& op, const Tensor& target, const Tensor& other) {
  const bool saved =
      (op.reads[0] & kIn0 && on_tape({target})) || (op.reads[1] & kIn0 && on_tape({other}));
  return saved ? clone(target) : target;
}

}  // namespace

// Also the plain copy.
Primitive cast_op = Op{.name = "cast",
                       .tags = kElementwise | kStored,
                       .inputs = {"input"},
                       .schema = &kCast,
                       .infer = infer_cast,
                       .gradient = [](Backward& b, size_t) { return b.grad(); }};

// The only write that autograd has to understand.
Primitive copy_op = Op{.name = "copy_",
                       .tags = kStored,
                       .inputs = {"target", "source"},
                       .schema = &kCopy,
                       .infer = infer_copy,
                       .gradient = copy_gradient,
                       .writes = [](size_t input) { return input == 0; },
                       .expand = expand_overlapping_copy};

// Exists only on the tape: the new history of a base, after copy_() into a view of it.
Op copy_into_view_op = {.name = "copy_", .gradient = copy_into_view_gradient};

Tensor cast(const Tensor& x, DType dtype) {
  return x->dtype == dtype ? x : apply_one(cast_op, {x}, {.dtype = dtype});
}

Tensor clone(const Tensor& x, MemoryFormat format) { return copy_in_order(x, order_of(format, x)); }

Tensor clone_like(const Tensor& x, const Layout& layout) {
  if (!layout.is_dense() || layout.is_contiguous()) return clone(x, MemoryFormat::Contiguous);
  const Layout* const like[] = {&layout};
  return copy_in_order(x, memory_order(x->shape, like));
}

Tensor contiguous(const Tensor& x, MemoryFormat format) {
  if (format == MemoryFormat::Preserve) {
    if (strides_known() && lifted(x)->is_contiguous()) return x;
    fail("contiguous: preserve_format names no layout to copy into");
  }
  return apply_one(contiguous_op, {x}, named(kContiguous.order(order_of(format, x))));
}

Tensor arranged_like(const Tensor& x, const Tensor& model) {
  if (model->rank() < 2 || (strides_known() && lifted(model)->is_contiguous())) return x;
  return apply_one(arranged_like_op, {x, detach(model)});
}

void copy_(const Tensor& target, const Operand& source) {
  if (source.tensor)
    return void(apply(copy_op, {target, transfer(*source.tensor, target->device())}));
  if (!source.number.fits(target->dtype)) {
    fail("fill_: ", source.number, " does not fit in a ", target->dtype, " tensor");
  }
  apply(copy_op, {target, as_tensor(source, target->dtype, target)});
}

static bool runs_as_it_is(const Op& op, const Tensor& x) {
  return !is_half(x->dtype) || (op.kernels[int(x->device().type)].dtypes & set_of(x->dtype));
}

void overwrite(const Op& op, const Tensor& x, const Tensor& parameter) {
  const Inputs in = {x, parameter};
  if (context().recorder || is_half(x->dtype)) return write_back(x, apply_one(op, in));
  const bool has_history = on_tape(in);
  if (has_history) check_differentiable_write(x);
  apply_into(op, in, x);
  if (!has_history) return;
  const Tensor result = alias(x);
  extend_tape(op, in, {}, {result});
  rebase(copy_op, x, result, named(kCopy.from_target(true)));
}

void in_place(const Op& op, const Tensor& target) {
  const bool floating = is_floating(target->dtype);
  if (!floating && op.is(kFloating)) check_in_place(op, target, default_float(), {});
  if (floating && runs_as_it_is(op, target) && !context().recorder && !on_tape({target}))
    return apply_into(op, {target}, target);
  write_back(target, unary(op, before_write(op, target, {})));
}

void in_place(const Op& op, const Tensor& target, const Operand& operand) {
  const DType common = common_dtype(op, target, operand);
  const bool is_held = operand.tensor && (*operand.tensor)->dtype == common;
  const DType dtype = op.is(kPredicate) || is_held ? common : widened(common);
  if (&op == &pow_op) check_exponent(dtype, operand);
  const Tensor other = as_tensor(operand, dtype, target);
  check_in_place(op, target, op.is(kPredicate) ? DType::Bool : dtype, other->shape);
  const bool direct = !context().recorder && !other->recorder && !target->recorder &&
                      dtype == target->dtype && runs_as_it_is(op, target) &&
                      !op.is(kPredicate | kCanFail) && !on_tape({target, other}) &&
                      !may_overlap(*target, *other);
  if (direct) return apply_into(op, {target, other}, target);
  const bool shared = lifted(other)->storage == lifted(target)->storage;
  const Tensor result = apply_one(op, {cast(before_write(op, target, other), common),
                                       shared && on_tape({target, other}) ? clone(other) : other});
  write_back(target, result);
}

}  // namespace mg

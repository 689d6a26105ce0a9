#include "core/op.h"

namespace mg {
namespace {

void check_input(const Op& op, const Input& input, const Tensor& x) {
  const int traits = input.traits;
  const auto expect = [&](Input::Trait trait, bool holds, const char* what) {
    if (traits & trait && !holds)
      fail(op.name, ": expected ", input.name, " of ", what, ", got ", x);
  };
  if (!x) {
    if (!(traits & Input::kOptional)) fail(op.name, ": the input '", input.name, "' is missing");
    return;
  }
  expect(Input::kRows, x->rank() == 2, "2 dimensions");
  expect(Input::kMatrix, x->rank() >= 2, "at least 2 dimensions");
  expect(Input::kImage, x->rank() == 4, "4 dimensions");
  expect(Input::kIndex, x->dtype == DType::Int64, "dtype int64");
  if (traits & Input::kKey)
    expect(Input::kKey, x->dtype == DType::Int64 && known_equal(x->shape, {2}), "two int64s");
}

bool are_axes(const Attribute& attribute, std::span<const int64_t> axes, int rank) {
  const bool is_order = attribute.kind == Attribute::kOrder;
  if (is_order && axes.size() != rank) return axes.empty() && attribute.least == 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    const auto rules_out = [&](int64_t earlier) {
      return is_order ? earlier == axes[i] : earlier >= axes[i];
    };
    if (axes[i] < 0 || axes[i] >= rank || std::ranges::any_of(axes.first(i), rules_out))
      return false;
  }
  return true;
}

[[noreturn]] void fail_range(const Op& op, const Attribute& attribute, const Attrs& attrs) {
  const auto bound = [&](double x) {
    return attribute.kind == Attribute::kReal || std::isinf(x) ? to_text(x) : to_text(int64_t(x));
  };
  fail(op.name, ": expected ", attribute.name, " between ", bound(attribute.least), " and ",
       bound(attribute.most), ", got ", to_text(attribute, attrs));
}

void check_attribute(const Op& op, const Attribute& attribute, const Attrs& attrs,
                     const Inputs& inputs) {
  const auto integers = [&] {
    const auto rest = as_ints(attrs.ints).subspan(attribute.position);
    return attribute.count == Attribute::kAnyCount ? rest : rest.first(attribute.count);
  };
  const auto check_range = [&](double x) {
    if (!(x >= attribute.least && x <= attribute.most)) fail_range(op, attribute, attrs);
  };
  switch (attribute.kind) {
    case Attribute::kInteger:
      for (int64_t n : integers()) check_range(n);
      return;
    case Attribute::kReal:
      return check_range(attrs.scalars[attribute.position].to<double>());
    case Attribute::kAxis:
    case Attribute::kOrder: {
      const auto first = std::ranges::find_if(inputs, [](const Tensor& x) { return bool(x); });
      const int rank = first == inputs.end() ? 0 : (*first->tensor)->rank();
      if (are_axes(attribute, integers(), rank)) return;
      fail(op.name, ": ", attribute.name, "=", to_text(attribute, attrs),
           " does not fit an input of ", rank, " dimensions");
    }
    case Attribute::kDType:
      if (attribute.dtypes & set_of(attrs.dtype)) return;
      fail<ErrorKind::NotImplemented>(op.name, ": cannot give ", attrs.dtype);
    case Attribute::kFlag:
    case Attribute::kChoice:  // C++ has an enum for it, and Python and files the names
    case Attribute::kSize:
    case Attribute::kNumber:
      return;
  }
}

}  // namespace

SmallVector<Scalar, 6> Attribute::items(const Attrs& attrs) const {
  if (kind == kFlag) return {attrs[Field<bool>{position, is_scalar}]};
  if (is_scalar) return {attrs.scalars[position]};
  SmallVector<Scalar, 6> found;
  const size_t end = count == kAnyCount ? attrs.ints.size() : position + count;
  for (size_t i = position; i < end; ++i) found.push_back(attrs.ints[i]);
  return found;
}

std::string_view Attribute::choice(int64_t position) const {
  std::string_view rest = choices;
  for (; position > 0 && !rest.empty(); --position)
    rest.remove_prefix(std::min(rest.find(' '), rest.size() - 1) + 1);
  return rest.substr(0, rest.find(' '));
}

std::string to_text(const Attribute& attribute, const Attrs& attrs) {
  if (attribute.kind == Attribute::kDType) return to_text(attrs.dtype);
  const auto items = attribute.items(attrs);
  if (attribute.kind == Attribute::kChoice) return concat(attribute.choice(items[0].to<int64_t>()));
  return attribute.count == 1 ? to_text(items[0]) : to_text(items);
}

void check_call(const Op& op, const Inputs& inputs, const Attrs& attrs) {
  const bool repeats = op.arity && op.inputs[op.arity - 1].traits & Input::kRepeats;
  if (repeats ? inputs.size() < op.arity : inputs.size() != op.arity)
    fail(op.name, ": expected ", op.arity, repeats ? " or more" : "", " inputs, got ",
         inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = op.inputs[std::min(i, op.arity - 1)];
    if (!inputs[i] || input.traits > Input::kRepeats) check_input(op, input, inputs[i]);
  }
  for (const Attribute& attribute : op.attributes()) check_attribute(op, attribute, attrs, inputs);
}

}  // namespace mg

#include "autograd/engine.h"
#include "core/failure.h"
#include "core/recorder.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

// Takes a contiguous bool tensor. payload: a Failure. The empty result makes it a node of a graph.
Primitive check_op =
    Op{.name = "check", .tags = kCanFail, .inputs = {"condition"}, .infer = [](Inference& c) {
         c.result({0}, DType::Bool);
       }};

// Gives the value. An explicit program keeps it whole, so that
// a run makes the check exactly when it uses the result.
Primitive checked_op = Op{.name = "checked",
                          .tags = kView | kStored | kHasPayload,
                          .inputs = {"value", "condition"},
                          .infer = infer_like_input,
                          .gradient = [](Backward& b, size_t) { return b.grad(); },
                          .expand =
                              [](const Inputs& in, const Attrs& attrs, Tensors& results) {
                                if (!strides_known()) return false;
                                apply(check_op, {contiguous(cast(in[1], DType::Bool))}, attrs);
                                results.push_back(in[0]);
                                return true;
                              }};

}  // namespace

Tensor checked(const Tensor& value, const Tensor& condition, const Error& error) {
  const Scoped keeps_history(context().grad_enabled, true);
  return apply_one(checked_op, {value, condition}, {.payload = std::make_shared<Failure>(error)});
}

}  // namespace mg

#include "ops/autocast.h"

#include <bit>
#include <unordered_map>

#include "autograd/tape.h"
#include "ops/ops.h"

namespace mg {
namespace {

struct KnownCast {
  Tensor weight, cast;  // without histories
  uint64_t writes;
};
thread_local std::unordered_map<const Storage*, KnownCast> known_casts;

}  // namespace

Tensor cast_argument(const Tensor& x, DType dtype) {
  const Context& now = context();
  const Storage& storage = *x->storage;
  // A plan finds equal casts by itself. Another library's writes could not be seen.
  if (now.recorder || now.checkpoint || now.not_yet_written || x->recorder || !x->wants_grad ||
      x->node || !is_half(dtype) || x->dtype == dtype || storage.is_exposed()) {
    return cast(x, dtype);
  }
  const auto found = known_casts.find(&storage);
  if (found != known_casts.end()) {
    const auto& [weight, known, writes] = found->second;
    if (writes == storage.writes && known->storage->writes == 0 && known->dtype == dtype &&
        weight->same_elements(*x)) {
      const Tensor result = alias(known);
      if (now.grad_enabled) extend_tape(cast_op, {x}, {.dtype = dtype}, {result});
      return result;
    }
  }
  // The casts of weights that have died, as in a loop that makes new ones, must not pile up.
  if (std::has_single_bit(known_casts.size()))
    std::erase_if(known_casts,
                  [](const auto& each) { return each.second.weight->storage.unique(); });
  const Tensor result = cast(x, dtype);
  known_casts[&storage] = {alias(x), alias(result), storage.writes};
  return result;
}

void forget_casts() { known_casts.clear(); }

}  // namespace mg

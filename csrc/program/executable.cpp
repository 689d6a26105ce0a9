#include "program/executable.h"

#include "autograd/tape.h"
#include "core/recorder.h"

namespace mg {
namespace {

// Enough for the padded lengths of a text data set. Planning again takes about a millisecond.
constexpr size_t kMaxPlans = 64;
constexpr size_t kMaxPlanBytes = 64 << 20;

}  // namespace

Executable::Executable(Program finished)
    : program(std::move(finished)), written(written_inputs(program)) {}

Signature Executable::signature(const Tensors& inputs, const Bindings& bindings,
                                const std::vector<bool>* only) const {
  struct Span {
    const std::byte *begin, *end;
    int64_t input;
  };
  Signature signature;
  Key& key = signature.key;
  key.words.reserve(8 * inputs.size());
  SmallVector<Span, 64> spans;
  for (int64_t i = 0; i < inputs.size(); ++i) {
    const Tensor& t = inputs[i];
    if (t->recorder) fail_stray_proxy(t);
    if (only && !(*only)[i]) continue;
    key.add(*t, t->dtype);
    const bool differentiable = requires_grad(t), leaf = differentiable && !edge_of(t).node;
    key.add(differentiable | leaf << 1 | t->silent << 2 | t->untracked << 3 |
            t->storage->read_only << 4 | static_cast<int>(t->device().type) << 5);
    if (const int64_t extent = t->extent()) {
      spans.push_back({t->data(), t->data() + extent * item_size(t->dtype), i});
    }
  }
  for (const auto& binding : bindings) key.add(binding.second.value());

  // Which inputs are one tensor, and which meet one that is written.
  std::ranges::sort(spans, std::less(), &Span::begin);
  SmallVector<int64_t, 8> pairs;
  for (const Span* a = spans.begin(); a != spans.end(); ++a) {
    for (const Span* b = a + 1; b != spans.end() && std::less()(b->begin, a->end); ++b) {
      const auto [first, second] = std::minmax(a->input, b->input);
      const bool same = inputs[first] == inputs[second], clash = written[first] || written[second];
      if (same || clash) pairs.push_back((first * inputs.size() + second) * 2 + same);
      signature.overlaps |= clash;
    }
  }
  std::ranges::sort(pairs);
  key.words.append(pairs);
  return signature;
}

std::shared_ptr<const Plan> Executable::plan(const Tensors& inputs, const Bindings& bindings,
                                             const Signature& signature) const {
  if (signature.overlaps) return nullptr;
  const std::lock_guard lock(mutex_);
  const int64_t configuration =
      backend_of(inputs.empty() ? Device() : inputs[0]->device()).configuration();
  if (std::exchange(configuration_, configuration) != configuration) plans_.clear();
  const auto found =
      std::ranges::find(plans_, signature.key, [](auto& entry) -> auto& { return entry.first; });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return found->second;
  }

  plans_.emplace_front(signature.key, std::make_shared<Plan>(lower(program, inputs, bindings)));
  size_t count = 0, bytes = 0;
  plans_.remove_if([&](const auto& entry) {
    bytes += entry.second->footprint();
    return ++count > 2 && (count > kMaxPlans || bytes > kMaxPlanBytes);
  });
  return plans_.front().second;
}

void Executable::interpret(const Tensors& inputs, const Bindings& bindings,
                           std::vector<Event>& events) const {
  replay(program, inputs, bindings, [&](Event event) { events.push_back(std::move(event)); });
}

size_t Executable::plan_count() const {
  const std::lock_guard lock(mutex_);
  return plans_.size();
}

}  // namespace mg

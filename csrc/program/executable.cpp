#include "program/executable.h"

#include "autograd/tape.h"
#include "core/growth.h"
#include "program/history.h"

namespace mg {
namespace {

// Enough for the padded lengths of a text data set. Planning again takes about a millisecond.
constexpr size_t kMaxPlans = 64;
constexpr size_t kMaxPlanBytes = 64 << 20;  // of their footprints, beyond the latest two
// Sizes that make up less of the recent calls would displace each other's plans, and the small
// parts of those would pin the heap between blocks of every size.
constexpr size_t kRarestPlanned = kMaxPlans * 5 / 4, kRecentCalls = 4096;

// Packing takes as long as this many products with one row.
constexpr int kRepayingRuns = 16;

// The addresses of an input.
struct Span {
  uintptr_t begin, end;
  const TensorImpl* tensor;
  int64_t input;

  auto operator<=>(const Span&) const = default;
};

// Adds which inputs are one tensor, and which lie in a run of overlapping spans that is written.
// Each is named with the first input of its kind, so that addresses do not matter.
void describe_aliasing(std::span<Span> spans, const std::vector<bool>& written,
                       Signature& signature) {
  std::ranges::sort(spans);
  SmallVector<int64_t, 8> facts;
  const auto add = [&](const Span& span, int64_t first, bool same) {
    if (span.input != first) facts.push_back((span.input * written.size() + first) * 2 + same);
  };
  for (size_t i = 1, first = 0; i < spans.size(); ++i) {
    if (spans[i].tensor != spans[first].tensor) first = i;
    add(spans[i], spans[first].input, true);
  }
  for (auto next = spans.begin(); next != spans.end();) {
    const auto start = next;
    uintptr_t end = next->end;
    for (++next; next != spans.end() && next->begin < end; ++next) end = std::max(end, next->end);
    const std::span run(start, next);
    const auto is_written = [&](const Span& span) { return written[span.input]; };
    if (run.size() == 1 || std::ranges::none_of(run, is_written)) continue;
    signature.overlaps = true;
    const int64_t first = std::ranges::min(run, {}, &Span::input).input;
    for (const Span& span : run) add(span, first, false);
  }
  std::ranges::sort(facts);
  signature.key.words.append(facts);
}

}  // namespace

Executable::Executable(Program finished, bool keeps_history, std::vector<bool> weights)
    : program(std::move(finished)),
      written(written_inputs(program)),
      keeps_history_(keeps_history),
      weights_(std::move(weights)) {}

void Executable::watch_weights(const Tensors& inputs) const {
  constexpr auto relaxed = std::memory_order_relaxed;
  uint64_t stamp = 0;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Storage* const storage = inputs[i]->storage.get();
    if (weights_[i] && !written[i])
      stamp += storage->changes() + reinterpret_cast<uintptr_t>(storage);
  }
  const int before = unrest_.load(relaxed);
  const int now = std::clamp(before + (stamp != weights_stamp_.load(relaxed) ? kRepayingRuns : -1),
                             0, 4 * kRepayingRuns);
  weights_stamp_.store(stamp, relaxed), unrest_.store(now, relaxed);
  if (now == 0 || now == 4 * kRepayingRuns) is_restless_.store(now > 0, relaxed);
}

Signature Executable::signature(const Tensors& inputs, const Bindings& bindings,
                                const std::vector<bool>* only, bool with_layouts) const {
  Signature signature;
  Key& key = signature.key;
  key.words.reserve(8 * inputs.size());
  SmallVector<Span, 64> spans;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]->storage->deferred && written[i]) inputs[i]->storage->settle();
  }
  for (int64_t i = 0; i < inputs.size(); ++i) {
    const Tensor& t = inputs[i];
    if (t->recorder) fail_stray_proxy(t);
    key.add(t->device().memory());
    if (only && !(*only)[i]) continue;
    with_layouts ? key.add(*t, t->dtype) : key.add(static_cast<int64_t>(t->dtype));
    const bool is_steady = !only && i < weights_.size() && weights_[i] && !written[i] &&
                           t->device().is_host() && !t->storage->is_on_loan();
    signature.steady.push_back(is_steady);
    const bool differentiable = requires_grad(t), leaf = differentiable && !edge_of(t).node;
    key.add(differentiable | leaf << 1 | t->silent << 2 | t->untracked << 3 |
            t->storage->is_shared_read_only() << 4 | is_steady << 5);
    // Asking a deferred storage for its address would copy it. Nothing else lies at its room's.
    Deferred* const deferred = t->storage->deferred.get();
    const std::shared_ptr<Room> room = deferred ? deferred->get() : nullptr;
    const auto begin = reinterpret_cast<uintptr_t>(room ? room->memory->data : t->data());
    spans.push_back({begin, begin + t->extent() * item_size(t->dtype), t.get(), i});
  }
  key.add(signature.is_restless = !only && is_restless_.load(std::memory_order_relaxed));
  key.add(context().place ? context().place->memory() : -1);
  for (const auto& binding : bindings) key.add(binding.second.value());
  describe_aliasing({spans.data(), spans.size()}, written, signature);
  return signature;
}

Planned Executable::plan(const Tensors& inputs, const Bindings& bindings,
                         const Signature& signature, int patience) const {
  if (signature.overlaps) return {};
  const auto lock = locked(mutex_);
  const Scoped uninterrupted(leaves_lock_alone, true);
  const int64_t configuration = plan_configuration();
  if (std::exchange(configuration_, configuration) != configuration) plans_.clear();
  if (patience > 0 && ++recent_calls_ == kRecentCalls) {
    sightings_.clear();
    recent_calls_ = 0;
  }
  if (!plans_.empty() && plans_.front().key == signature.key) return plans_.front().planned;
  const size_t hash = Key::Hash()(signature.key);
  const auto found = std::ranges::find_if(
      plans_, [&](const Entry& entry) { return entry.hash == hash && entry.key == signature.key; });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return found->planned;
  }
  if (patience > 0) {
    const size_t seen = ++sightings_[hash];
    if (seen <= patience || seen * kRarestPlanned < recent_calls_) return {};
    sightings_.erase(hash);
  }

  plans_.push_front({hash, signature.key, make_plan(inputs, bindings, signature)});
  size_t count = 0, bytes = 0;
  plans_.remove_if([&](const Entry& entry) {
    bytes += entry.planned.plan ? entry.planned.plan->footprint() : 0;
    return ++count > 2 && (count > kMaxPlans || bytes > kMaxPlanBytes);
  });
  return plans_.front().planned;
}

Planned Executable::make_plan(const Tensors& inputs, const Bindings& bindings,
                              const Signature& signature) const {
  Lowering lowering(inputs);
  lowering.replay(program, bindings);
  // Where gradients are taken, the weights that learn change from run to run.
  const auto is_gradient = [](const Instruction& at) { return at.op->name == "gradients"; };
  const bool learns =
      keeps_history_ ? lowering.has_tape : std::ranges::any_of(program.code, is_gradient);
  for (size_t i = 0; i < inputs.size(); ++i) {
    lowering.graph.buffers[i].is_steady =
        signature.steady[i] && !(learns && requires_grad(inputs[i]));
  }
  // Something else may change the weights between steps, as it does those of a target network.
  lowering.graph.is_restless = learns || signature.is_restless;
  auto history = keeps_history_ ? std::make_shared<History>() : nullptr;
  if (history && !history->take_from(lowering)) return {};
  if (history && history->is_empty()) history = nullptr;
  return {std::make_shared<Plan>(std::move(lowering.graph)), history};
}

void Executable::interpret(const Tensors& inputs, const Bindings& bindings,
                           std::vector<Event>& events) const {
  replay(program, inputs, bindings, [&](Event event) { events.push_back(std::move(event)); });
}

size_t Executable::plan_count() const {
  const auto lock = locked(mutex_);
  return std::ranges::count_if(plans_, [](const Entry& entry) { return bool(entry.planned.plan); });
}

}  // namespace mg

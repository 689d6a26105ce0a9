#include "program/history.h"

#include <unordered_map>

#include "autograd/products.h"

namespace mg {
namespace {

// By which results have gradients, in which layouts, and which inputs need theirs.
constexpr size_t kMaxPullbacks = 8;

// Once it is unfolded, it has an edge for each output, and only passes the gradients on.
const Op folded_op = {.name = "compiled",
                      .tags = kManyGradients | kFolded,
                      .gradient = [](Backward& b, size_t output) { return b.grads[output].value; }};

template <class Item>
int position_in(std::unordered_map<Item, int>& positions, Item item) {
  return positions.try_emplace(item, static_cast<int>(positions.size())).first->second;
}

}  // namespace

// What one run has saved.
class History::Run : public Folded {
 public:
  std::shared_ptr<const History> history;
  uint64_t first_sequence = 0;
  mutable Tensors memories;
  SmallVector<uint64_t, 16> versions;

  std::string describe() const override { return {}; }
  bool has_thin_products() const override { return history->has_thin_products_; }

  std::optional<Tensors> pull_back(const Node& node, const Gradients& grads,
                                   std::span<const bool> needed, bool retains) const override {
    if (is_unfolded_ || spent_by_) return {};
    for (size_t i = 0; i < memories.size(); ++i) {
      if (memories[i]->storage->version != versions[i]) return {};
    }
    Tensors inputs = memories;
    for (const Gradient& grad : grads) {
      if (grad.value) inputs.push_back(grad.value);
    }
    const auto pullback = history->pullback(inputs, grads, node, needed);
    if (!pullback->plan) return {};
    std::vector<Event> events;
    run_unlocked([&] { pullback->plan->run(inputs, events); });
    if (!retains && !is_unfolded_ && !spent_by_) {  // by another thread
      spent_by_ = pullback;
      for (int memory : pullback->releases) memories[memory] = {};
    }
    return std::move(events[0].tensors);
  }

  std::vector<Ref<Node>> unfold(Node& node) const override {
    if (std::exchange(is_unfolded_, true)) return {};
    const std::vector<Ref<Node>> nodes = history->make_tape(memories, node.edges, first_sequence);
    for (size_t n = 0; n < nodes.size(); ++n) {
      nodes[n]->freed = spent_by_ && spent_by_->frees[n];
      if (nodes[n]->freed) nodes[n]->saved.clear();
      for (size_t i = 0; i < nodes[n]->saved.size(); ++i)
        nodes[n]->saved[i].version = versions[history->steps_[n].saved[i].memory];
    }
    SmallVector<Edge, 3> edges;
    for (const Link& link : history->outputs_) edges.push_back(edge_for(link, nodes, {}));
    node.edges = std::move(edges);
    memories.clear();
    return nodes;
  }

 private:
  mutable std::shared_ptr<const Pullback> spent_by_;
  mutable bool is_unfolded_ = false;
};

bool History::take_from(Lowering& lowering) {
  const int input_count = static_cast<int>(lowering.proxies.size());
  const auto input_of = [&](const Tensor& proxy) {
    const int buffer = proxy->storage->buffer;
    return buffer < input_count && lowering.proxies[buffer] == proxy ? buffer : -1;
  };
  if (std::ranges::any_of(lowering.proxies, [](const Tensor& x) { return bool(x->node); }))
    return false;

  // A view keeps its base, so that a write to either reaches the history of the other.
  Event event{.id = 0, .tensors = {}};
  std::unordered_map<const TensorImpl*, int> positions;
  const auto place_of = [&](const Tensor& proxy) -> Place {
    if (const int input = input_of(proxy); input >= 0) return {.input = input};
    const int position = position_in<const TensorImpl*>(positions, proxy.get());
    if (position == event.tensors.size()) event.tensors.push_back(proxy);
    return {.position = position};
  };
  for (const Tensor& tensor : lowering.emitted) {
    if (requires_grad(tensor)) place_of(tensor);
  }
  std::vector<Edge> roots;
  for (const Tensor& tensor : event.tensors) roots.push_back(edge_of(tensor));
  const std::unordered_set<const Node*> spent = spent_nodes(roots);
  roots.clear();
  for (size_t i = 0; i < event.tensors.size(); ++i) {
    const Tensor tensor = event.tensors[i];
    const Edge edge = edge_of(tensor);
    if (!edge.node) return false;
    Result& result = results_.emplace_back();
    if (spent.contains(edge.node.get())) continue;
    result.output = static_cast<int>(roots.size());
    if (tensor->base) result.base = place_of(tensor->base);
    roots.push_back(edge);
  }

  // A buffer that leaves the run anyway is not handed out again, or its tensor would count as
  // shared.
  std::unordered_map<int, Tensor> holders;
  for (const Tensors* tensors : {&lowering.proxies, &event.tensors, &lowering.emitted}) {
    for (const Tensor& tensor : *tensors) holders.try_emplace(tensor->storage->buffer, tensor);
  }
  std::unordered_map<const Node*, int> step_positions;
  std::unordered_map<int, int> leaf_positions, memory_positions;
  const auto link_for = [&](const Edge& edge) {
    Link link{.index = edge.index, .dtype = edge.dtype, .shape = edge.shape};
    if (edge.node) link.step = step_positions.at(edge.node.get());
    if (edge.leaf) link.leaf = position_in(leaf_positions, input_of(edge.leaf));
    if (link.leaf == leaves_.size()) leaves_.push_back(input_of(edge.leaf));
    return link;
  };
  for (const Node* node : nodes_behind(roots)) {
    if (node->hooks || node->op.is(kManyGradients)) return false;
    has_thin_products_ |= Products::is_worth_joining(*node);
    Step& step = steps_.emplace_back(Step{&node->op, node->attrs});
    for (const Edge& edge : node->edges) step.links.push_back(link_for(edge));
    for (const auto& [tensor, version, slot, dropped] : node->saved) {
      const int buffer = tensor->storage->buffer, memory = position_in(memory_positions, buffer);
      if (memory == memories_.size()) {
        const auto [holder, is_new] = holders.try_emplace(buffer, tensor);
        if (is_new) tensor->value = -1;  // an alias has the number of its original
        memories_.push_back(
            {place_of(holder->second), int64_t(lowering.graph.buffers[buffer].bytes)});
      }
      step.saved.push_back({memory, slot, *tensor, tensor->dtype});
    }
    position_in(step_positions, node);
  }
  for (const Edge& root : roots) outputs_.push_back(link_for(root));
  if (!is_empty()) lowering.emit(event);
  return std::ranges::count(leaves_, -1) == 0;
}

void History::attach(const Tensors& inputs, std::vector<Event>& events) const {
  const Tensors tensors = std::move(events.back().tensors);
  events.pop_back();
  Ref<Node> node;
  if (!outputs_.empty()) {
    SmallVector<Edge, 3> edges;
    for (int input : leaves_) {
      Edge& edge = edges.emplace_back(edge_of(inputs[input]));
      if (!edge) edge.leaf = inputs[input];  // the program itself has it require a gradient
    }
    const auto run = std::make_shared<Run>();
    run->history = shared_from_this();
    run->first_sequence = reserve_sequences(steps_.size());
    run->memories.reserve(memories_.size());
    for (const auto& [place, bytes] : memories_) {
      run->memories.push_back(place.input >= 0 ? alias(inputs[place.input])
                                               : Tensor::make(Layout{{bytes}, {1}}, DType::UInt8,
                                                              tensors[place.position]->storage));
      run->versions.push_back(run->memories.back()->storage->version);
    }
    node = Ref<Node>::make(folded_op, Attrs{.payload = run});
    node->edges = std::move(edges);
    node->output_count = static_cast<uint32_t>(outputs_.size());
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    const Tensor& tensor = tensors[i];
    const auto [output, base] = results_[i];
    if (output < 0) {
      spend_history(tensor);
      continue;
    }
    set_history(tensor, node, output);
    tensor->untracked = false;
    if (base.position >= 0) tensor->base = tensors[base.position];
    if (base.input >= 0) tensor->base = base_for_view_of(inputs[base.input]);
    if (tensor->base) tensor->rebases = tensor->base->rebases;
  }
}

Edge History::edge_for(const Link& link, std::span<const Ref<Node>> nodes,
                       std::span<const Edge> leaves) {
  if (link.leaf >= 0) return leaves[link.leaf];
  return {link.step >= 0 ? nodes[link.step] : Ref<Node>(), {}, link.index, link.dtype, link.shape};
}

std::vector<Ref<Node>> History::make_tape(const Tensors& memories, std::span<const Edge> leaves,
                                          uint64_t first_sequence) const {
  std::vector<Ref<Node>> nodes;
  nodes.reserve(steps_.size());
  for (const Step& step : steps_) {
    auto node = Ref<Node>::make(*step.op, step.attrs, first_sequence + nodes.size());
    for (const Link& link : step.links) node->edges.push_back(edge_for(link, nodes, leaves));
    for (const Kept& kept : step.saved) {
      const Tensor& memory = memories[kept.memory];
      if (!memory) continue;
      Tensor tensor = Tensor::make(kept.layout, kept.dtype, memory->storage);
      tensor->offset += memory->offset;
      tensor->recorder = memory->recorder;
      node->saved.push_back({std::move(tensor), memory->storage->version, kept.slot});
    }
    nodes.push_back(std::move(node));
  }
  return nodes;
}

std::shared_ptr<const History::Pullback> History::pullback(const Tensors& inputs,
                                                           const Gradients& grads, const Node& node,
                                                           std::span<const bool> needed) const {
  Key key;
  key.add(plan_configuration());
  for (const auto& [value, present] : grads) {
    key.add(value ? value->device().memory() : -1);
    if (value) key.add(*value, value->dtype);
  }
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) key.add(int64_t(i));
  }
  const auto lock = locked(mutex_);
  const Scoped uninterrupted(leaves_lock_alone, true);
  for (const auto& [known, pullback] : pullbacks_) {
    if (known == key) return pullback;
  }
  if (pullbacks_.size() == kMaxPullbacks) pullbacks_.pop_back();
  const auto made = std::make_shared<Pullback>(plan_pullback(inputs, grads, node, needed));
  return pullbacks_.emplace_front(key, made).second;
}

History::Pullback History::plan_pullback(const Tensors& inputs, const Gradients& grads,
                                         const Node& node, std::span<const bool> needed) const {
  Lowering lowering(inputs);
  const Scoped recording(context().recorder, &lowering);
  for (const Tensor& proxy : lowering.proxies) proxy->wants_grad = proxy->foreign = false;
  const auto stand_in = [&](const Edge& edge, Device device) {
    Tensor tensor = Tensor::make(Layout{edge.shape, contiguous_strides(edge.shape)}, edge.dtype,
                                 Storage::borrow(device, nullptr));
    tensor->recorder = lowering.id;
    return tensor;
  };
  Tensors goals, roots, seeds;
  std::vector<Edge> leaves;
  for (size_t i = 0; i < needed.size(); ++i) {
    const Tensor leaf = stand_in(node.edges[i], {});
    leaf->wants_grad = true;
    leaves.push_back(edge_of(leaf));
    if (needed[i]) goals.push_back(leaf);
  }
  const auto nodes = make_tape(lowering.proxies, leaves, reserve_sequences(steps_.size()));
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].value) continue;
    const Tensor& seed = seeds.emplace_back(lowering.proxies[memories_.size() + seeds.size()]);
    const Edge edge = edge_for(outputs_[i], nodes, leaves);
    set_history(roots.emplace_back(stand_in(edge, seed->device())), edge.node, edge.index);
  }

  Pullback pullback;
  try {
    Event event{.id = 0, .tensors = {}};
    const Gradients found = gradients(roots, seeds, goals, {});
    for (size_t i = 0, goal = 0; i < needed.size(); ++i)
      event.tensors.push_back(needed[i] ? found[goal++].value : Tensor());
    lowering.emit(event);
  } catch (const Error&) {  // the real tape raises it as eager mode does
    return pullback;
  }
  std::vector<bool> is_kept(memories_.size());
  for (size_t n = 0; n < nodes.size(); ++n) {
    pullback.frees.push_back(nodes[n]->freed);
    for (const Kept& kept : steps_[n].saved)
      is_kept[kept.memory] = is_kept[kept.memory] || !nodes[n]->freed;
  }
  for (int memory = 0; memory < is_kept.size(); ++memory) {
    if (!is_kept[memory]) pullback.releases.push_back(memory);
  }
  const Scoped paused(context().recorder, nullptr);
  pullback.plan = std::make_unique<Plan>(std::move(lowering.graph));
  return pullback;
}

}  // namespace mg

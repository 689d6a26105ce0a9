#include "autograd/engine.h"

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "autograd/anomaly.h"
#include "autograd/checkpoint.h"
#include "autograd/custom.h"
#include "autograd/postponed.h"
#include "autograd/products.h"
#include "autograd/slices.h"
#include "core/launch.h"
#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

void accumulate(Gradient& total, Gradient part) {
  if (!total.value) {
    total = std::move(part);
    return;
  }
  total.value = masked(total) + masked(part);
  total.present = either(total.present, part.present);
}

[[noreturn]] void fail_foreign() {
  fail<ErrorKind::Trace>(
      "backward reaches a tensor whose history was made outside the compiled function. Compute it "
      "inside, pass it detached, or go backward outside");
}

void check_not_freed(const Node& node) {
  if (!node.freed) return;
  if (&node.op == &spent_op) {
    fail(
        "backward: the tensors that a compiled step saved are gone: a backward() in it freed "
        "them, ",
        "which retain_graph=True prevents, or they were modified by an inplace operation");
  }
  fail("backward: the tensors that ", name_of(node),
       " saved are gone, since an earlier backward() freed them. Pass retain_graph=True there");
}

// One walk back through the tape, latest node first.
class Pass {
 public:
  struct Found {
    Tensor leaf;
    Gradient grad;
    bool hooked = false;
    std::unique_ptr<Slices> slices = {};      // not in `grad` yet
    std::unique_ptr<Products> products = {};  // nor are these

    void add(Tensor part) {
      if (part) accumulate(grad, {std::move(part)});
    }
  };
  std::vector<Found> leaves;  // in the order in which they were reached
  SmallVector<Edge, 1> goals;

  Pass(const Tensors& roots, const Tensors& seeds, BackwardOptions options) : options_(options) {
    if (context().body)
      fail<ErrorKind::Trace>("the body of cond() or while_loop() cannot go backward");
    if (!devices_known()) context().recorder->reading_grad({});
    for (size_t i = 0; i < roots.size(); ++i) {
      const Tensor& root = root_tensors_.emplace_back(lifted(roots[i]));
      if (root->recorder && !context().recorder) fail_stray_proxy(root);
      if (!roots_.emplace_back(edge_of(root))) {
        fail("backward: this ", root, " tensor does not require a gradient and has no history");
      }
      if (seeds[i] && lifted(seeds[i])->shape != root->shape) {
        fail("backward: the gradient has shape ", seeds[i]->shape, ", the tensor ", root->shape);
      }
      if (!seeds[i] && root->numel() != 1) {
        fail("backward: expected a tensor of one element, got shape ", root->shape,
             "; reduce it with sum() or mean(), or pass a gradient");
      }
      if (context().detects_anomalies) check_root(root);
      const Tensor seed = seeds[i] ? lifted(seeds[i]) : full_like(root, 1);
      if (seed->rank() > 0 && devices_known() && !same_memory(seed->device(), root->device()))
        fail("backward: the gradient is on ", seed->device(), ", the tensor on ", root->device());
      seeds_.push_back(seeds[i] ? transfer(seed, root->device()) : seed);
    }
  }

  // Skips whatever does not lead to one of these.
  void restrict_to(const Tensors& inputs) {
    restricted_ = true;
    for (const Tensor& input : inputs) {
      const Edge& goal = goals.emplace_back(exact_edge_of(lifted(input)));
      if (goal.node && !strides_known()) inner_goals_.push_back(lifted(input));
      if (goal.node) captured_[goal.node.get()];
      if (goal) wanted_.insert(target(goal));
    }
    for (const Node* node : nodes_behind(roots_)) {
      if (node->freed && node->edges.empty() && !(goals.size() == 1 && wanted_.contains(node))) {
        fail<ErrorKind::Trace>(
            "this gradient may pass through a result of a compiled call that has freed or "
            "overwritten its history. detach() that result, or differentiate inside the call");
      }
      for (const Edge& edge : node->edges) {
        // The unseen history might lead to another goal.
        if (edge.leaf && edge.leaf->foreign && !(goals.size() == 1 && is_needed(edge))) {
          fail_foreign();
        }
        if (is_needed(edge)) wanted_.insert(node);
      }
    }
  }

  void run() {
    const Scoped mode(context().grad_enabled, options_.create_graph);
    if (!strides_known()) return postpone();
    for (size_t i = 0; i < roots_.size(); ++i) {
      if (is_needed(roots_[i])) send(roots_[i], {std::move(seeds_[i])});
    }
    while (!pending_.empty()) {
      Pending next = std::move(pending_.begin()->second);
      pending_.erase(pending_.begin());
      try {
        if (next.slices) next.add(next.slices->output, next.slices->join());
        visit(next.node, next.grads);
      } catch (const Error& error) {
        if (!context().recorder || error.kind != ErrorKind::Runtime) throw;
        // Eager mode may get by: it follows only the branches that a run takes.
        fail<ErrorKind::Trace>(error.what(),
                               ". A program goes backward through all that any run might use");
      }
      run_hooks_of_finished_leaves(*next.node);
    }
    join_products();
    for (Found& found : leaves) finish_leaf(found);
  }

  Gradient gradient_at(const Edge& goal) const {
    if (goal.node) {
      const Gradients& grads = captured_.at(goal.node.get());
      return grads.empty() ? Gradient() : grads[goal.index];
    }
    const auto found = leaf_positions_.find(goal.leaf.get());
    return found == leaf_positions_.end() ? Gradient() : leaves[found->second].grad;
  }

 private:
  struct Pending {
    Ref<Node> node;
    Gradients grads;
    std::unique_ptr<Slices> slices = {};  // not in `grads` yet

    void add(uint32_t output, Tensor grad) {
      if (grad) accumulate(grads[output], {std::move(grad)});
    }
  };

  static const void* target(const Edge& edge) {
    return edge.node ? static_cast<const void*>(edge.node.get()) : edge.leaf.get();
  }
  bool is_needed(const Edge& edge) const {
    return edge && (!restricted_ || wanted_.contains(target(edge)));
  }

  Pending& pending_for(const Edge& edge) {
    Pending& pending = pending_[edge.node->sequence];
    if (!pending.node) pending = {edge.node, Gradients(edge.node->output_count)};
    return pending;
  }

  Found& found_for(const Edge& edge) {
    if (edge.leaf->foreign && !restricted_) fail_foreign();
    const auto [position, added] = leaf_positions_.try_emplace(edge.leaf.get(), leaves.size());
    if (added) leaves.push_back({edge.leaf, {}});
    if (added && context().recorder) context().recorder->reading_hooks(edge.leaf);
    return leaves[position->second];
  }

  void send_slice(const Node& slice, const Tensor& grad) {
    const Edge& edge = slice.edges[0];
    if (edge.leaf) {
      Found& found = found_for(edge);
      if (!found.slices) found.slices = std::make_unique<Slices>();
      return found.add(found.slices->add(slice, grad));
    }
    Pending& pending = pending_for(edge);
    if (!pending.slices) pending.slices = std::make_unique<Slices>();
    Slices& slices = *pending.slices;
    if (slices.output != edge.index) pending.add(slices.output, slices.join());
    slices.output = edge.index;
    pending.add(edge.index, slices.add(slice, grad));
  }

  // Programs have a pass for this. A weight's first gradient does not wait: most have only one.
  bool put_off_product(const Backward& step) {
    if (options_.create_graph || context().recorder || context().detects_anomalies ||
        !Products::is_thin(step) || !leaf_positions_.contains(step.node->edges[1].leaf.get())) {
      return false;
    }
    Found& found = found_for(step.node->edges[1]);
    if (!found.products) found.products = std::make_unique<Products>();
    found.add(found.products->add(step));
    return has_products_ = true;
  }

  // Also before the user's code runs, which may change their operands.
  void join_products() {
    if (!std::exchange(has_products_, false)) return;
    for (Found& found : leaves) {
      if (found.products) found.add(found.products->join());
    }
  }

  void send(const Edge& edge, Gradient grad) {
    if (!known_equal(grad.value->shape, edge.shape)) grad.value = sum_to(grad.value, edge.shape);
    if (grad.value->dtype != edge.dtype) grad.value = cast(grad.value, edge.dtype);
    accumulate(edge.node ? pending_for(edge).grads[edge.index] : found_for(edge).grad,
               std::move(grad));
  }

  void finish_leaf(Found& found) {
    if (found.slices) found.add(found.slices->join());
    if (found.leaf->hooks && !options_.is_replayed && !std::exchange(found.hooked, true)) {
      join_products();
      run_hooks(hooks_of(found.leaf->hooks), found.grad);
    }
  }

  // As in PyTorch, a leaf's hooks run as soon as its gradient is whole.
  void run_hooks_of_finished_leaves(const Node& node) {
    for (const Edge& edge : node.edges) {
      if (!edge.leaf || !edge.leaf->hooks || !leaf_positions_.contains(edge.leaf.get())) continue;
      if (first_users_.empty()) {
        for (const Node* user : nodes_behind(roots_)) {
          for (const Edge& used : user->edges) first_users_.try_emplace(used.leaf.get(), user);
        }
      }
      if (first_users_[edge.leaf.get()] == &node)
        finish_leaf(leaves[leaf_positions_[edge.leaf.get()]]);
    }
  }

  // A trace with free sizes cannot call the rules yet. It finds where gradients will arrive, does
  // to the tape what the pass will, and records one instruction.
  void postpone() {
    std::unordered_set<const Node*> reached;
    const auto reach = [&](const Edge& edge) {
      if (!is_needed(edge)) return;
      edge.node ? void(reached.insert(edge.node.get())) : void(found_for(edge));
    };
    std::ranges::for_each(roots_, reach);
    std::vector<Node*> nodes = nodes_behind(roots_);
    std::ranges::reverse(nodes);
    bool branches = false;
    for (Node* node : nodes) {
      if (!reached.contains(node)) continue;
      for (const auto& hook : node->hooks ? node->hooks->entries : std::vector<Hooks::Entry>()) {
        if (hook.rule->kind == Rule::kMark) hook.rule->code({}, {});
      }
      if (std::ranges::none_of(node->edges, [&](const Edge& edge) { return is_needed(edge); }))
        continue;
      check_not_freed(*node);
      std::ranges::for_each(node->edges, reach);
      branches |= node->op.is(kCanFail) && node->op.is(kManyGradients);
      if (!options_.retain_graph) release(*node);
    }
    Tensors inputs;
    for (const Found& found : leaves) inputs.push_back(found.leaf);
    for (const Tensor& goal : inner_goals_) {
      if (reached.contains(goal->node.get())) inputs.push_back(goal);
    }
    const Gradients grads =
        postponed_gradients(root_tensors_, seeds_, inputs, options_.retain_graph, branches);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (i < leaves.size()) {
        leaves[i].grad = grads[i];
        finish_leaf(leaves[i]);
        continue;
      }
      Gradients& captured = captured_[inputs[i]->node.get()];
      captured.resize(inputs[i]->node->output_count);
      captured[inputs[i]->output_index] = grads[i];
    }
  }

  static void release(Node& node) {
    node.freed |= !node.saved.empty();
    node.saved.clear();
  }

  SmallVector<bool, 8> needed_by(const Node& node) const {
    SmallVector<bool, 8> needed;
    for (const Edge& edge : node.edges) needed.push_back(is_needed(edge));
    return needed;
  }

  // False if it has unfolded the node instead.
  bool visit_folded(Node& node, const Gradients& grads) {
    const Folded& folded = node.attrs.payload_as<Folded>();
    const SmallVector<Edge, 3> edges = node.edges;  // another thread may unfold it meanwhile
    std::optional<Tensors> found;
    const auto was_met = [&](const Edge& edge) {
      return leaf_positions_.contains(edge.leaf.get());
    };
    const bool joins = folded.has_thin_products() && std::ranges::any_of(edges, was_met);
    if (!options_.create_graph && !context().detects_anomalies && !joins)
      found = folded.pull_back(node, grads, needed_by(node), options_.retain_graph);
    for (size_t i = 0; found && i < found->size(); ++i) {
      if ((*found)[i]) send(edges[i], {std::move((*found)[i])});
    }
    if (found) return true;
    for (const Ref<Node>& inner : folded.unfold(node)) {
      if (restricted_ && std::ranges::count(needed_by(*inner), true)) wanted_.insert(inner.get());
    }
    return false;
  }

  void visit(const Ref<Node>& node, Gradients& grads) {
    if (node->hooks || &node->op == &function_op) join_products();
    for (uint32_t i = 0; node->hooks && i < grads.size(); ++i) {
      std::vector<Hooks::Entry> hooks = hooks_of(node->hooks, i);
      if (options_.is_replayed)
        std::erase_if(hooks, [](const auto& hook) { return hook.rule->kind == Rule::kMark; });
      run_hooks(hooks, grads[i]);
    }
    if (node->op.is(kFolded) && visit_folded(*node, grads)) return;
    const SmallVector<bool, 8> needed = needed_by(*node);
    if (const auto found = captured_.find(node.get()); found != captured_.end()) {
      found->second = grads;
      if (std::ranges::count(needed, true) == 0) return;
    }
    check_not_freed(*node);
    if (Slices::is_slice(*node) && needed[0] && !grads[0].present && !context().detects_anomalies) {
      return send_slice(*node, grads[0].value);
    }
    Backward rule{node, node->attrs, grads, needed};
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i] || (i == 1 && put_off_product(rule))) continue;
      rule.present = grads[0].present;
      if (Tensor grad = node->op.gradient(rule, i)) {
        if (context().detects_anomalies) check_gradient(*node, grad);
        send(node->edges[i], {std::move(grad), std::move(rule.present)});
      }
    }
    if (!options_.retain_graph) release(*node);
    for (const Node::Saved& saved : node->saved) {
      if (saved.dropped) saved.dropped->tensor = {};
    }
  }

  BackwardOptions options_;
  SmallVector<Edge, 1> roots_;
  Tensors root_tensors_, seeds_, inner_goals_;
  std::map<uint64_t, Pending, std::greater<>> pending_;
  std::unordered_map<const TensorImpl*, size_t> leaf_positions_;
  std::unordered_map<const TensorImpl*, const Node*> first_users_;  // by leaf
  bool restricted_ = false, has_products_ = false;
  std::unordered_set<const void*> wanted_;
  std::unordered_map<const Node*, Gradients> captured_;
};

// The innermost pass that returns its gradients, while that runs.
constinit thread_local const Pass* asking_pass = nullptr;

void add_to_grad(const Tensor& tensor, Gradient grad) {
  if (!grad.value) return;
  const Scoped atomic(leaves_lock_alone, true);  // threads may share a model
  if (grad.present) grad.value = masked(grad);
  Gradient total = grad_of(tensor);
  if (!total.value) return set_grad(tensor, {owned_by(tensor, grad.value), grad.present});
  if (context().grad_enabled) {
    total.value = total.value + grad.value;
  } else {
    in_place(add_op, total.value, grad.value);
  }
  total.present = either(total.present, grad.present);
  set_grad(tensor, std::move(total));
}

}  // namespace

Tensor owned_by(const Tensor& leaf, const Tensor& grad) {
  if (!strides_known()) return postponed_ownership(leaf, grad);
  const bool fits = leaf->is_dense() ? grad->matches(*leaf) : grad->is_contiguous();
  const bool alone = grad.unique() && grad->storage.unique() && !grad->storage->owner;
  if (!fits || !alone) return clone_like(grad, *leaf);
  grad->untracked = false;
  return grad;
}

Edge exact_edge_of(const Tensor& tensor) {
  const Edge edge = edge_of(tensor);
  if (!edge.node || !edge.node->op.is(kFolded)) return edge;
  edge.node->attrs.payload_as<Folded>().unfold(*edge.node);
  const Edge& inner = edge.node->edges[edge.index];
  for (const Hooks::Entry& mark : hooks_of(edge.node->hooks, edge.index))
    made(inner.node->hooks).entries.push_back({mark.rule, inner.index});
  set_history(tensor, inner.node, inner.index);
  return inner;
}

Tensor Backward::unpack(int slot, bool with_history) const {
  check_not_freed(*node);  // by another thread, while a kernel of this rule ran
  const auto saved = std::ranges::find(node->saved, slot, &Node::Saved::slot);
  if (saved == node->saved.end()) return {};
  if (saved->is_stale()) {
    fail("backward: a ", saved->tensor, " tensor that ", name_of(*node),
         " saved has been modified by an inplace operation since. Change a clone() of it instead, "
         "or go backward first");
  }
  const Tensor value = saved->dropped ? Ref(saved->dropped)->fetch() : saved->tensor;
  if (!context().grad_enabled && !with_history) return value;
  Edge edge = slot >= 0 ? node->edges[slot] : Edge();
  if (slot < 0 && -1 - slot < node->output_count)
    edge = {.node = node, .index = uint32_t(-1 - slot)};
  if (edge.leaf) {
    if (edge.leaf->storage == value->storage && edge.leaf->same_elements(*value)) return edge.leaf;
    if (!context().grad_enabled) return value;
    fail("backward: the .data of a ", value, " tensor that ", name_of(*node),
         " saved has been replaced since, so its gradient cannot have a history");
  }
  Tensor tensor = alias(value);
  tensor->node = edge.node;
  tensor->output_index = edge.index;
  return tensor;
}

Gradients gradients(const Tensors& roots, const Tensors& seeds, const Tensors& inputs,
                    BackwardOptions options) {
  Pass pass(roots, seeds, options);
  pass.restrict_to(inputs);
  const Scoped enclosing(asking_pass, &pass);
  pass.run();
  const Scoped mode(context().grad_enabled, options.create_graph);
  Gradients found;
  for (const Edge& goal : pass.goals) {
    const Gradient grad = pass.gradient_at(goal);
    found.push_back({masked(grad), grad.present});
  }
  return found;
}

void backward(const Tensors& roots, const Tensors& seeds, BackwardOptions options,
              const Tensors& inputs) {
  Pass pass(roots, seeds, options);
  if (!inputs.empty()) pass.restrict_to(inputs);
  const std::span<const Edge> goals = pass.goals;
  pass.run();
  for (size_t i = 0; asking_pass && i < pass.leaves.size(); ++i) {
    if (std::ranges::count(asking_pass->goals, pass.leaves[i].leaf, &Edge::leaf) == 0) continue;
    fail(
        "minimize() and autograd.grad() would miss the gradient that a Function or a hook gives by "
        "calling backward() itself, as an activation checkpoint does. Use backward() and step()");
  }
  const Scoped mode(context().grad_enabled, options.create_graph);
  for (Pass::Found& found : pass.leaves) {
    if (!found.leaf->wants_grad) continue;
    // In a trace, a leaf may stand for a tensor whose retain_grad() has done this already.
    if (!retains_grad(found.leaf)) add_to_grad(found.leaf, std::move(found.grad));
    for (const auto& [rule, output] : hooks_of(found.leaf->hooks)) {
      if (rule->kind == Rule::kAccumulated) rule->code({}, {found.leaf});
    }
  }
  for (size_t i = 0; i < goals.size(); ++i) {
    const bool done =
        retains_grad(lifted(inputs[i])) || std::ranges::find(inputs, inputs[i]) != &inputs[i];
    if (goals[i].node && !done) add_to_grad(inputs[i], pass.gradient_at(goals[i]));
  }
}

// An absent gradient may hold anything, even NaN.
Tensor masked(const Gradient& grad) {
  return grad.present ? where(grad.present, grad.value, 0.0) : grad.value;
}

Tensor either(const Tensor& present, const Tensor& other) {
  return present && other ? maximum(present, other) : Tensor();
}

Gradient grad_of(const Tensor& tensor) {
  Recorder* recorder = context().recorder;
  if (!recorder) return tensor->grad;
  const Tensor proxy = recorder->lift(tensor);
  recorder->reading_grad(proxy);
  return proxy->grad;
}

void set_grad(const Tensor& tensor, Gradient grad) {
  const Tensor& value = grad.value;
  if (value && (value->dtype != tensor->dtype || value->shape != tensor->shape)) {
    fail("grad: a ", tensor, " tensor cannot have a ", value, " gradient");
  }
  if (value && devices_known() && !same_memory(value->device(), tensor->device())) {
    fail("grad: a tensor on ", tensor->device(), " cannot have a gradient on ", value->device());
  }
  if (value == tensor) fail("grad: a tensor cannot be its own gradient");
  Recorder* recorder = context().recorder;
  if (!recorder) {
    if (value && value->recorder) fail_stray_proxy(value);
    tensor->grad = std::move(grad);
    return;
  }
  const Tensor proxy = recorder->lift(tensor);
  proxy->grad = {lifted(value), grad.present};
  recorder->assigned_grad(proxy);
}

}  // namespace mg

#include "core/fused.h"
#include "ops/ops.h"
#include "program/graph.h"

// Elementwise nodes wait in open groups, and a group is closed, which emits it, only when something
// else needs it. Open groups never depend on each other: a node that reads two either merges them
// or closes them. So any of them can be emitted at any time.
namespace mg {

Primitive fused_op = Op{
    .name = "fused",
    .tags = kElementwise,
    .inputs = {{"operands", Input::kRepeats}},
};

namespace {

class Fusion {
 public:
  explicit Fusion(Graph& graph) : graph_(graph), uses_(graph.buffers.size()) {
    for (const GraphNode& node : graph.nodes) {
      for (const Access& input : node.in) {
        if (input.buffer >= 0) ++uses_[input.buffer].outside_reads;
      }
    }
  }

  void run() {
    for (GraphNode& node : graph_.nodes) {
      if (node.op->is(kElementwise) && !can_fail(node)) {
        add_to_group(node);
      } else if (node.op != &copy_op || !end_group_with(node)) {
        pass_through(node);
      }
    }
    close_all();
    graph_.nodes = std::move(emitted_);
  }

 private:
  struct Group {
    std::vector<GraphNode*> nodes;  // none once it is closed or merged
    size_t operands = 0;            // at least its inputs and outputs

    const Dims& shape() const { return nodes[0]->out[0].layout.shape; }
  };
  struct Use {
    int outside_reads = 0;  // by nodes that are not in the group of its producer
    int group = -1;         // the open group that produces it
    const Access* produced = nullptr;
    std::vector<int> readers;  // buffers that nodes in groups made from it
  };

  // The open group that can hand this input over in a register, or -1.
  int provider(const Access& input, const Dims& shape) const {
    const Use& use = uses_[input.buffer];
    const bool direct =
        use.group >= 0 && input.same_elements(*use.produced) && input.layout.shape == shape;
    return direct ? use.group : -1;
  }

  // The steps and operands that a group keeps free for the node, and for a final copy.
  static bool has_room(const Group& group, size_t steps, size_t operands) {
    return group.nodes.size() + steps + 2 <= FusedCode::kMaxSteps &&
           group.operands + operands + 5 <= FusedCode::kMaxOperands;
  }

  void add_to_group(GraphNode& node) {
    const Dims& shape = node.out[0].layout.shape;
    for (const Access& input : node.in) {
      if (provider(input, shape) < 0) close(uses_[input.buffer].group);
    }
    int target = -1;
    for (const Access& input : node.in) {
      const int other = uses_[input.buffer].group;
      if (other < 0 || other == target) continue;
      const Group none, &so_far = target < 0 ? none : groups_[target];
      if (!has_room(groups_[other], so_far.nodes.size(), so_far.operands)) {
        close(other);
      } else {
        target = target < 0 ? other : merge(target, other);
      }
    }
    if (target < 0) {
      target = static_cast<int>(groups_.size());
      groups_.emplace_back();
    }
    Group& group = groups_[target];
    for (const Access& input : node.in) {
      Use& use = uses_[input.buffer];
      if (use.group == target) {
        group.operands -= --use.outside_reads == 0;
      } else {
        use.readers.push_back(node.out[0].buffer);
        ++group.operands;
      }
    }
    group.nodes.push_back(&node);
    ++group.operands;
    uses_[node.out[0].buffer].group = target;
    uses_[node.out[0].buffer].produced = &node.out[0];
  }

  int merge(int into, int from) {
    for (GraphNode* node : std::exchange(groups_[from].nodes, {})) {
      groups_[into].nodes.push_back(node);
      uses_[node->out[0].buffer].group = into;
    }
    groups_[into].operands += groups_[from].operands;
    return into;
  }

  // Lets the group that computes the source of a copy write it straight to the target.
  bool end_group_with(const GraphNode& copy) {
    const Access &target = copy.in[0], &source = copy.in[1];
    close(uses_[target.buffer].group);
    const int group = provider(source, target.layout.shape);
    if (group < 0) return false;
    for (const GraphNode* node : groups_[group].nodes) {
      for (const Access& input : node->in) {
        if (input.buffer == target.buffer && !input.same_elements(target)) return false;
      }
    }
    close_readers(target.buffer, group);
    --uses_[source.buffer].outside_reads;
    close(group, &copy);
    return true;
  }

  void pass_through(GraphNode& node) {
    if (can_fail(node)) close_all();
    for (size_t i = 0; i < node.in.size(); ++i) {
      if (node.in[i].buffer >= 0) close(uses_[node.in[i].buffer].group);
      if (node.op->writes_input(i)) close_readers(node.in[i].buffer);
    }
    emitted_.push_back(std::move(node));
  }

  void close_readers(int buffer, int except = -1) {
    for (int made : std::exchange(uses_[buffer].readers, {})) {
      if (uses_[made].group != except) close(uses_[made].group);
    }
  }

  void close_all() {
    for (; first_open_ < groups_.size(); ++first_open_) close(first_open_);
  }

  void close(int group, const GraphNode* copy = nullptr) {
    if (group < 0 || groups_[group].nodes.empty()) return;
    const std::vector<GraphNode*> nodes = std::exchange(groups_[group].nodes, {});
    const bool alone = nodes.size() == 1 && !copy;
    emitted_.push_back(alone ? *nodes[0] : fuse(nodes, group, copy));
    for (const GraphNode* node : nodes) uses_[node->out[0].buffer].group = -1;
  }

  GraphNode fuse(const std::vector<GraphNode*>& nodes, int group, const GraphNode* copy) const {
    GraphNode fused{&fused_op, {}, {}, {}, nodes[0]->line};
    const auto input_position = [&](const Access& a) {
      return std::ranges::find_if(fused.in, [&](const Access& b) { return a.same_elements(b); }) -
             fused.in.begin();
    };
    for (const GraphNode* node : nodes) {
      for (const Access& a : node->in) {
        if (uses_[a.buffer].group != group && input_position(a) == fused.in.size())
          fused.in.push_back(a);
      }
    }
    const auto value_of = [&](const Access& a) -> int {
      if (uses_[a.buffer].group != group) return input_position(a);
      const auto makes = [&](const GraphNode* node) { return node->out[0].buffer == a.buffer; };
      return fused.in.size() + (std::ranges::find_if(nodes, makes) - nodes.begin());
    };

    auto code = std::make_shared<FusedCode>();
    const auto output_last_step = [&](const Access& output) {
      code->outputs.push_back(fused.in.size() + code->steps.size() - 1);
      fused.out.push_back(output);
    };
    for (const GraphNode* node : nodes) {
      const Access& result = node->out[0];
      code->steps.push_back({node->op->name, result.dtype, {}});
      for (const Access& input : node->in) code->steps.back().arguments.push_back(value_of(input));
      if (uses_[result.buffer].outside_reads > 0) output_last_step(result);
    }
    if (copy) {
      code->steps.push_back({cast_op.name, copy->in[0].dtype, {value_of(copy->in[1])}});
      output_last_step(copy->in[0]);
      ++fused.out.back().version;
    }
    fused.attrs.payload = std::move(code);
    return fused;
  }

  Graph& graph_;
  std::vector<Use> uses_;  // by buffer
  std::vector<Group> groups_;
  size_t first_open_ = 0;
  std::vector<GraphNode> emitted_;
};

}  // namespace

void fuse_elementwise(Graph& graph) { Fusion(graph).run(); }

}  // namespace mg

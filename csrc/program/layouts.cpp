#include <numeric>

#include "program/graph.h"

// Convolutions with prepared weights take and give any layout, and are fastest on channels-last
// images. The images that elementwise work, pooling and `cat` connect form a family, which becomes
// channels-last as a whole, unless something else needs one of them as it is. So no copy is added.
namespace mg {
namespace {

class Families {
 public:
  explicit Families(Graph& graph)
      : graph_(graph), parents_(graph.buffers.size()), wholes_(parents_.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  void meet(const GraphNode& node) {
    static constexpr std::string_view kFollowers[] = {"max_pool2d", "avg_pool", "resize",
                                                      "batch_norm", "group_norm"};
    const std::string_view name = node.op->name;
    const bool convolves = name == "packed_conv2d" ||
                           (name == "conv2d" && graph_.buffers[node.in[1].buffer].is_prepared);
    const bool joins_all = node.op->is(kElementwise) || name == "cat";
    const bool follows = (joins_all || std::ranges::count(kFollowers, name)) &&
                         node.out[0].layout.rank() == 4 && device_of(graph_, node).is_host();
    for (const Access& a : node.out) {
      if (a.layout.rank() != 4 || !(convolves || follows)) continue;
      if (graph_.buffers[a.buffer].is_pure()) wholes_[a.buffer] = a;
      join(a, node.out[0]);
      if (convolves) wanted_.push_back(a.buffer);
    }
    for (const Access& a : node.in) {
      if (a.buffer < 0) continue;
      const bool is_first = &a == &node.in[0];
      if (follows && (joins_all ? a.layout.is_injective() : is_first)) {
        join(a, node.out[0]);
      } else if (!is_whole(a) || !is_first || !(convolves || name == "sum")) {
        stuck_.push_back(a.buffer);
      }
    }
  }

  void rearrange() {
    std::vector<bool> moves(parents_.size());
    for (int buffer : wanted_) moves[root(buffer)] = true;
    for (int buffer : stuck_) moves[root(buffer)] = false;
    for (GraphNode& node : graph_.nodes) {
      for (auto* accesses : {&node.in, &node.out}) {
        for (Access& a : *accesses) {
          if (a.buffer >= 0 && moves[root(a.buffer)])
            a.layout.strides = channels_last_strides(a.layout.shape);
        }
      }
    }
  }

 private:
  bool is_whole(const Access& a) const { return a.same_elements(wholes_[a.buffer]); }

  int root(int buffer) {
    while (parents_[buffer] != buffer) buffer = parents_[buffer] = parents_[parents_[buffer]];
    return buffer;
  }

  void join(const Access& a, const Access& b) {
    if (!is_whole(a)) stuck_.push_back(a.buffer);
    parents_[root(a.buffer)] = root(b.buffer);
  }

  Graph& graph_;
  std::vector<int> parents_, wanted_, stuck_;
  std::vector<Access> wholes_;  // by buffer: an image as it was made, if its maker has a choice
};

}  // namespace

void choose_layouts(Graph& graph) {
  if (std::ranges::none_of(graph.buffers, &Buffer::is_prepared)) return;
  Families families(graph);
  for (const GraphNode& node : graph.nodes) families.meet(node);
  families.rearrange();
}

}  // namespace mg

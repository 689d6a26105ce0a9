#include <numeric>
#include <unordered_map>

#include "core/blocked.h"
#include "core/profile.h"
#include "program/graph.h"

// Joins nodes on the host that can be cut alike: thin products and their epilogues, or the
// steps of a hand-written norm. One chain is open at a time. A node that has nothing to do with it
// goes before it, and a small one that needs it waits.
//
// Only the outermost axis in memory is cut. Kernels share that one out among the threads too, so a
// block is mostly in the cache of the thread that takes it. Cutting batch normalizations by
// channel, or large products by column, was slower than no chain.
namespace mg {

Primitive blocked_op = Op{
    .name = "blocked",
    .inputs = {{"operands", Input::kRepeats}},
    .flops = [](const Call& c) { return c.attrs.payload_as<BlockedCode>().flops; },
};

namespace {

// A chain starts at a node with this many bytes of operands, and needs twice as many in all. Less
// would stay in L2 anyway.
constexpr int64_t kChainBytes = 1 << 20;
// The most that the operands of one node may take per block.
constexpr int64_t kLargestBlock = 1 << 20;
constexpr size_t kLongestChain = 256;

int64_t bytes_of(const Access& a) {
  return a.buffer < 0 ? 0
                      : std::min(a.layout.extent(), a.layout.numel().value()) * item_size(a.dtype);
}

// Whether each index along the axis has one stretch of memory to itself.
bool is_outermost(const Access& a, int axis) {
  const int64_t stride = a.layout.strides[axis];
  return stride == 0 || a.layout.extent() <= stride * a.layout.sizes()[axis];
}

// Whether that stretch of `read` lies in the same one of `made`, which is dense.
bool stays_within(const Access& read, int axis, const Access& made, int made_axis) {
  return axis >= 0 && made_axis >= 0 && read.dtype == made.dtype &&
         read.layout.strides[axis] == made.layout.strides[made_axis] &&
         read.layout.sizes()[axis] == made.layout.sizes()[made_axis];
}

// An output may take the place of an input that only its own step reads, if that step allows it.
void find_donors(BlockedCode& code, int inputs, int outputs) {
  std::vector<int> reads(inputs);
  for (const BlockedCode::Step& step : code.steps) {
    for (const BlockedCode::Operand& a : step.operands) {
      if (a.place >= 0 && a.place < inputs) ++reads[a.place];
    }
  }
  code.donors.assign(outputs, -1);
  for (const BlockedCode::Step& step : code.steps) {
    const BlockedCode::Operand& made = step.operands[step.inputs];
    if (!step.op->is(kElementwise | kOverwrites) || made.place >= inputs + outputs) continue;
    for (const BlockedCode::Operand& a : std::span(step.operands).first(step.inputs)) {
      if (a.place >= 0 && a.place < inputs && reads[a.place] == 1 && a.dtype == made.dtype &&
          a.layout.same_elements(made.layout)) {
        code.donors[made.place - inputs] = a.place;
      }
    }
  }
}

class Blocking {
 public:
  explicit Blocking(Graph& graph) : graph_(graph), uses_(graph.buffers.size()) {
    for (const GraphNode& node : graph.nodes) {
      for (const auto* accesses : {&node.in, &node.out}) {
        for (const Access& a : *accesses) {
          if (a.buffer >= 0) uses_[a.buffer].last = &node;
        }
      }
    }
  }

  void run() {
    for (GraphNode& node : graph_.nodes) place(node);
    close();
    graph_.nodes = std::move(emitted_);
  }

 private:
  using Places = std::unordered_map<int, int>;  // by buffer

  // One way to cut the whole chain.
  struct Way {
    std::vector<Cut> cuts;  // by node
    int64_t length = 0, multiple = 1;
    int64_t bytes = 0;  // per index, in the node that has the most
  };
  struct Use {
    const GraphNode* last = nullptr;
    // These hold for the chain whose number is `chain`.
    int chain = -1;
    int maker = -1, position = 0;  // in the chain, and among that node's outputs
    const GraphNode* last_inside = nullptr;
    bool waits = false;   // a waiting node makes or writes it
    bool leaves = false;  // a waiting node uses it
  };

  Use& use_of(const Access& a) {
    Use& use = uses_[a.buffer];
    return use.chain == number_ ? use : use = {use.last, number_};
  }

  void place(GraphNode& node) {
    if (has_effect(node) || !device_of(graph_, node).is_host()) {
      close();
      return emitted_.push_back(std::move(node));
    }
    int64_t bytes = 0, made = 0;
    bool follows = false, waits = false, writes = node.op->writes;
    for (const auto* accesses : {&node.in, &node.out}) {
      for (const Access& a : *accesses) {
        if (a.buffer < 0) continue;
        bytes += bytes_of(a), made += accesses == &node.out ? bytes_of(a) : 0;
        writes |= accesses == &node.out && a.version > 0;
        const Use& use = uses_[a.buffer];
        follows |= use.chain == number_ && use.maker >= 0;
        waits |= use.chain == number_ && use.waits;
      }
    }
    const bool is_large = bytes >= kChainBytes;
    // What a waiting node reads has to be kept, so then the chain takes no other work.
    const bool belongs = follows || (is_large && waiting_.empty());
    if (!writes && !waits && !chain_.empty() && belongs && join(node)) return;
    if (is_large && (made >= BlockedCode::kBlockBytes || writes)) {
      close();
      if (writes || !join(node)) emitted_.push_back(std::move(node));
    } else if (follows || waits || (writes && !chain_.empty())) {
      for (size_t i = 0; i < node.in.size(); ++i) {
        if (node.in[i].buffer < 0) continue;
        use_of(node.in[i]).leaves = true;
        use_of(node.in[i]).waits |= node.op->writes_input(i);
      }
      for (const Access& a : node.out) use_of(a).waits = use_of(a).leaves = true;
      waiting_.push_back(&node);
    } else {
      emitted_.push_back(std::move(node));
    }
  }

  bool join(GraphNode& node) {
    if (chain_.size() == kLongestChain) return false;
    const NodeCall call(node);
    if (std::ranges::any_of(call.arrays, [](const Array& a) { return a.numel() == 0; }))
      return false;
    Cuts cuts = cuts_of(*node.op, call);
    std::erase_if(cuts, [](const Cut& cut) { return !cut.is_cheap; });
    std::vector<Way> ways;
    for (const Cut& cut : chain_.empty() ? cuts : Cuts()) {
      if (Way way; extend(way, node, cut)) ways.push_back(std::move(way));
    }
    for (Way& way : ways_) {
      const auto extends = [&](const Cut& cut) { return extend(way, node, cut); };
      if (std::ranges::any_of(cuts, extends)) ways.push_back(std::move(way));
    }
    if (ways.empty()) return false;
    ways_ = std::move(ways);
    for (int i = 0; i < node.out.size(); ++i) {
      Use& use = use_of(node.out[i]);
      use.maker = chain_.size(), use.position = i;
    }
    chain_.push_back(&node);
    flops_ += count_flops(*node.op, call);
    return true;
  }

  // Changes the way only if the cut fits it.
  bool extend(Way& way, const GraphNode& node, const Cut& cut) const {
    int64_t length = 0, bytes = 0;
    for (size_t i = 0; i < cut.axes.size(); ++i) {
      const int axis = cut.axes[i];
      const Access& a = i < node.in.size() ? node.in[i] : node.out[i - node.in.size()];
      if (a.buffer < 0) continue;
      if (const Use& use = uses_[a.buffer]; use.chain == number_ && use.maker >= 0) {
        const GraphNode& maker = *chain_[use.maker];
        const int made_axis = way.cuts[use.maker].axes[maker.in.size() + use.position];
        if (!stays_within(a, axis, maker.out[use.position], made_axis)) return false;
      }
      if (axis < 0) continue;
      if (!is_outermost(a, axis)) return false;
      length = a.layout.sizes()[axis];
      bytes += bytes_of(a) / length;
    }
    const int64_t multiple = std::lcm(way.multiple, cut.multiple);
    bytes = std::max(bytes, way.bytes);
    if ((way.length && way.length != length) || 4 * multiple > length ||
        multiple * bytes > kLargestBlock)
      return false;
    way.cuts.push_back(cut);
    way.length = length, way.multiple = multiple, way.bytes = bytes;
    return true;
  }

  void close() {
    if (chain_.size() < 2 || !emit_chain()) {
      for (GraphNode* node : chain_) emitted_.push_back(std::move(*node));
    }
    for (GraphNode* node : waiting_) emitted_.push_back(std::move(*node));
    chain_.clear(), waiting_.clear(), ways_.clear();
    ++number_, flops_ = 0;
  }

  bool is_inside(const Access& a) { return a.buffer >= 0 && use_of(a).maker >= 0; }

  bool emit_chain() {
    GraphNode blocked{&blocked_op, {}, {}, {}, chain_[0]->line};
    Places places;
    if (!choose_operands(blocked, places)) return false;
    auto code = std::make_shared<BlockedCode>();
    const Way& way = ways_[0];
    for (size_t n = 0; n < chain_.size(); ++n) {
      const GraphNode& node = *chain_[n];
      BlockedCode::Step step = {node.op, node.attrs, node.in.size(), {}};
      for (const auto* accesses : {&node.in, &node.out}) {
        for (const Access& a : *accesses) {
          const int axis = way.cuts[n].axes[step.operands.size()];
          step.operands.push_back({a.buffer < 0 ? -1 : places[a.buffer], a.dtype, a.layout, axis});
        }
      }
      code->steps.push_back(std::move(step));
    }
    code->length = way.length, code->flops = flops_;
    code->choose_block(std::max(way.bytes, most_live() / way.length / 2), way.multiple,
                       way.multiple);
    find_donors(*code, blocked.in.size(), blocked.out.size());
    blocked.attrs.payload = std::move(code);
    emitted_.push_back(std::move(blocked));
    return true;
  }

  // Numbers the inputs, the outputs and then the temporaries, and says whether the chain pays.
  bool choose_operands(GraphNode& blocked, Places& places) {
    int64_t outer_bytes = 0, inner_bytes = 0;
    const auto add = [&](const Access& a, std::vector<Access>* to) {
      if (!places.emplace(a.buffer, places.size()).second) return;
      const int64_t bytes = graph_.buffers[a.buffer].bytes;
      if (to) to->push_back({a.buffer, a.version, DType::UInt8, {{bytes}, {1}}});
      (to ? outer_bytes : inner_bytes) += bytes_of(a);
    };
    for (const GraphNode* node : chain_) {
      for (const Access& a : node->out) use_of(a).last_inside = node;
      for (const Access& a : node->in) {
        if (is_inside(a)) use_of(a).last_inside = node;
        if (a.buffer >= 0 && !is_inside(a)) add(a, &blocked.in);
      }
    }
    const auto is_temporary = [&](const Access& a) {
      const Use& use = use_of(a);
      return graph_.buffers[a.buffer].is_temporary() && !use.leaves && use.last == use.last_inside;
    };
    for (const bool temporaries : {false, true}) {
      for (size_t n = 0; n < chain_.size(); ++n) {
        for (size_t i = 0; i < chain_[n]->out.size(); ++i) {
          const Access& a = chain_[n]->out[i];
          const bool is_cut = ways_[0].cuts[n].axes[chain_[n]->in.size() + i] >= 0;
          if ((is_cut && is_temporary(a)) == temporaries)
            add(a, temporaries ? nullptr : &blocked.out);
        }
      }
    }
    // Blocks cost calls, which only a good share of operands that stay inside repays.
    return outer_bytes + inner_bytes >= 2 * kChainBytes && 3 * inner_bytes >= outer_bytes;
  }

  // The most bytes that the chain has made and will yet read.
  int64_t most_live() {
    int64_t live = 0, most = 0;
    for (const GraphNode* node : chain_) {
      for (const Access& a : node->out) live += graph_.buffers[a.buffer].bytes;
      most = std::max(most, live);
      for (const auto* accesses : {&node->in, &node->out}) {
        for (const Access& a : *accesses) {
          if (is_inside(a) && use_of(a).last_inside == node)
            live -= graph_.buffers[a.buffer].bytes, use_of(a).last_inside = nullptr;
        }
      }
    }
    return most;
  }

  Graph& graph_;
  std::vector<Use> uses_;  // by buffer
  int number_ = 0;         // of the open chain
  std::vector<GraphNode*> chain_, waiting_;
  std::vector<Way> ways_;
  double flops_ = 0;
  std::vector<GraphNode> emitted_;
};

}  // namespace

void chain_blocks(Graph& graph) { Blocking(graph).run(); }

}  // namespace mg

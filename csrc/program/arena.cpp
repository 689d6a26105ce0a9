#include "program/arena.h"

#include <map>
#include <set>

#include "core/blocked.h"

namespace mg {
namespace {

// Best fit, with neighbouring gaps merged.
class Gaps {
 public:
  size_t end() const { return end_; }

  Range take(size_t bytes) {
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes == 0) return {};
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const Range gap = remove(by_offset_.find(fit->second));
      if (gap.bytes > bytes) insert({gap.offset + bytes, gap.bytes - bytes});
      return {gap.offset, bytes};
    }
    if (!by_offset_.empty()) {
      const auto last = std::prev(by_offset_.end());
      if (last->first + last->second == end_) end_ = remove(last).offset;
    }
    return {std::exchange(end_, (Dim(end_) + Dim(bytes)).value()), bytes};
  }

  void give(Range range) {
    if (range.bytes == 0) return;
    if (const auto next = by_offset_.find(range.offset + range.bytes); next != by_offset_.end()) {
      range.bytes += remove(next).bytes;
    }
    if (auto previous = by_offset_.lower_bound(range.offset); previous != by_offset_.begin()) {
      --previous;
      if (previous->first + previous->second == range.offset) {
        const Range gap = remove(previous);
        range = {gap.offset, gap.bytes + range.bytes};
      }
    }
    insert(range);
  }

 private:
  void insert(Range gap) {
    by_offset_[gap.offset] = gap.bytes;
    by_size_.insert({gap.bytes, gap.offset});
  }
  Range remove(std::map<size_t, size_t>::iterator gap) {
    const Range range{gap->first, gap->second};
    by_size_.erase({range.bytes, range.offset});
    by_offset_.erase(gap);
    return range;
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t end_ = 0;
};

// Whether the node may put `output` where `input` is: it is done with each element there before it
// writes that.
bool can_overwrite(const Graph& graph, const GraphNode& node, const Access& input,
                   const Access& output) {
  if (const auto* code = dynamic_cast<const BlockedCode*>(node.attrs.payload.get()))
    return code->donors[&output - node.out.data()] == &input - node.in.data();
  const auto elsewhere = [&](const Access& a) {
    return a.buffer == input.buffer &&
           (a.dtype != output.dtype || !a.layout.same_elements(output.layout));
  };
  const bool may = node.op->is(kOverwrites)
                       ? &output == node.out.data() && device_of(graph, node).is_host()
                       : node.op->is(kElementwise);
  return may && std::ranges::none_of(node.in, elsewhere) &&
         std::ranges::count(node.out, input.buffer, &Access::buffer) == 0;
}

// The buffer whose range holds another, and where in it.
struct Home {
  int buffer;
  size_t offset = 0;
  bool is_shared = false;  // whether any buffer but this one lies in its range
};

// A part of a `cat` on the host is made where the result needs it, so that there is nothing to
// copy. The part must be one unbroken stretch of the result, and neither may ever be written again.
// The whole range is then held from the first of them to be made until the last to be used.
std::vector<Home> find_homes(const Graph& graph, bool reuse) {
  std::vector<Home> homes;
  for (int b = 0; b < graph.buffers.size(); ++b) homes.push_back({b});
  if (!reuse) return homes;
  const auto is_whole = [&](const Access& a) {
    const Buffer& buffer = graph.buffers[a.buffer];
    return buffer.is_temporary() && buffer.is_pure() && buffer.device.is_host() &&
           a.layout.is_contiguous() && buffer.bytes == byte_size(a.layout.shape, a.dtype);
  };
  // Backwards, so that a result that is itself a part has its home already.
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const GraphNode& node = graph.nodes[n];
    if (node.op->name != "cat" || !is_whole(node.out[0])) continue;
    if (product(std::span(node.out[0].layout.shape).first(node.attrs[kAlong.dim])) != 1) continue;
    Home next = homes[node.out[0].buffer];
    for (const Access& part : node.in) {
      Home& home = homes[part.buffer];
      if (is_whole(part) && home.buffer == part.buffer) {
        home = next;
        homes[next.buffer].is_shared = true;
      }
      next.offset += byte_size(part.layout.shape, node.out[0].dtype);
    }
  }
  return homes;
}

}  // namespace

Arena plan_arena(const Graph& graph, const std::vector<size_t>& scratch_bytes, bool reuse) {
  const std::vector<Home> homes = find_homes(graph, reuse);
  std::vector<const GraphNode*> last_use(graph.buffers.size());
  const auto for_each_temporary = [&](const GraphNode& node, auto visit) {
    for (const auto* accesses : {&node.in, &node.out}) {
      for (const Access& a : *accesses) {
        if (a.buffer >= 0 && graph.buffers[a.buffer].is_temporary()) visit(homes[a.buffer].buffer);
      }
    }
  };
  for (const GraphNode& node : graph.nodes)
    for_each_temporary(node, [&](int b) { last_use[b] = &node; });

  Arena arena{.parts = {},
              .offsets = std::vector<size_t>(graph.buffers.size()),
              .scratch = {},
              .freed = {}};
  std::vector<Range> held(graph.buffers.size());
  std::vector<Gaps> gaps;
  const auto gaps_on = [&](Device device) -> Gaps& {
    const size_t memory = device.memory();
    if (memory >= gaps.size()) gaps.resize(memory + 1), arena.parts.resize(memory + 1);
    arena.parts[memory].device = device;
    return gaps[memory];
  };
  gaps_on({});
  for (const GraphNode& node : graph.nodes) {
    for (const Access& output : node.out) {
      if (output.version > 0 || !graph.buffers[output.buffer].is_temporary()) continue;
      const Home& home = homes[output.buffer];
      const bool is_shared = homes[home.buffer].is_shared;
      const auto donor = std::ranges::find_if(node.in, [&](const Access& a) {
        return reuse && !is_shared && a.buffer >= 0 && last_use[a.buffer] == &node &&
               held[a.buffer].bytes && !homes[a.buffer].is_shared &&
               can_overwrite(graph, node, a, output);
      });
      const Buffer& buffer = graph.buffers[home.buffer];
      Range& range = held[home.buffer];
      if (donor != node.in.end()) range = std::exchange(held[donor->buffer], {});
      if (range.bytes == 0) range = gaps_on(buffer.device).take(buffer.bytes);
      arena.offsets[output.buffer] = range.offset + home.offset;
    }
    std::vector<Range>& freed = arena.freed.emplace_back();
    const auto release = [&](Device device, Range range) {
      if (reuse) gaps_on(device).give(range);
      if (range.bytes && device.is_host()) freed.push_back(range);
    };
    const Device device = device_of(graph, node);
    const Range scratch = gaps_on(device).take(scratch_bytes[arena.scratch.size()]);
    arena.scratch.push_back(scratch.offset);
    release(device, scratch);
    for_each_temporary(node, [&](int b) {
      if (last_use[b] == &node) release(graph.buffers[b].device, std::exchange(held[b], {}));
    });
  }
  for (size_t memory = 0; memory < gaps.size(); ++memory)
    arena.parts[memory].bytes = gaps[memory].end();
  return arena;
}

}  // namespace mg

#include "program/arena.h"

#include <map>
#include <set>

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

// Whether an elementwise node may put `output` where `buffer` is: it reads that buffer only at the
// element that it is about to write.
bool can_overwrite(const GraphNode& node, int buffer, const Access& output) {
  const auto elsewhere = [&](const Access& a) {
    return a.buffer == buffer &&
           (a.dtype != output.dtype || !a.layout.same_elements(output.layout));
  };
  return std::ranges::none_of(node.in, elsewhere) &&
         std::ranges::count(node.out, buffer, &Access::buffer) == 0;
}

}  // namespace

Arena plan_arena(const Graph& graph, const std::vector<size_t>& scratch_bytes, bool reuse) {
  std::vector<const GraphNode*> last_use(graph.buffers.size());
  const auto for_each_temporary = [&](const GraphNode& node, auto visit) {
    for (const auto* accesses : {&node.in, &node.out}) {
      for (const Access& a : *accesses) {
        if (a.buffer >= 0 && graph.buffers[a.buffer].is_temporary()) visit(a.buffer);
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
      const auto donor = std::ranges::find_if(node.in, [&](const Access& a) {
        return reuse && node.op->is(kElementwise) && last_use[a.buffer] == &node &&
               held[a.buffer].bytes && can_overwrite(node, a.buffer, output);
      });
      const Buffer& buffer = graph.buffers[output.buffer];
      held[output.buffer] = donor == node.in.end() ? gaps_on(buffer.device).take(buffer.bytes)
                                                   : std::exchange(held[donor->buffer], {});
      arena.offsets[output.buffer] = held[output.buffer].offset;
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

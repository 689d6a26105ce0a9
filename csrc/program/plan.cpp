#include "program/plan.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>

#include "core/gpu.h"
#include "core/profile.h"

namespace mg {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Graph&);
};
constexpr Pass kPasses[] = {{"dce", remove_dead_code},
                            {"elide", elide_copies},
                            {"cse", merge_common_subexpressions},
                            {"fold", fold_constants},
                            {"narrow", narrow_results},
                            {"reorder", pool_before_relu},
                            {"pack", pack_steady_weights},
                            {"layout", choose_layouts},
                            {"images", spare_images},
                            {"batch", batch_shared_weights},
                            {"scatter", scatter_at_once},
                            {"loss", fuse_cross_entropy},
                            {"fuse", fuse_elementwise},
                            {"block", chain_blocks},
                            {"epilogue", attach_epilogues},
                            {"hoist", hoist_host_work}};

// A graph may need a launch before it and one after, to copy its feeds and results.
constexpr size_t kFewestCaptured = 4;

// The comma-separated words of MINIGRAD_DEBUG.
class DebugOptions {
 public:
  DebugOptions() {
    const char* text = std::getenv("MINIGRAD_DEBUG");
    if (!text) return;
    SmallVector<std::string, 16> known = {"dump", "poison", "no-reuse", "no-capture"};
    for (const Pass& pass : kPasses) known.push_back(concat("no-", pass.name));
    for (std::string_view rest = text; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find(','));
      rest.remove_prefix(std::min(rest.size(), word.size() + 1));
      if (!std::ranges::count(known, word)) {
        fail<ErrorKind::Value>("MINIGRAD_DEBUG: expected some of ", known,
                               ", separated by commas; got '", word, "'");
      }
      words_.emplace_back(word);
    }
  }
  bool has(std::string_view word) const { return std::ranges::count(words_, word) > 0; }

 private:
  std::vector<std::string> words_;
};

// As floats these bytes are NaN, and as integers -1.
void poison(std::byte* arena, Range range) {
  if (range.bytes) std::memset(arena + range.offset, 0xFF, range.bytes);
}

}  // namespace

int64_t plan_configuration() { return backend_of({}).configuration() * 2 + allow_tf32; }

std::unique_lock<std::mutex> locked(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) run_unlocked([&] { lock.lock(); });
  return lock;
}

Plan::Plan(Graph graph) : graph_(std::move(graph)) {
  const DebugOptions debug;
  const auto finished = [&](std::string_view pass) {
    if (debug.has("dump")) std::fputs(concat("after ", pass, ":\n", graph_).c_str(), stderr);
    check_graph(graph_, pass);
  };
  finished("lowering");
  for (const Pass& pass : kPasses) {
    if (debug.has(concat("no-", pass.name))) continue;
    pass.run(graph_);
    if (pass.run == pack_steady_weights) weights_ = std::make_unique<PreparedWeights>(graph_);
    finished(pass.name);
  }

  prepare_steps();
  std::vector<size_t> scratch(graph_.nodes.size());
  for (const Step& step : steps_) {
    if (step.prepared) scratch[step.node - graph_.nodes.data()] = step.prepared->scratch_bytes;
  }
  arena_ = plan_arena(graph_, scratch, !debug.has("no-reuse"));
  assign_slots();
  poison_ = debug.has("poison");
  if (!debug.has("no-capture")) choose_capture();
  if (!debug.has("dump")) return;
  size_t bytes = 0;
  for (const Arena::Part& part : arena_.parts) bytes += part.bytes;
  std::fputs(
      concat("plan: ", steps_.size(), " kernels, an arena of ", bytes, " bytes",
             capture_ ? concat(", ", captured_.size(), " kernels in a CUDA graph") : "", "\n")
          .c_str(),
      stderr);
}

void Plan::prepare_steps() {
  for (const GraphNode& node : graph_.nodes) {
    footprint_ +=
        sizeof node + (node.in.size() + node.out.size()) * (sizeof(Access) + sizeof(Array));
    if (node.op == &emit_op) {
      emits_.push_back(&node);
      continue;
    }
    const size_t first = operands_.size();
    for (const auto* accesses : {&node.in, &node.out}) {
      for (const Access& a : *accesses) {
        operands_.push_back({nullptr, a.dtype, a.buffer >= 0, a.layout.sizes(), a.layout.strides,
                             a.buffer < 0 ? Device() : graph_.buffers[a.buffer].device});
      }
    }
    const auto arrays = std::span<const Array>(operands_).subspan(first);
    Call call{
        arrays.first(node.in.size()), arrays.last(node.out.size()), node.attrs, nullptr, nullptr,
        device_of(graph_, node)};
    if (is_idle(*node.op, call.out)) {
      operands_.resize(first);
      continue;
    }
    const Kernel& kernel = kernel_of(*node.op, call);
    call.row = kernel.row;
    steps_.push_back({kernel.run, kernel.row, &node,
                      kernel.prepare ? kernel.prepare(call) : nullptr, first, call.device});
    most_operands_ = std::max(most_operands_, arrays.size());
  }
}

void Plan::assign_slots() {
  slot_of_.resize(graph_.buffers.size());
  shared_.resize(graph_.buffers.size());
  std::vector<int64_t> tensor_in(graph_.buffers.size(), -1);
  for (size_t i = 0; i < graph_.input_count; ++i)
    slot_of_[i] = arena_.parts.size() + (tensor_in[i] = i);
  uint32_t next = arena_.parts.size() + graph_.input_count;
  for (const GraphNode* emit : emits_) {
    for (size_t i = 0; i < emit->in.size(); ++i) {
      const int buffer = emit->in[i].buffer;
      const int64_t tensor = emit->attrs[kEmit.tensors][i];
      if (buffer < 0) continue;
      tensor_count_ = std::max<size_t>(tensor_count_, tensor + 1);
      if (slot_of_[buffer] == 0) {
        slot_of_[buffer] = next++;
        tensor_in[buffer] = tensor;
        results_.push_back(buffer);
      }
      if (tensor_in[buffer] != tensor) shared_[buffer] = true;
    }
  }
  for (int buffer : weights_ ? weights_->buffers() : std::vector<int>()) slot_of_[buffer] = next++;
  for (const Step& step : steps_) {
    for (const auto* accesses : {&step.node->in, &step.node->out}) {
      for (const Access& a : *accesses) {
        if (a.buffer >= 0 && graph_.buffers[a.buffer].constant && slot_of_[a.buffer] == 0) {
          slot_of_[a.buffer] = next++;
          constants_.push_back(a.buffer);
          footprint_ += graph_.buffers[a.buffer].bytes;
        }
        Address& address = addresses_.emplace_back();
        if (a.buffer < 0) continue;
        address.slot =
            slot_of_[a.buffer] ? slot_of_[a.buffer] : graph_.buffers[a.buffer].device.memory();
        address.offset = arena_.offsets[a.buffer] + a.layout.offset * item_size(a.dtype);
      }
    }
  }
  for (size_t b = 0; b < graph_.buffers.size(); ++b) {
    if (slot_of_[b] == 0) graph_.buffers[b].constant = {};
  }
}

// The longest stretch of kernels on one GPU, unless the plan has control flow.
void Plan::choose_capture() {
  for (size_t begin = 0, end = 0; end < steps_.size(); ++end) {
    const Step& step = steps_[end];
    if (step.node->op->is(kManyGradients)) return void(captured_ = {});
    if (!same_memory(step.device, steps_[begin].device)) begin = end;
    if (step.device.is_host() || step.node->op->is(kAnyDevices)) begin = end + 1;
    if (end + 1 - begin > captured_.size())
      captured_ = std::span(steps_).subspan(begin, end + 1 - begin);
  }
  if (captured_.size() < kFewestCaptured) return void(captured_ = {});

  std::map<uint32_t, Capture::Use> by_slot;
  const auto note = [&](const Access& a, bool creates, bool writes) {
    if (a.buffer < 0 || !slot_of_[a.buffer]) return;
    const Buffer& buffer = graph_.buffers[a.buffer];
    if (buffer.constant || buffer.bytes == 0) return;
    const Capture::Use first = {slot_of_[a.buffer], buffer.bytes, !creates, false};
    by_slot.try_emplace(first.slot, first).first->second.written |= writes;
  };
  for (const Step& step : captured_) {
    const GraphNode& node = *step.node;
    for (size_t i = 0; i < node.in.size(); ++i) note(node.in[i], false, node.op->writes_input(i));
    for (const Access& output : node.out) note(output, output.version == 0, true);
  }
  std::vector<Capture::Use> uses;
  for (const auto& [slot, use] : by_slot) uses.push_back(use);
  const Device device = captured_[0].device;
  capture_ =
      std::make_unique<Capture>(device, arena_.parts[device.memory()].bytes, std::move(uses));
  footprint_ += arena_.parts[device.memory()].bytes;
}

void Plan::run(const Tensors& inputs, std::vector<Event>& events) const {
  const bool replays = capture_ && !profiling;
  const auto turn = replays ? std::unique_lock(capture_->mutex) : std::unique_lock<std::mutex>();
  const Block host_arena({}, arena_.parts[0].bytes);
  std::list<Block> arenas;
  SmallVector<std::byte*, 128> slots = {host_arena.data()};
  for (const auto& [device, bytes] : std::span(arena_.parts).subspan(1)) {
    const bool pinned = replays && same_memory(device, captured_[0].device);
    slots.push_back(pinned ? capture_->arena() : arenas.emplace_back(device, bytes).data());
  }
  for (const Tensor& input : inputs) slots.push_back(input->data());
  Storages results;
  for (int buffer : results_) {
    results.push_back(
        Storage::allocate(graph_.buffers[buffer].device, graph_.buffers[buffer].bytes));
    slots.push_back(results.back()->data);
  }
  Storages prepared;
  if (weights_) weights_->fetch(inputs, prepared);
  for (const Ref<Storage>& storage : prepared) slots.push_back(storage->data);
  for (int buffer : constants_) slots.push_back(graph_.buffers[buffer].constant->data());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph_.buffers[i].bumps) ++inputs[i]->storage->version;
  }

  const Step* step = steps_.data();
  try {
    if (poison_) poison(slots[0], {0, arena_.parts[0].bytes});
    if (replays) {
      run_steps(slots, step, captured_.data());
      capture_->run(slots, [&](std::span<std::byte* const> frozen) {
        const Step* inner = step;
        run_steps(frozen, inner, step + captured_.size());
      });
      step += captured_.size();
    }
    run_steps(slots, step, steps_.data() + steps_.size());
  } catch (...) {
    deliver(inputs, results, step->node, events);
    try {
      throw;
    } catch (Error& error) {
      if (error.recorded_at.empty()) error.recorded_at = *step->node->line;
      throw;
    }
  }
  deliver(inputs, results, nullptr, events);
}

void Plan::run_steps(std::span<std::byte* const> slots, const Step*& step, const Step* end) const {
  SmallVector<Array, 32> arrays(most_operands_);
  for (; step != end; ++step) {
    const GraphNode& node = *step->node;
    const size_t inputs = node.in.size(), outputs = node.out.size(),
                 n = &node - graph_.nodes.data();
    for (size_t i = 0; i < inputs + outputs; ++i) {
      const Address& address = addresses_[step->first_operand + i];
      arrays[i] = operands_[step->first_operand + i];
      if (arrays[i].defined) arrays[i].data = slots[address.slot] + address.offset;
    }
    run_kernel(*node.op, step->run,
               {{arrays.data(), inputs},
                {arrays.data() + inputs, outputs},
                node.attrs,
                step->prepared.get(),
                slots[step->device.memory()] + arena_.scratch[n],
                step->device,
                step->row});
    if (!poison_) continue;
    for (const Range& range : arena_.freed[n]) poison(slots[0], range);
  }
}

void Plan::deliver(const Tensors& inputs, const Storages& results, const GraphNode* failed,
                   std::vector<Event>& events) const {
  // Only now, so that what another thread has made of a weight meanwhile counts as old.
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph_.buffers[i].is_written) ++inputs[i]->storage->writes;
  }
  SmallVector<Tensor, 16> made(std::max(tensor_count_, inputs.size()) - inputs.size());
  const auto tensor_for = [&](const Access& a, int64_t number) -> Tensor {
    if (number < 0) return {};
    if (number < inputs.size()) return inputs[number];
    Tensor& tensor = made[number - inputs.size()];
    if (tensor) return tensor;
    const bool in_input = a.buffer < inputs.size();
    tensor =
        Tensor::make(a.layout, a.dtype,
                     in_input ? inputs[a.buffer]->storage
                              : results[slot_of_[a.buffer] - arena_.parts.size() - inputs.size()]);
    if (in_input) tensor->offset += inputs[a.buffer]->offset;
    tensor->untracked = shared_[a.buffer];  // its siblings would not learn of a new history
    return tensor;
  };
  for (const GraphNode* emit : emits_) {
    if (failed && emit > failed) break;
    Event& event = events.emplace_back(Event{emit->attrs[kEmit.event], {}});
    for (size_t i = 0; i < emit->in.size(); ++i) {
      event.tensors.push_back(tensor_for(emit->in[i], emit->attrs[kEmit.tensors][i]));
    }
  }
}

}  // namespace mg

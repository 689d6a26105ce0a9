#include "core/fused.h"

#include "cpu/elementwise.h"
#include "cpu/kernels.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

static_assert(FusedCode::kMaxOperands <= Tiling::kMaxOperands);
constexpr int kMaxValues = FusedCode::kMaxOperands + FusedCode::kMaxSteps;

// An input or the result of a step.
struct Value {
  DType dtype;
  int last_use = -1;     // the last step that reads it
  int output = -1;       // an output that its step can write straight to
  bool escapes = false;  // it goes to some output
  int64_t buffer = -1;   // an offset into a worker's scratch; -1 for an input that is read in place
};

// The operands of the tiling are the outputs, then the inputs.
struct FusedPlan : Prepared {
  explicit FusedPlan(std::span<const Array* const> operands) : tiling(operands) {}

  Tiling tiling;
  std::vector<Value> values;
  std::vector<Loop> loops;  // one for each step
  int64_t tiles_per_task = 1;
  int64_t tasks = 0;
  int workers = 1;
  int64_t worker_bytes = 0;
};

// Gives out buffers of one tile each. They are reused early, to keep the program in the L1 cache.
void assign_buffers(FusedPlan& plan, const FusedCode& code, int inputs, int outputs) {
  int64_t widest = 1;
  for (const Value& value : plan.values) widest = std::max(widest, item_size(value.dtype));
  std::vector<int64_t> unused;
  const auto take = [&] {
    if (unused.empty()) {
      return std::exchange(plan.worker_bytes, plan.worker_bytes + widest * kTileSize);
    }
    const int64_t buffer = unused.back();
    unused.pop_back();
    return buffer;
  };

  for (int i = 0; i < inputs; ++i) {
    if (plan.tiling.needs_buffer(outputs + i)) plan.values[i].buffer = take();
  }
  for (int step = 0; step < code.steps.size(); ++step) {
    plan.values[inputs + step].buffer = take();
    for (const Value& value : plan.values) {
      if (value.last_use == step && value.buffer >= 0 && !value.escapes) {
        unused.push_back(value.buffer);
      }
    }
  }
}

std::shared_ptr<const Prepared> prepare_fused(const Call& call) {
  const auto& code = call.attrs.payload_as<FusedCode>();
  std::vector<const Array*> operands;
  for (const Array& array : call.out) operands.push_back(&array);
  for (const Array& array : call.in) operands.push_back(&array);
  auto plan = std::make_shared<FusedPlan>(operands);

  std::vector<Value>& values = plan->values;
  for (const Array& array : call.in) values.push_back({array.dtype});
  for (const FusedCode::Step& step : code.steps) {
    for (int argument : step.arguments) values[argument].last_use = plan->loops.size();
    plan->loops.push_back(find_loop(step.op, values[step.arguments.back()].dtype, step.dtype));
    values.push_back({step.dtype});
  }
  for (int i = 0; i < call.out.size(); ++i) {
    values[code.outputs[i]].escapes = true;
    if (!plan->tiling.needs_buffer(i)) values[code.outputs[i]].output = i;
  }
  assign_buffers(*plan, code, call.in.size(), call.out.size());

  // A long program has as much work in a few tiles as one operation has in many.
  const int64_t cost = std::min<int64_t>(code.steps.size(), 4);
  plan->tiles_per_task = std::max<int64_t>(plan->tiling.tiles_per_task() / cost, 1);
  plan->tasks = (plan->tiling.tiles() + plan->tiles_per_task - 1) / plan->tiles_per_task;
  plan->workers = std::clamp<int64_t>(plan->tasks, 1, num_threads());
  plan->scratch_bytes = plan->workers * plan->worker_bytes;
  return plan;
}

// A bit for each output that its step writes itself. The others are copied at the end of a tile,
// as they must be if they take the place of an input that a later step reads.
uint32_t direct_outputs(const Call& call, const FusedPlan& plan, const FusedCode& code) {
  const int inputs = call.in.size();
  uint32_t direct = 0;
  for (int output = 0; output < call.out.size(); ++output) {
    const int value = code.outputs[output];
    bool safe = plan.values[value].output == output;
    for (int i = 0; i < inputs; ++i) {
      safe &= call.in[i].data != call.out[output].data || plan.values[i].last_use <= value - inputs;
    }
    direct |= uint32_t{safe} << output;
  }
  return direct;
}

void run_fused(const Call& call) {
  const auto& plan = call.prepared_as<FusedPlan>();
  const auto& code = call.attrs.payload_as<FusedCode>();
  const int inputs = call.in.size(), outputs = call.out.size(), steps = plan.loops.size();
  void* data[FusedCode::kMaxOperands];
  for (int i = 0; i < outputs; ++i) data[i] = call.out[i].data;
  for (int i = 0; i < inputs; ++i) data[outputs + i] = call.in[i].data;
  const uint32_t direct = direct_outputs(call, plan, code);

  parallel_tasks(plan.tasks, plan.workers, [&](int64_t task, int worker) {
    std::byte* scratch = call.scratch + worker * plan.worker_bytes;
    const int64_t begin = task * plan.tiles_per_task;
    const int64_t end = std::min(begin + plan.tiles_per_task, plan.tiling.tiles());
    plan.tiling.for_each(begin, end, data, [&](const Block* blocks, int64_t rows, int64_t columns) {
      const auto buffer_of = [&](const Value& value) {
        return dense_block(scratch + value.buffer, item_size(value.dtype), columns);
      };
      Block places[kMaxValues];
      for (int i = 0; i < inputs; ++i) {
        const bool in_place = plan.values[i].buffer < 0;
        places[i] = in_place ? blocks[outputs + i] : buffer_of(plan.values[i]);
        if (!in_place) copy_block(places[i], blocks[outputs + i], places[i].step, rows, columns);
      }
      for (int step = 0; step < steps; ++step) {
        const Value& value = plan.values[inputs + step];
        const bool is_direct = value.output >= 0 && (direct >> value.output & 1);
        Block operands[4];
        int count = 0;
        operands[count++] = places[inputs + step] =
            is_direct ? blocks[value.output] : buffer_of(value);
        for (int argument : code.steps[step].arguments) operands[count++] = places[argument];
        run_loop(plan.loops[step], operands, count, rows, columns);
      }
      for (int i = 0; i < outputs; ++i) {
        if (direct >> i & 1) continue;
        copy_block(blocks[i], places[code.outputs[i]], item_size(call.out[i].dtype), rows, columns);
      }
    });
  });
}

}  // namespace

void register_fused_kernel() {
  register_kernel("fused", DeviceType::CPU, {run_fused, prepare_fused});
}

}  // namespace mg::cpu

#include "cpu/fused.h"

#include "cpu/elementwise.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

static_assert(FusedCode::kMaxOperands <= Tiling::kMaxOperands);

// Where a value lies while one tile is computed.
struct Place {
  static constexpr int kScratch = -1;

  int operand;     // of the tiling, whose operands are the outputs and then the inputs; or kScratch
  int64_t offset;  // into the worker's scratch
  int64_t row_step, step;
};

struct Instruction {
  Loop loop;
  SmallVector<Place, 4> places;  // the result first
  bool flat;                     // in a tile of full width, every place is one long row
};

struct TileProgram {
  std::vector<Instruction> instructions;
  int64_t scratch_bytes = 0;
};

struct FusedPlan : Prepared {
  explicit FusedPlan(std::span<const Array* const> operands) : tiling(operands) {}

  Tiling tiling;
  // `direct` computes results in their outputs. That is wrong if an output is also an input that a
  // later step reads, which only the addresses of a call tell; `deferred` copies them out last.
  TileProgram direct, deferred;
  std::vector<std::pair<int, int>> hazards;  // (output, input)
  int64_t tiles_per_task = 1;
  int64_t tasks = 0;
  int workers = 1;
};

// An input or the result of a step.
struct Value {
  DType dtype;
  int last_use = -1;  // the last step that reads it
  bool is_output = false;
  Place place = {};
};

TileProgram translate(const FusedCode& code, const Tiling& tiling, std::vector<Value> values,
                      bool direct) {
  const int outputs = code.outputs.size(), inputs = values.size() - code.steps.size();
  TileProgram program;
  const auto emit = [&](Loop loop, const SmallVector<Place, 4>& places) {
    const auto is_flat = [&](const Place& p) { return p.row_step == p.step * tiling.columns(); };
    program.instructions.push_back({loop, places, std::ranges::all_of(places, is_flat)});
  };
  const auto emit_copy = [&](Place to, Place from, DType dtype) {
    emit(find_loop("cast", dtype, dtype), {to, from});
  };
  const auto in_operand = [&](int i) { return Place{i, 0, tiling.row_step(i), tiling.step(i)}; };

  // Buffers are reused as soon as possible, to keep the program in the L1 cache.
  int64_t buffer_bytes = 0;
  for (const Value& v : values)
    buffer_bytes = std::max(buffer_bytes, item_size(v.dtype) * kTileSize);
  std::vector<int64_t> unused;
  const auto in_buffer = [&](DType dtype) {
    if (unused.empty()) {
      unused.push_back(program.scratch_bytes);
      program.scratch_bytes += buffer_bytes;
    }
    const int64_t offset = unused.back(), size = item_size(dtype);
    unused.pop_back();
    return Place{Place::kScratch, offset, size * tiling.columns(), size};
  };

  for (int i = 0; i < inputs; ++i) {
    values[i].place = in_operand(outputs + i);
    if (!tiling.needs_buffer(outputs + i)) continue;
    values[i].place = in_buffer(values[i].dtype);
    emit_copy(values[i].place, in_operand(outputs + i), values[i].dtype);
  }
  for (int s = 0; s < code.steps.size(); ++s) {
    const FusedCode::Step& step = code.steps[s];
    const int output = std::ranges::find(code.outputs, inputs + s) - code.outputs.begin();
    const bool in_output = direct && output < outputs && !tiling.needs_buffer(output);
    values[inputs + s].place = in_output ? in_operand(output) : in_buffer(step.dtype);

    SmallVector<Place, 4> places = {values[inputs + s].place};
    for (int argument : step.arguments) places.push_back(values[argument].place);
    emit(find_loop(step.op, values[step.arguments.back()].dtype, step.dtype), places);
    for (const Value& value : values) {
      if (value.last_use == s && !value.is_output && value.place.operand == Place::kScratch) {
        unused.push_back(value.place.offset);
      }
    }
  }
  for (int i = 0; i < outputs; ++i) {
    const Value& value = values[code.outputs[i]];
    if (value.place.operand != i) emit_copy(in_operand(i), value.place, value.dtype);
  }
  return program;
}

// `operands` are the outputs, and then the inputs.
std::vector<Value> values_of(const FusedCode& code, std::span<const Array* const> operands) {
  std::vector<Value> values;
  for (const Array* input : operands.subspan(code.outputs.size())) values.push_back({input->dtype});
  const int inputs = values.size();
  for (const FusedCode::Step& step : code.steps) {
    for (int argument : step.arguments) values[argument].last_use = values.size() - inputs;
    values.push_back({step.dtype});
  }
  for (int output : code.outputs) values[output].is_output = true;
  return values;
}

// Whether a step reads the input after the output has been computed.
bool is_hazard(const FusedCode& code, const std::vector<Value>& values, int output, int input) {
  return values[input].last_use > code.outputs[output] - int(values.size() - code.steps.size());
}

std::shared_ptr<const Prepared> prepare_fused(const Call& call) {
  const auto& code = call.attrs.payload_as<FusedCode>();
  SmallVector<const Array*, FusedCode::kMaxOperands> operands;
  for (const Array& array : call.out) operands.push_back(&array);
  for (const Array& array : call.in) operands.push_back(&array);
  auto plan = std::make_shared<FusedPlan>(operands);

  const std::vector<Value> values = values_of(code, operands);
  for (int output = 0; output < call.out.size(); ++output) {
    for (int input = 0; input < call.in.size(); ++input) {
      if (is_hazard(code, values, output, input)) plan->hazards.push_back({output, input});
    }
  }
  plan->direct = translate(code, plan->tiling, values, true);
  plan->deferred = translate(code, plan->tiling, values, false);

  // A long program has as much work in a few tiles as one operation has in many.
  const int64_t cost = std::clamp<int64_t>(code.steps.size(), 1, 4);
  plan->tiles_per_task = plan->tiling.tiles_per_task() / cost;
  plan->tasks = (plan->tiling.tiles() + plan->tiles_per_task - 1) / plan->tiles_per_task;
  plan->workers = std::clamp<int64_t>(plan->tasks, 1, num_threads());
  plan->scratch_bytes =
      plan->workers * std::max(plan->direct.scratch_bytes, plan->deferred.scratch_bytes);
  return plan;
}

void run_fused(const Call& call) {
  const auto& plan = call.prepared_as<FusedPlan>();
  const TileProgram* program = &plan.direct;
  for (const auto& [output, input] : plan.hazards) {
    if (call.out[output].data == call.in[input].data) program = &plan.deferred;
  }
  void* data[FusedCode::kMaxOperands];
  void** next = data;
  for (const Array& array : call.out) *next++ = array.data;
  for (const Array& array : call.in) *next++ = array.data;

  parallel_tasks(plan.tasks, plan.workers, [&](int64_t task, int worker) {
    char* scratch = reinterpret_cast<char*>(call.scratch) + worker * program->scratch_bytes;
    const int64_t begin = task * plan.tiles_per_task;
    const int64_t end = std::min(begin + plan.tiles_per_task, plan.tiling.tiles());
    plan.tiling.for_each(begin, end, data, [&](const Block* tile, int64_t rows, int64_t columns) {
      const bool full_width = columns == plan.tiling.columns();
      for (const Instruction& instruction : program->instructions) {
        Block blocks[4];
        Block* block = blocks;
        for (const Place& place : instruction.places) {
          char* at =
              place.operand == Place::kScratch ? scratch + place.offset : tile[place.operand].data;
          *block++ = {at, place.row_step, place.step};
        }
        const bool flat = instruction.flat && full_width;
        instruction.loop(blocks, flat ? 1 : rows, flat ? rows * columns : columns);
      }
    });
  });
}

// Bytes of a FlatProgram's buffers. One that needs more takes smaller tiles.
constexpr int64_t kFlatScratch = 32 << 10;

}  // namespace

struct FlatProgram::Code : TileProgram {
  int shrinking = 0;  // tiles have kTileSize >> shrinking elements
};

FlatProgram::FlatProgram(const FusedCode& code, std::span<const Array* const> operands,
                         int overwritten) {
  static constexpr int64_t kSize = kTileSize, kSteps[] = {1, 0};
  std::vector<Array> flat;
  for (const Array* a : operands)
    flat.push_back({nullptr, a->dtype, true, {&kSize, 1}, {kSteps + is_single(*a), 1}});
  std::vector<const Array*> arrays;
  for (const Array& a : flat) arrays.push_back(&a);
  const std::vector<Value> values = values_of(code, operands);
  const bool direct = overwritten < 0 || !is_hazard(code, values, overwritten, 0);
  Code made = {translate(code, Tiling(arrays), values, direct)};
  while (made.scratch_bytes >> made.shrinking > kFlatScratch) ++made.shrinking;
  code_ = std::make_unique<Code>(std::move(made));
}

FlatProgram::~FlatProgram() = default;

void FlatProgram::run(void* const* data, int64_t first, int64_t count, int64_t rows,
                      int64_t stride) const {
  if (count == stride) count *= std::exchange(rows, 1);
  if (count == 0) return;
  alignas(kAlignment) char scratch[kFlatScratch];
  const int64_t size = kTileSize >> code_->shrinking, height = std::max<int64_t>(size / count, 1);
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < count; column += size) {
      const int64_t at = first + row * stride + column, width = std::min(size, count - column);
      for (const Instruction& instruction : code_->instructions) {
        Block blocks[4];
        Block* block = blocks;
        for (const Place& p : instruction.places) {
          *block++ = p.operand == Place::kScratch
                         ? Block{scratch + (p.offset >> code_->shrinking), width * p.step, p.step}
                         : Block{static_cast<char*>(data[p.operand]) + at * p.step, stride * p.step,
                                 p.step};
        }
        instruction.loop(blocks, std::min(height, rows - row), width);
      }
    }
  }
}

static const Registration kernels([] {
  register_kernel("fused", DeviceType::CPU, {run_fused, prepare_fused});
});

}  // namespace mg::cpu

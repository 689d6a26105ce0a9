#include "cpu/simd/optimizer.h"

#include <vector>

#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

constexpr int kMaxOperands = 2 + UpdateRun::kMaxSlots;

// An element of an update costs several times an addition, so tasks are smaller than kTaskSize.
constexpr int64_t kUpdateTaskSize = 8 * kTileSize;

// Treats denormals as zero on this thread while it lives. The moments of a weight whose gradient
// stays zero decay into that range and stay there, where arithmetic can be 100 times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  FlushDenormals(const FlushDenormals&) = delete;
  ~FlushDenormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // FTZ and DAZ
  static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
  // arm64 processors handle denormals at full speed.
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif

  uint64_t saved_;
};

// One parameter's share of the inputs: param, grad, present, step, then the slots.
class Parameter {
 public:
  Parameter(const Call& call, const Optimizer& optimizer, int index)
      : in_(&call.in[2 + index * (4 + optimizer.slots)]), operands_(2 + optimizer.slots) {}

  static int count(const Call& call, const Optimizer& optimizer) {
    return (call.in.size() - 2) / (4 + optimizer.slots);
  }

  bool present() const { return !in_[2].defined || *in_[2].as<bool>(); }
  int64_t& step() const { return *in_[3].as<int64_t>(); }

  // In the order of UpdateRun::data, and null for a slot that is not needed.
  const Array* operand(int i) const {
    if (i < 2) return &in_[i];
    return i < operands_ && in_[2 + i].defined && in_[2 + i].numel() != 0 ? &in_[2 + i] : nullptr;
  }

 private:
  const Array* in_;
  int operands_;
};

// Part of one parameter: a range of elements if all its operands are dense, or else of tiles.
struct Piece {
  int parameter;
  int64_t begin, end;
  std::shared_ptr<const Tiling> tiling;
};

// Small parameters share a task, and large ones span several.
struct UpdatePlan : Prepared {
  std::vector<Piece> pieces;
  std::vector<size_t> task_starts;  // positions in `pieces`, and finally their count
};

std::shared_ptr<const Prepared> prepare_update(const Call& call, const Optimizer& optimizer) {
  auto plan = std::make_shared<UpdatePlan>();
  int64_t room = 0;  // elements that the last task can still take
  for (int index = 0; index < Parameter::count(call, optimizer); ++index) {
    const Parameter parameter(call, optimizer, index);
    SmallVector<const Array*, kMaxOperands> operands;
    bool dense = true;
    for (int i = 0; i < kMaxOperands; ++i) {
      if (!parameter.operand(i)) continue;
      operands.push_back(parameter.operand(i));
      dense &= operands.back()->is_contiguous();
    }
    const int64_t elements = operands[0]->numel();
    if (elements == 0) continue;

    const auto tiling = dense ? nullptr : std::make_shared<const Tiling>(operands);
    const int64_t units = dense ? elements : tiling->tiles(), unit_size = elements / units;
    const int64_t grain = kUpdateTaskSize / unit_size;
    for (int64_t begin = 0; begin < units; begin += grain) {
      if (room <= 0) {
        plan->task_starts.push_back(plan->pieces.size());
        room = kUpdateTaskSize;
      }
      plan->pieces.push_back({index, begin, std::min(begin + grain, units), tiling});
      room -= (plan->pieces.back().end - begin) * unit_size;
    }
  }
  plan->task_starts.push_back(plan->pieces.size());
  return plan;
}

// Sends every tile through dense buffers, which costs little next to how rare such layouts are.
void update_tiles(UpdateLoop loop, const UpdateSettings& settings, const Parameter& parameter,
                  const Piece& piece) {
  alignas(kAlignment) char buffers[kMaxOperands][kTileSize * sizeof(double)];
  const int64_t size = item_size(parameter.operand(0)->dtype);
  UpdateRun run = {};
  void* data[kMaxOperands] = {};
  int count = 0;
  for (int i = 0; i < kMaxOperands; ++i) {
    if (!parameter.operand(i)) continue;
    run.data[i] = buffers[count];
    data[count++] = parameter.operand(i)->data;
  }
  const auto update_tile = [&](const Block* blocks, int64_t rows, int64_t columns) {
    for (int i = 0; i < count; ++i) {
      copy_block(dense_block(buffers[i], size, columns), blocks[i], size, rows, columns);
    }
    run.count = rows * columns;
    loop(settings, &run, 1);
    for (int i = 0; i < count; ++i) {
      if (i != 1)
        copy_block(blocks[i], dense_block(buffers[i], size, columns), size, rows, columns);
    }
  };
  piece.tiling->for_each(piece.begin, piece.end, data, update_tile);
}

void update_pieces(const Call& call, const Optimizer& optimizer, UpdateSettings settings,
                   std::span<const Piece> pieces) {
  const FlushDenormals flush;
  UpdateRun runs[16];
  size_t count = 0;
  UpdateLoop loop = nullptr;
  const auto finish_runs = [&] {
    if (count != 0) loop(settings, runs, std::exchange(count, 0));
  };

  for (const Piece& piece : pieces) {
    const Parameter parameter(call, optimizer, piece.parameter);
    if (!parameter.present()) continue;
    const DType dtype = parameter.operand(0)->dtype;
    const UpdateLoop own_loop = optimizer.loops[dtype == DType::Float64];
    if (own_loop != loop || parameter.step() != settings.step || count == std::size(runs)) {
      finish_runs();
      loop = own_loop;
      settings.step = parameter.step();
    }
    if (piece.tiling) {
      update_tiles(loop, settings, parameter, piece);
      continue;
    }
    UpdateRun& run = runs[count++];
    run.count = piece.end - piece.begin;
    for (int i = 0; i < kMaxOperands; ++i) {
      const Array* array = parameter.operand(i);
      run.data[i] = array ? array->as<char>() + piece.begin * item_size(dtype) : nullptr;
    }
  }
  finish_runs();
}

void run_update(const Call& call, const Optimizer& optimizer) {
  const Array& vector = call.in[1];
  // weight_decay, maximize, then the optimizer's own
  double values[update_rules::kMaxSettings] = {};
  for (int64_t i = 0; i < std::min<int64_t>(vector.shape[0], std::size(values)); ++i) {
    values[i] = vector.as<double>()[i * vector.strides[0]];
  }
  const UpdateSettings settings = {*call.in[0].as<double>(), values[0], values[1] != 0, values + 2,
                                   0};

  if (!optimizer.counts_only_with_momentum || settings.own[0] != 0) {
    for (int index = 0, count = Parameter::count(call, optimizer); index < count; ++index) {
      const Parameter parameter(call, optimizer, index);
      if (parameter.present()) parameter.step() = uint64_t(parameter.step()) + 1;
    }
  }
  const auto& plan = call.prepared_as<UpdatePlan>();
  parallel_tasks(plan.task_starts.size() - 1, num_threads(), [&](int64_t task, int) {
    const Piece* pieces = plan.pieces.data();
    update_pieces(call, optimizer, settings,
                  {pieces + plan.task_starts[task], pieces + plan.task_starts[task + 1]});
  });
}

const Optimizer& optimizer_of(const Call& call) { return *static_cast<const Optimizer*>(call.row); }

}  // namespace

static const Registration kernels([] {
  for (const Optimizer& optimizer : optimizer_table().optimizers) {
    register_kernel(
        optimizer.name, DeviceType::CPU,
        {.run = [](const Call& call) { run_update(call, optimizer_of(call)); },
         .prepare = [](const Call& call) { return prepare_update(call, optimizer_of(call)); },
         .row = &optimizer});
  }
});

}  // namespace mg::cpu

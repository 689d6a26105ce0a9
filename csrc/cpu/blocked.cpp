#include "core/blocked.h"

#include <numeric>

#include "cpu/blocked.h"
#include "cpu/blocking.h"

namespace mg::cpu {
namespace {

using Operand = BlockedCode::Operand;
using Step = BlockedCode::Step;

// Outputs that are sums have a part for each of so many spans of blocks, whatever the threads.
constexpr int64_t kSummedSpans = 8;

Array array_of(const Operand& a) {
  return {nullptr, a.dtype, a.place >= 0, a.layout.sizes(), a.layout.strides};
}

// Dense, with its dimensions in the same order.
Operand dense_like(const Operand& a, int place, DType dtype) {
  Ints order(a.layout.rank(), 0);
  std::iota(order.begin(), order.end(), 0);
  std::reverse(order.begin(), order.end());
  const auto stride = [&](int64_t d) { return a.layout.strides[d]; };
  if (a.layout.is_injective() && !a.layout.is_contiguous())
    std::ranges::stable_sort(order, {}, stride);
  return {place, dtype, {a.layout.shape, dense_strides(a.layout.shape, order)}, a.axis};
}

Step copying(const Operand& to, const Operand& from) {
  return {&find_op("cast"), {}, 1, {from, to}};
}

// The steps, prepared for blocks of one length.
struct Program {
  struct Address {
    int place;                // -1 for the worker's scratch
    int64_t offset, advance;  // in bytes; the latter for each index along the cut
  };
  struct Instruction {
    Step step;
    Kernel kernel;
    std::shared_ptr<const Prepared> prepared;
    SmallVector<Array, 8> arrays;
    SmallVector<Address, 8> addresses;
  };
  std::vector<Instruction> instructions;
  int64_t temporary_bytes = 0, scratch_bytes = 0;
};

struct Plan : Prepared {
  // An output whose blocks are summed. Each span has a part at `offset` in the shared scratch.
  struct Sum {
    int place;
    DType dtype;
    int64_t count, offset;
  };

  Plan(const BlockedCode& code, int places);
  Program translate(int64_t length);

  std::vector<Step> steps;
  int places, temporaries;  // the latter is the number after the last
  // Spans are as even as they can be.
  int64_t first_block(int64_t span) const { return span * blocks.count / spans; }

  Split blocks;
  int64_t spans;
  Program programs[2];  // for whole blocks, and for the last
  std::vector<Sum> sums;
  int workers;
  int64_t shared_bytes = 0, worker_bytes;
};

Plan::Plan(const BlockedCode& code, int places)
    : steps(code.steps), places(places), temporaries(places) {
  blocks = {code.length, code.block, ceil_div(code.length, code.block)};
  for (const Step& step : code.steps) {
    for (const Operand& a : step.operands) temporaries = std::max(temporaries, a.place + 1);
  }
  const auto has_sums = [](const Step& step) {
    return std::ranges::count(step.operands, Cut::kSummed, &Operand::axis) > 0;
  };
  spans = std::min(blocks.count, std::ranges::any_of(steps, has_sums) ? kSummedSpans : 1 << 10);
  for (const Step& step : steps) {
    for (const Operand& a : step.operands) {
      if (a.axis != Cut::kSummed) continue;
      const int64_t count = a.layout.extent(), bytes = spans * count * item_size(widened(a.dtype));
      sums.push_back({a.place, a.dtype, count, reserve<char>(shared_bytes, bytes)});
    }
  }
  programs[0] = translate(blocks.size);
  if (blocks.total % blocks.size) programs[1] = translate(blocks.total % blocks.size);
  // With too few blocks for the threads, each kernel shares out its own work.
  workers = spans < num_threads() ? 1 : num_threads();
  worker_bytes = std::max(programs[0].scratch_bytes, programs[1].scratch_bytes);
  scratch_bytes = shared_bytes + workers * worker_bytes;
}

Program Plan::translate(int64_t length) {
  std::vector<size_t> last_use(temporaries);
  for (size_t s = 0; s < steps.size(); ++s) {
    for (const Operand& a : steps[s].operands) {
      if (a.place >= 0) last_use[a.place] = s;
    }
  }
  // The room that was used last is taken first, since it is in the cache.
  struct Room {
    int64_t offset = 0, bytes = -1;
  };
  std::vector<Room> held(temporaries), unused;
  Program program;
  const auto take = [&](int64_t bytes) {
    const auto fits = [&](Room room) { return room.bytes >= bytes && room.bytes <= 2 * bytes; };
    const auto found = std::find_if(unused.rbegin(), unused.rend(), fits);
    // One more line keeps equal rooms out of each other's sets.
    if (found == unused.rend())
      return Room{reserve<char>(program.temporary_bytes, bytes + 1), bytes};
    const Room room = *found;
    unused.erase(std::next(found).base());
    return room;
  };

  int64_t kernel_bytes = 0;
  program.instructions.reserve(steps.size());  // the arrays point into them
  for (const Step& step : steps) {
    Program::Instruction& made = program.instructions.emplace_back();
    made.step = step;
    for (Operand& a : made.step.operands) {
      if (a.axis == Cut::kSummed) a.dtype = widened(a.dtype);
      const int64_t item = item_size(a.dtype), stride = a.axis < 0 ? 0 : a.layout.strides[a.axis];
      const bool is_temporary = a.place >= places || a.axis == Cut::kSummed;
      if (a.axis >= 0) a.layout.shape[a.axis] = length;
      if (const int64_t period = stride * blocks.total; is_temporary && period > 0) {
        const auto shrunk = [&](int64_t n) { return n / period * stride * length + n % period; };
        for (int64_t& other : a.layout.strides) other = shrunk(other);
        a.layout.offset = shrunk(a.layout.offset);
      }
      if (is_temporary && held[a.place].bytes < 0) held[a.place] = take(a.layout.extent() * item);
      made.arrays.push_back(array_of(a));
      made.addresses.push_back(
          is_temporary ? Program::Address{-1, held[a.place].offset + a.layout.offset * item, 0}
                       : Program::Address{a.place, a.layout.offset * item, stride * item});
    }
    for (const Operand& a : step.operands) {
      if (a.place >= 0 && held[a.place].bytes >= 0 && &steps[last_use[a.place]] == &step)
        unused.push_back(std::exchange(held[a.place], {}));
    }
    const std::span<const Array> arrays = made.arrays;
    Call call{arrays.first(step.inputs), arrays.subspan(step.inputs), made.step.attrs};
    made.kernel = kernel_of(*step.op, call);
    call.row = made.kernel.row;
    if (made.kernel.prepare) made.prepared = made.kernel.prepare(call);
    if (made.prepared) kernel_bytes = std::max<int64_t>(kernel_bytes, made.prepared->scratch_bytes);
  }
  program.scratch_bytes = program.temporary_bytes + round_up(kernel_bytes, kAlignment);
  return program;
}

void run_block(const Plan& p, const Call& call, int64_t span, int64_t block, std::byte* scratch) {
  const Program& program = p.programs[p.blocks.length(block) < p.blocks.size];
  const Plan::Sum* sum = p.sums.data();
  for (const Program::Instruction& next : program.instructions) {
    SmallVector<Array, 32> arrays(std::span<const Array>(next.arrays));
    for (size_t i = 0; i < arrays.size(); ++i) {
      const auto [place, offset, advance] = next.addresses[i];
      if (!arrays[i].defined) continue;
      void* const start = place < 0                ? scratch
                          : place < call.in.size() ? call.in[place].data
                                                   : call.out[place - call.in.size()].data;
      arrays[i].data = static_cast<char*>(start) + offset + advance * p.blocks.begin(block);
    }
    const std::span<const Array> all = arrays;
    next.kernel.run({all.first(next.step.inputs),
                     all.subspan(next.step.inputs),
                     next.step.attrs,
                     next.prepared.get(),
                     scratch + program.temporary_bytes,
                     {},
                     next.kernel.row});
    for (size_t i = next.step.inputs; i < all.size(); ++i) {
      if (next.step.operands[i].axis != Cut::kSummed) continue;
      dispatch_floating(widened(sum->dtype), [&]<class T>() {
        T* const part = reinterpret_cast<T*>(call.scratch + sum->offset) + span * sum->count;
        const bool adds = block > p.first_block(span);
        copy_block(BlockCopy<T>{part, all[i].as<T>(), {}, {}, {sum->count, 1, 1}, adds});
      });
      ++sum;
    }
  }
}

void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  parallel_tasks(p.spans, p.workers, [&](int64_t span, int worker) {
    for (int64_t block = p.first_block(span); block < p.first_block(span + 1); ++block)
      run_block(p, call, span, block, call.scratch + p.shared_bytes + worker * p.worker_bytes);
  });
  for (const Plan::Sum& sum : p.sums) {
    dispatch_floating(widened(sum.dtype), [&]<class T>() {
      T* const parts = reinterpret_cast<T*>(call.scratch + sum.offset);
      const Array result = {
          call.out[sum.place - call.in.size()].data, sum.dtype, true, {&sum.count, 1}};
      add_shares(result, parts, parts + sum.count, p.spans - 1);
    });
  }
}

std::shared_ptr<const Prepared> prepare(const Call& call) {
  return std::make_shared<Plan>(call.attrs.payload_as<BlockedCode>(),
                                call.in.size() + call.out.size());
}

// Blocks of a large operand must have runs that the prefetchers can follow.
int64_t least_block(const Array& a, int axis) {
  constexpr int64_t kRunBytes = 512;
  const int64_t item = item_size(a.dtype), bytes = a.strides[axis] * item;
  return bytes == 0 || a.numel() * item < BlockedCode::kBlockBytes ? 1 : ceil_div(kRunBytes, bytes);
}

// The cut with the smallest blocks, or else one block of everything.
Cut choose_cut(const Op& op, const Call& call, std::span<const Array> arrays, BlockedCode& code) {
  Cut best{SmallVector<int, 8>(arrays.size(), Cut::kWhole)};
  for (const Cut& cut : cuts_of(op, call)) {
    BlockedCode tried;
    int64_t bytes = 0, least = 1;
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (cut.axes[i] < 0) continue;
      tried.length = arrays[i].shape[cut.axes[i]];
      bytes += arrays[i].numel() / tried.length * item_size(widened(arrays[i].dtype));
      least = std::max(least, least_block(arrays[i], cut.axes[i]));
    }
    tried.choose_block(bytes, least, cut.multiple);
    if (1.0 * tried.block / tried.length >= 1.0 * code.block / code.length) continue;
    best = cut, code.length = tried.length, code.block = tried.block;
    if (tried.block * bytes <= 2 * BlockedCode::kBlockBytes) break;  // outer axes come first
  }
  return best;
}

std::shared_ptr<const Prepared> prepare_widening(const Call& call) {
  const Op& op = *static_cast<const Op*>(call.row);
  SmallVector<Array, 8> arrays(call.in);
  arrays.append(call.out);
  BlockedCode code;
  const Cut cut = choose_cut(op, call, arrays, code);
  Step wide = {&op, call.attrs, call.in.size(), {}};
  std::vector<Step> roundings;
  for (int i = 0; i < arrays.size(); ++i) {
    const Array& a = arrays[i];
    const Operand own = {
        a.defined ? i : -1, a.dtype, {to_dims(a.shape), Ints(a.strides)}, cut.axes[i]};
    // Kernels write only dense results, which a block need not be.
    if (!is_half(a.dtype) && (i < wide.inputs || own.axis <= 0)) {
      wide.operands.push_back(own);
      continue;
    }
    const Operand& copy =
        wide.operands.emplace_back(dense_like(own, arrays.size() + i, widened(a.dtype)));
    i < wide.inputs ? code.steps.push_back(copying(copy, own))
                    : roundings.push_back(copying(own, copy));
  }
  code.steps.push_back(std::move(wide));
  code.steps.insert(code.steps.end(), roundings.begin(), roundings.end());
  return std::make_shared<Plan>(code, arrays.size());
}

}  // namespace

void register_widening(std::string_view op, Kernel kernel) {
  kernel.dtypes = kAllDTypes;
  register_kernel(op, DeviceType::CPU, kernel, {run, prepare_widening, kAllDTypes, &find_op(op)});
}

static const Registration kernels([] {
  register_kernel("blocked", DeviceType::CPU, {run, prepare});
});

}  // namespace mg::cpu

#include <bit>
#include <cstdlib>

#include "tests/emulator/emulator.h"
#include "tests/emulator/fiber.h"

// Runs the threads of a block as fibers. A thread runs until it must wait, and a warp until all of
// its threads must, so that a missing barrier gives a wrong answer in one of the two orders.
namespace mg::emulator {

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
void* shared_memory;
constinit thread_local const Kernel* running_kernel = nullptr;

namespace {

constexpr size_t kStackBytes = 256 << 10;

struct Fiber {
  Context context;
  Fiber* next_idle;
};

struct Thread {
  Fiber* fiber;  // null until it starts
  uint3 index;
  // Its part in a meeting of the warp.
  Meeting kind;
  unsigned mask;
  int source;
  uint64_t value, result;
};

// Sets of lanes.
struct Warp {
  unsigned all, ready, meeting, at_barrier;
};

const std::function<void()>* body;
Thread threads[kMaxThreads];
Warp warps[kMaxThreads / warpSize];
int warp_count, current;
bool reversed;

Votes arriving, last_votes;
int barrier_line;

Context host;
Fiber* idle_fibers;

int lowest(unsigned lanes) { return std::countr_zero(lanes); }

// Once no thread can run, all that remain must be at the barrier.
bool open_barrier() {
  for (int w = 0; w < warp_count; ++w) {
    Warp& warp = warps[w];
    if (warp.meeting) {
      const int waiter = w * warpSize + lowest(warp.meeting);
      const unsigned named = threads[waiter].mask;
      threadIdx = threads[waiter].index;
      die("deadlock: not all of lanes %08x reach the same warp operation with the same mask; %08x "
          "are at __syncthreads, and %08x have returned",
          named, named & warp.at_barrier, named & ~warp.at_barrier & ~warp.meeting);
    }
    warp.ready = warp.at_barrier, warp.at_barrier = 0;
  }
  last_votes = arriving, arriving = {};
  return last_votes.all > 0;
}

// Makes the next thread current, looking from warp `w` on. False if the block has ended.
bool advance(int w) {
  while (warps[w].ready == 0) {
    w += reversed ? -1 : 1;
    if (w >= 0 && w < warp_count) continue;
    if (!open_barrier()) return false;
    w = reversed ? warp_count - 1 : 0;
  }
  unsigned& ready = warps[w].ready;
  const int lane = reversed ? 31 - std::countl_zero(ready) : lowest(ready);
  ready &= ~(1u << lane);
  current = w * warpSize + lane;
  threadIdx = threads[current].index;
  return true;
}

// A thread that returns leaves its fiber to the next one, unless that has its own.
[[noreturn]] void run_fiber() {
  for (;;) {
    (*body)();
    Fiber* const self = threads[current].fiber;
    threads[current].fiber = nullptr;
    const bool more = advance(current / warpSize);
    if (more && !threads[current].fiber) {
      threads[current].fiber = self;
      continue;
    }
    self->next_idle = idle_fibers, idle_fibers = self;
    switch_context(self->context, more ? threads[current].fiber->context : host);
  }
}

Fiber* take_fiber() {
  if (Fiber* const fiber = idle_fibers) return idle_fibers = fiber->next_idle, fiber;
  static size_t made = 0;
  const size_t stagger = made++ % 64 * 192;  // or all the stacks would share a few cache sets
  Fiber* const fiber = new Fiber;
  prepare(fiber->context, map_guarded(kStackBytes), kStackBytes - stagger, run_fiber);
  return fiber;
}

void resume_current(Context& from) {
  Fiber*& fiber = threads[current].fiber;
  if (!fiber) fiber = take_fiber();
  if (&fiber->context != &from) switch_context(from, fiber->context);
}

void wait() {
  Context& self = threads[current].fiber->context;
  advance(current / warpSize);
  resume_current(self);
}

// False if a lane is still in another meeting.
bool conclude_meeting(Thread* lanes, Meeting kind, unsigned mask) {
  const auto lanes_holding = [&](uint64_t value) {
    unsigned found = 0;
    for (int i = 0; i < warpSize; ++i) found |= unsigned{lanes[i].value == value} << i;
    return found & mask;
  };
  const unsigned ballot = kind == Meeting::kBallot ? lanes_holding(1) : 0;
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    Thread& lane = lanes[lowest(rest)];
    if (lane.kind != kind || lane.mask != mask) return false;
    lane.result = kind == Meeting::kShuffle ? lanes[lane.source].value
                  : kind == Meeting::kMatch ? lanes_holding(lane.value)
                                            : ballot;
  }
  return true;
}

uint3 unflatten(size_t i, dim3 size) {
  return make_uint3(i % size.x, i / size.x % size.y, i / size.x / size.y);
}

bool is_order_reversed() {
  const char* const order = std::getenv("MINIGRAD_EMULATOR_ORDER");
  if (!order || !*order || strcmp(order, "forward") == 0) return false;
  if (strcmp(order, "reverse") != 0)
    die("MINIGRAD_EMULATOR_ORDER: expected forward or reverse, got '%s'", order);
  return true;
}

}  // namespace

Votes meet_block(bool vote, int line) {
  if (arriving.all++ == 0) barrier_line = line;
  if (line != barrier_line)
    die("divergent barrier: threads wait at lines %d and %d", barrier_line, line);
  arriving.yes += vote;
  warps[current / warpSize].at_barrier |= 1u << current % warpSize;
  wait();
  return last_votes;
}

uint64_t meet_warp(Meeting kind, unsigned mask, uint64_t value, int source) {
  Thread& self = threads[current];
  Warp& warp = warps[current / warpSize];
  const int lane = current % warpSize;
  mask &= warp.all;
  if (!(mask >> lane & 1)) die("a warp operation's mask %08x leaves out its own lane", mask);
  if (kind == Meeting::kShuffle && !(mask >> source & 1))
    die("a shuffle reads lane %d, which is not among the lanes %08x that take part", source, mask);
  self.kind = kind, self.mask = mask, self.value = value, self.source = source;
  warp.meeting |= 1u << lane;
  if ((warp.meeting & mask) == mask && conclude_meeting(&self - lane, kind, mask))
    warp.meeting &= ~mask, warp.ready |= mask;
  wait();
  return self.result;
}

void run_grid(const Kernel& kernel) {
  static const bool order = is_order_reversed();
  reversed = order, running_kernel = &kernel, body = &kernel.body;
  gridDim = kernel.blocks, blockDim = kernel.threads;
  const int count = blockDim.x * blockDim.y * blockDim.z;
  warp_count = (count + warpSize - 1) / warpSize;
  for (int i = 0; i < count; ++i) threads[i].index = unflatten(i, blockDim);
  for (int w = 0; w < warp_count; ++w) warps[w].all = ~0u >> max(0, (w + 1) * warpSize - count);

  // Shared memory ends as near its guard page as its alignment allows.
  constexpr size_t kMargin = 256, kRoom = 64 << 10;
  static char* const end = map_guarded(kRoom) + kRoom;
  char* const begin = end - (kernel.shared_bytes + 15) / 16 * 16;
  char* const padding = begin + kernel.shared_bytes;
  shared_memory = begin;

  const size_t blocks = size_t{gridDim.x} * gridDim.y * gridDim.z;
  for (size_t i = 0; i < blocks; ++i) {
    blockIdx = unflatten(reversed ? blocks - 1 - i : i, gridDim);
    poison(begin - kMargin, end - begin + kMargin);
    for (int w = 0; w < warp_count; ++w) warps[w].ready = warps[w].all;
    advance(reversed ? warp_count - 1 : 0);
    resume_current(host);
    if (!is_poison(begin - kMargin, kMargin) || !is_poison(padding, end - padding))
      die("a write outside the block's %zu bytes of shared memory", kernel.shared_bytes);
  }
  running_kernel = nullptr;
}

}  // namespace mg::emulator

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <vector>

#include "tests/emulator/emulator.h"

// Every allocation has pages of its own in one reserved range, whose other pages fault. It ends as
// near its last page's end as its alignment allows, and poison fills the rest.
namespace mg::emulator {
namespace {

constexpr size_t kAlignment = 256;
// Addresses are reused only after this many bytes, so that freed memory goes on faulting.
constexpr size_t kArenaBytes = size_t{64} << 30;
// The arena's first bytes are never allocated. Pageable pointers are moved into the middle of them.
constexpr size_t kTrapBytes = size_t{1} << 30;
constexpr size_t kGuardBytes = 64 << 10;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* reserve(void* address, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* const pages = mmap(address, bytes, PROT_NONE, flags, -1, 0);
  if (pages == MAP_FAILED) die("mmap of %zu bytes failed", bytes);
  return static_cast<char*>(pages);
}

char* arena() {
  static char* const begin = reserve(nullptr, kArenaBytes);
  return begin;
}

bool in_arena(const void* address) { return uintptr_t(address) - uintptr_t(arena()) < kArenaBytes; }

struct Allocation {
  char *pages, *data;
  size_t mapped_bytes, bytes;
  int owner;
};

// By the end of their pages. Never destroyed, since static objects may free memory.
auto& allocations = *new std::map<const void*, Allocation>;
auto& bytes_used = *new std::map<int, size_t>;

const Allocation* find(const void* address) {
  const auto next = allocations.upper_bound(address);
  return next != allocations.end() && next->second.pages <= address ? &next->second : nullptr;
}

// A protection key for each device, or none. They cost no system call, and act on one thread.
const std::vector<int>& keys() {
  static const auto& all = *[] {
    auto* const found = new std::vector<int>;
    for (int i = 0; setting("MINIGRAD_EMULATOR_KEYS", 1) && i < device_count(); ++i) {
      found->push_back(pkey_alloc(0, PKEY_DISABLE_ACCESS));
      if (found->back() < 0) return found->clear(), found;
    }
    return found;
  }();
  return all;
}

// Opens or closes the memory of every device but `except`.
void set_open(bool open, int except = kPinned) {
  for (int device = 0; device < keys().size(); ++device) {
    if (device != except) pkey_set(keys()[device], open ? 0 : PKEY_DISABLE_ACCESS);
  }
  if (!keys().empty()) return;
  for (const auto& [end, a] : allocations) {
    if (a.owner != kPinned && a.owner != except)
      mprotect(a.pages, a.mapped_bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
}

char* find_room(size_t bytes) {
  static char* cursor = arena() + kTrapBytes;
  for (int laps = 0; laps < 2;) {
    const auto next = allocations.upper_bound(cursor);
    const bool is_last = next == allocations.end();
    const char* const limit = is_last ? arena() + kArenaBytes : next->second.pages;
    if (limit - cursor >= ptrdiff_t(bytes + 2 * kGuardBytes)) {
      cursor += kGuardBytes + bytes;
      return cursor - bytes;
    }
    cursor = is_last ? arena() + kTrapBytes : next->second.pages + next->second.mapped_bytes;
    laps += is_last;
  }
  throw cudaErrorMemoryAllocation;
}

void* allocate(size_t bytes, int owner) {
  refuse_under_capture();
  if (bytes == 0) return nullptr;
  require(bytes <= memory_limit() - bytes_used[owner], cudaErrorMemoryAllocation);
  const size_t padded = round_up(bytes, kAlignment), mapped = round_up(padded, getpagesize());
  char* const pages = find_room(mapped);
  require(mprotect(pages, mapped, PROT_READ | PROT_WRITE) == 0, cudaErrorMemoryAllocation);
  poison(pages, mapped);
  if (owner != kPinned && keys().empty()) mprotect(pages, mapped, PROT_NONE);
  if (owner != kPinned && !keys().empty())
    pkey_mprotect(pages, mapped, PROT_READ | PROT_WRITE, keys()[owner]);
  bytes_used[owner] += bytes;
  char* const end = pages + mapped;
  allocations[end] = {pages, end - padded, mapped, bytes, owner};
  return end - padded;
}

void release(void* data) {
  refuse_under_capture();
  if (!data) return;
  const Allocation* const a = find(data);
  require(a && a->data == data && a->owner != kPinned, cudaErrorInvalidValue);
  finish_device(a->owner);
  bytes_used[a->owner] -= a->bytes;
  allocations.erase(reserve(a->pages, a->mapped_bytes) + a->mapped_bytes);
}

// NaN in every float type, and a huge index. The pattern is fixed to addresses.
constexpr uint64_t kPoison = 0x7FFD'7FFD'7FFD'7FFD;
char poison_at(const char* address) { return kPoison >> uintptr_t(address) % 2 * 8; }

}  // namespace

// Each step doubles the part that is done.
void poison(void* begin, size_t bytes) {
  char* const at = static_cast<char*>(begin);
  for (size_t i = 0; i < min(bytes, size_t{2}); ++i) at[i] = poison_at(at + i);
  for (size_t done = 2; done < bytes; done *= 2) memcpy(at + done, at, min(done, bytes - done));
}

bool is_poison(const void* begin, size_t bytes) {
  const char* const at = static_cast<const char*>(begin);
  for (size_t i = 0; i < min(bytes, size_t{2}); ++i) {
    if (at[i] != poison_at(at + i)) return false;
  }
  return bytes <= 2 || memcmp(at, at + 2, bytes - 2) == 0;
}

char* map_guarded(size_t bytes) {
  char* const pages = reserve(nullptr, bytes + 2 * kGuardBytes) + kGuardBytes;
  if (mprotect(pages, bytes, PROT_READ | PROT_WRITE) != 0) die("mprotect failed");
  return pages;
}

size_t memory_limit() {
  static const size_t limit = setting("MINIGRAD_EMULATOR_MEMORY", 1 << 30);
  return limit;
}

int owner_of(const void* address, size_t bytes) {
  if (!in_arena(address)) return kPageable;
  const Allocation* const a = find(address);
  require(a, cudaErrorInvalidValue);
  const size_t offset = static_cast<const char*>(address) - a->data;
  require(offset <= a->bytes && bytes <= a->bytes - offset, cudaErrorInvalidValue);
  return a->owner;
}

void* seen_by_device(const void* pointer) {
  if (!pointer || in_arena(pointer)) return const_cast<void*>(pointer);
  return arena() + kTrapBytes / 2 + uintptr_t(pointer) % kAlignment;
}

const char* describe_address(const void* address) {
  if (!in_arena(address)) return nullptr;
  if (address < arena() + kTrapBytes) return "pageable host memory";
  if (find(address)) return running_kernel ? "another device's memory" : "device memory";
  const char* const at = static_cast<const char*>(address);
  if (find(at - getpagesize())) return "memory past the end of an allocation";
  if (find(at + getpagesize())) return "memory before the start of an allocation";
  return "memory that was freed, or lies far outside any allocation";
}

void with_device_memory(const std::function<void()>& work) {
  set_open(true);
  work();
  for (const auto& [end, a] : allocations) {
    const size_t before = min(size_t(a.data - a.pages), kAlignment);
    if (!is_poison(a.data - before, before))
      die("a write before the start of an allocation of %zu bytes", a.bytes);
    if (!is_poison(a.data + a.bytes, -a.bytes % kAlignment))
      die("a write past the end of an allocation of %zu bytes", a.bytes);
  }
  set_open(false);
}

void with_memory_of(int device, const std::function<void()>& work) {
  set_open(false, device);
  work();
  set_open(true, device);
}

}  // namespace mg::emulator

using namespace mg::emulator;

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return api([&] { *data = allocate(bytes, current_device()), ++counters.mallocs; });
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  return api([&] { *data = allocate(bytes, kPinned); });
}

cudaError_t cudaFree(void* data) {
  return api([&] { release(data); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return api([&] {
    const Allocation* const a = find(address);
    *attributes = {};
    attributes->type = !a                    ? cudaMemoryTypeUnregistered
                       : a->owner == kPinned ? cudaMemoryTypeHost
                                             : cudaMemoryTypeDevice;
    attributes->device = a ? max(a->owner, 0) : cudaInvalidDeviceId;
    if (a) attributes->devicePointer = const_cast<void*>(address);
    if (!a || a->owner == kPinned) attributes->hostPointer = const_cast<void*>(address);
  });
}

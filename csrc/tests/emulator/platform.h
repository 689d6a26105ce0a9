#pragma once

// What nvcc gives device code, for the host compiler, as far as the back end and the tests use it.
// The overloads are CUDA's own, less the float atomics. A broken rule aborts with a message on
// stderr, which pytest shows with --capture=sys.
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <vector_functions.h>

#include <type_traits>

// Outside nvcc, CUDA's headers already define __global__, __device__ and __host__ away.
#undef __forceinline__
#undef __launch_bounds__
#undef __shared__  // see shared<T>()
#define __forceinline__ inline
#define __launch_bounds__(...)

// Kernels that are compiled at run time link against these.
#pragma GCC visibility push(default)
namespace mg::emulator {

// One thread runs at a time, in the whole process.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
extern void* shared_memory;

// Returns how many threads voted, and how many came. The line tells barriers apart.
struct Votes {
  int yes, all;
};
Votes meet_block(bool vote, int line);

enum class Meeting { kSync, kShuffle, kBallot, kMatch };
uint64_t meet_warp(Meeting kind, unsigned mask, uint64_t value = 0, int source = 0);

// Turns a pointer to pageable memory into one that faults.
void* seen_by_device(const void* pointer);

// Queues a kernel whose threads call `run` on a copy of the closure.
cudaError_t enqueue_closure(const void* kernel, void (*run)(const void*), const void* closure,
                            size_t closure_bytes, dim3 blocks, dim3 threads, size_t shared_bytes,
                            cudaStream_t stream);

}  // namespace mg::emulator

// Declared as a C library that has it would declare it.
extern "C" double erfinv(double y) noexcept;
#pragma GCC visibility pop

using mg::emulator::blockDim, mg::emulator::gridDim;
using mg::emulator::blockIdx, mg::emulator::threadIdx;
inline constexpr int warpSize = 32;

namespace mg::emulator {

inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

template <class T>
T meet_with(Meeting kind, unsigned mask, T value, int source) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return __builtin_bit_cast(T,
                            Bits(meet_warp(kind, mask, __builtin_bit_cast(Bits, value), source)));
}

// A lane keeps its value if the source is outside its group of `width`.
template <class T>
T shuffle(unsigned mask, T value, int source, int width) {
  const bool inside = (source & -width) == (lane() & -width);
  return meet_with(Meeting::kShuffle, mask, value, inside ? source : lane());
}

template <class T>
void hide_host_memory(T& argument) {
  if constexpr (std::is_pointer_v<T> && !std::is_function_v<std::remove_pointer_t<T>>)
    argument = static_cast<T>(seen_by_device(argument));
}

}  // namespace mg::emulator

namespace mg::cuda {

template <class... Parameters>
cudaError_t enqueue(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                    cudaStream_t stream, std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copy_constructible_v<Parameters> && ...));
  (emulator::hide_host_memory(arguments), ...);
  const auto closure = [=] { kernel(arguments...); };
  const auto run = [](const void* copy) { (*static_cast<decltype(closure)*>(copy))(); };
  return emulator::enqueue_closure(reinterpret_cast<const void*>(kernel), run, &closure,
                                   sizeof closure, blocks, threads, shared_bytes, stream);
}

template <class T>
T* shared() {
  return static_cast<T*>(emulator::shared_memory);
}

}  // namespace mg::cuda

inline void __syncthreads(int line = __builtin_LINE()) { mg::emulator::meet_block(false, line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return mg::emulator::meet_block(vote, line).yes;
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) != 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(!vote, line) == 0;
}
inline void __threadfence() {}

inline void __syncwarp(unsigned mask = ~0u) { meet_warp(mg::emulator::Meeting::kSync, mask); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return meet_warp(mg::emulator::Meeting::kBallot, mask, vote != 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

#define MINIGRAD_FOR_WORDS(X) X(int) X(unsigned) X(unsigned long long)
#define MINIGRAD_FOR_INTEGERS(X) MINIGRAD_FOR_WORDS(X) X(long long) X(long) X(unsigned long)

#define MINIGRAD_SHUFFLES(T)                                                                   \
  inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {             \
    using namespace mg::emulator;                                                              \
    return shuffle(mask, value, (lane() & -width) | (source & (width - 1)), width);            \
  }                                                                                            \
  inline T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {   \
    return mg::emulator::shuffle(mask, value, mg::emulator::lane() - distance % 32, width);    \
  }                                                                                            \
  inline T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) { \
    return mg::emulator::shuffle(mask, value, mg::emulator::lane() + distance % 32, width);    \
  }                                                                                            \
  inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {           \
    using namespace mg::emulator;                                                              \
    const int source = lane() ^ (flip & 31); /* which may be in an earlier group */            \
    return shuffle(mask, value, source, source < lane() ? warpSize : width);                   \
  }                                                                                            \
  inline unsigned __match_any_sync(unsigned mask, T value) {                                   \
    uint64_t bits = 0;                                                                         \
    memcpy(&bits, &value, sizeof value);                                                       \
    return meet_warp(mg::emulator::Meeting::kMatch, mask, bits);                               \
  }
MINIGRAD_FOR_INTEGERS(MINIGRAD_SHUFFLES)
MINIGRAD_SHUFFLES(float)
MINIGRAD_SHUFFLES(double)

#define MINIGRAD_EXTREMES(T)                       \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return b > a ? b : a; }
MINIGRAD_FOR_INTEGERS(MINIGRAD_EXTREMES)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

// Threads only take turns at barriers, so every update is atomic.
#define MINIGRAD_ATOMIC(T, name, result) \
  inline T name(T* address, T value) {   \
    const T old = *address;              \
    return *address = result, old;       \
  }
#define MINIGRAD_ATOMICS(T)                                              \
  MINIGRAD_ATOMIC(T, atomicAdd, old + 0ull + value)                      \
  MINIGRAD_ATOMIC(T, atomicExch, value)                                  \
  inline T atomicCAS(T* address, T expected, T value) {                  \
    return atomicExch(address, *address == expected ? value : *address); \
  }
MINIGRAD_FOR_WORDS(MINIGRAD_ATOMICS)

inline float erfinv(float y) { return erfinv(double{y}); }

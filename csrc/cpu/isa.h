#pragma once

// The files in cpu/simd/ are compiled once per instruction set, each time in a namespace of its
// own. Each offers a table of function pointers, and the rest of the back end calls through the
// table of the set chosen at start-up. The linker may keep any one copy of an inline function, so
// those files use no inline function or template from outside their namespace, std:: included.

namespace mg::cpu {

// Baseline is SSE2 on x86-64 and NEON on arm64.
enum class Isa { Baseline, Avx2, Avx512 };

// The best set that the processor has, or the one that MINIGRAD_CPU_ISA names. It never changes.
Isa active_isa();
// Whether that is AVX-512 with vdpbf16ps, which multiplies pairs of bfloat16 and adds to a float.
bool has_pair_products();

// The half of a table that is for float or for double.
template <class T, class Table>
const auto& loops_for(const Table& table) {
  if constexpr (sizeof(T) == 4) {
    return table.f32;
  } else {
    return table.f64;
  }
}

}  // namespace mg::cpu

// Declares `const Table& name()` in the namespace of each set, for a file in cpu/simd/ to define,
// and in mg::cpu, where it returns the table of the active set. Use it inside mg::cpu.
#if defined(MINIGRAD_ISA)
#define MINIGRAD_SIMD_TABLE(Table, name) \
  namespace MINIGRAD_ISA {               \
  const Table& name();                   \
  }
#elif defined(__x86_64__)
#define MINIGRAD_SIMD_TABLE(Table, name)                                        \
  namespace baseline {                                                          \
  const Table& name();                                                          \
  }                                                                             \
  namespace avx2 {                                                              \
  const Table& name();                                                          \
  }                                                                             \
  namespace avx512 {                                                            \
  const Table& name();                                                          \
  }                                                                             \
  inline const Table& name() {                                                  \
    static const Table& table = active_isa() == Isa::Avx512 ? avx512::name()    \
                                : active_isa() == Isa::Avx2 ? avx2::name()      \
                                                            : baseline::name(); \
    return table;                                                               \
  }
#else
#define MINIGRAD_SIMD_TABLE(Table, name) \
  namespace baseline {                   \
  const Table& name();                   \
  }                                      \
  using baseline::name;
#endif

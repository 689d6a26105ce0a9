#include "cpu/isa.h"

#include <cstdlib>

#include "core/error.h"
#include "cpu/backend.h"

namespace mg::cpu {
namespace {

Isa choose_isa() {
  const std::vector<std::string> names = supported_isas();
  const char* wanted = std::getenv("MINIGRAD_CPU_ISA");
  if (!wanted || !*wanted) return static_cast<Isa>(names.size() - 1);
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == wanted) return static_cast<Isa>(i);
  }
  if (std::string_view(wanted) == "baseline") return Isa::Baseline;  // also where it is "neon"
  fail<ErrorKind::Value>("MINIGRAD_CPU_ISA is '", wanted, "', but this processor supports only ",
                         names);
}

}  // namespace

bool has_pair_products() {
#if defined(__x86_64__)
  static const bool has = active_isa() == Isa::Avx512 && __builtin_cpu_supports("avx512bf16");
  return has;
#else
  return false;
#endif
}

// In the order of Isa. The features are those that CMakeLists.txt enables for each set, but for
// F16C, which every processor with AVX2 has.
std::vector<std::string> supported_isas() {
#if defined(__aarch64__)
  return {"neon"};
#else
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("bmi2");
    if (wide) return {"baseline", "avx2", "avx512"};
    return {"baseline", "avx2"};
  }
#endif
  return {"baseline"};
#endif
}

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

std::string active_isa_name() { return supported_isas()[static_cast<int>(active_isa())]; }

}  // namespace mg::cpu

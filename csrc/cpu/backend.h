#pragma once

#include <string>
#include <vector>

namespace mg::cpu {

// Registers the back end. Raises if MINIGRAD_CPU_ISA or
// MINIGRAD_NUM_THREADS has a value that this machine cannot honour.
void initialize();

// "baseline", "avx2" and "avx512" on x86-64, "neon" on arm64; the best comes last.
std::vector<std::string> supported_isas();
std::string active_isa_name();

}  // namespace mg::cpu

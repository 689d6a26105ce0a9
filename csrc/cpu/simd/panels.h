#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// C = A B + addend on one thread, where B is one panel of packed weights. As in a Product, an
// element of A and B may be a pair of bfloat16. Offsets and strides in A and C count bytes.
struct PanelProduct {
  int64_t rows, columns = 0;

  // A row of A is a few runs of equal length, as the window of a convolution is.
  const char* a;
  int64_t a_stride = 0;
  const int64_t* a_offsets = nullptr;  // if given, replaces a_stride
  int64_t length, runs = 1;
  const int64_t* run_offsets = nullptr;  // if there are several

  const float* b = nullptr;
  int64_t b_stride = 0;  // a whole number of vectors

  const float* addend = nullptr;  // a bias, or the sums so far
  int64_t addend_stride = 0;
  float ceiling = 0;  // unless it is 0, C is clamped from 0 to this

  char* c = nullptr;
  int64_t c_stride = 0;
  bool is_cached = false;  // or else it is fetched meanwhile
  bool rounds = false;     // to bfloat16; only for pairs

  // The weights that come next, which are fetched meanwhile.
  const float* ahead = nullptr;
  int64_t ahead_count = 0;
};

struct PanelTable {
  void (*multiply[2])(const PanelProduct&);  // floats, and pairs
};

MINIGRAD_SIMD_TABLE(PanelTable, panel_table)

}  // namespace mg::cpu

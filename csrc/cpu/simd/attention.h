#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// The scores of a block of queries, with a row per key. Queries lie in the lanes, so that a softmax
// needs no sum across them. Rows are `pitch` apart, and are read and written in whole vectors.
template <class T>
struct Scores {
  T* data;
  int64_t keys, queries, pitch;
  T scale;
  int64_t visible;  // the first query sees this many keys, and each later one sees one more
};

template <class T>
struct AttentionLoops {
  // Turns products of keys and queries into weights. A bias, if given, is laid out alike.
  void (*weigh)(const Scores<T>&, const T* bias);
  // Turns the gradient of the weights, laid out alike, into that of the products.
  void (*weigh_backward)(const Scores<T>&, T* grad);
};

struct AttentionTable {
  AttentionLoops<float> f32;
  AttentionLoops<double> f64;
};

MINIGRAD_SIMD_TABLE(AttentionTable, attention_table)

}  // namespace mg::cpu

#pragma once

#include <array>
#include <cstdint>

namespace mg {

// Philox4x32-10 (Salmon et al., 2011). Every device draws from this one function, by the logical
// index of an element, so that layouts, thread counts and modes draw alike.
constexpr std::array<uint32_t, 4> philox(uint64_t seed, uint64_t tick, uint64_t block) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  std::array<uint32_t, 4> words = {low(block), high(block), low(tick), high(tick)};
  uint32_t key0 = low(seed), key1 = high(seed);
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * words[0], b = uint64_t{0xCD9E8D57} * words[2];
    words = {high(b) ^ words[1] ^ key0, low(b), high(a) ^ words[3] ^ key1, low(a)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return words;
}

}  // namespace mg

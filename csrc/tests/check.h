#pragma once

#include <vector>

#include "core/error.h"

// The whole test framework: TEST(name) { CHECK(condition); }. See main.cpp for the runner.
namespace mg::testing {

struct Test {
  const char* name;
  void (*run)();
};

inline std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

// Whether `body` raises an Error of this kind whose message contains `text`.
template <class Body>
bool raises(ErrorKind kind, std::string_view text, Body&& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.kind == kind && std::string_view(error.what()).find(text) != text.npos;
  }
  return false;
}

}  // namespace mg::testing

#define TEST(name)                                                                            \
  static void name();                                                                         \
  static const bool name##_added = (mg::testing::all_tests().push_back({#name, name}), true); \
  static void name()

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : mg::fail(__FILE__, ":", __LINE__, ": failed: ", #__VA_ARGS__))

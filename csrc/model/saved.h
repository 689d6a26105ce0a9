#pragma once

#include <functional>
#include <map>

#include "model/json.h"
#include "program/explicit.h"

// The one loader of saved models, for C++ and for Python. docs/deploying.md specifies the file. All
// that is wrong with one raises a ValueError.
namespace mg {

struct SavedModel {
  static constexpr int kVersion = 2;

  int64_t version;
  std::string graph;                  // JSON
  std::map<int64_t, Tensor> tensors;  // by the number of their value, in the order of their memory
};

// `read` fills its argument with the next of the file's `size` bytes, or raises.
SavedModel read_model(const std::function<void(std::span<std::byte>)>& read, int64_t size);

struct RecordedModel {
  std::vector<std::pair<std::string, Tensor>> feeds;
  Tensors fetches;
};

// Checks each instruction by recording it anew, which runs no kernel and allocates no tensor. The
// weights go to `place`. `keep` gets each assertion, whose result nothing may use.
RecordedModel record_model(const SavedModel& model, ExplicitBuilder& builder, Device place,
                           const std::function<void(const Tensor&)>& keep);

// Calls body(instruction) on all of a graph's or a body's, at every level of nesting.
void for_each_instruction(Json& block, const std::function<void(Json&)>& body);

void migrate_from_version_1(Json& graph);
// Version 1 also stored these, which exist for speed. Saving such a model again decomposes them.
bool is_only_in_version_1(std::string_view op);

}  // namespace mg

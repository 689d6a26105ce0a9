#pragma once

#include "program/graph.h"

namespace mg {

// What a plan makes of weights alone. Each is made at the first run, and again once a weight has
// changed. Plans that need the same one share it, whatever their other sizes.
class PreparedWeights {
 public:
  // Takes the nodes that make the graph's prepared buffers out of it.
  explicit PreparedWeights(Graph& graph);
  ~PreparedWeights();

  const std::vector<int>& buffers() const { return buffers_; }
  // Appends their contents for a run with these inputs.
  void fetch(const Tensors& inputs, SmallVector<Ref<Storage>, 16>& contents) const;

 private:
  struct Recipe;
  std::vector<int> buffers_;
  std::vector<Recipe> recipes_;
};

}  // namespace mg

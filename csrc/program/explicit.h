#pragma once

#include <unordered_set>

#include "autograd/engine.h"
#include "program/builder.h"
#include "program/job.h"

namespace mg {

// Builds a static.Program. Sizes may be free and strides are unknown, so backward cannot run yet:
// it is recorded as one instruction, which the ordinary tape expands at each replay.
class ExplicitBuilder : public Builder {
 public:
  static constexpr int64_t kFetches = -1;  // the id of their event

  ExplicitBuilder() : Builder(false, false) {}

  Tensor lift(const Tensor& tensor) override;
  void record(const Op& op, const Inputs& inputs, const Attrs& attrs,
              const Tensors& outputs) override;

  // The parameters that were made while this program was open. Writing one before any gradient is
  // taken is meant as its initialization, but would be repeated at every run; so it is refused.
  Tensors new_parameters;

  // A size of -1 is free.
  Tensor add_feed(const std::string& name, Dims shape, DType dtype);
  // The variable or outside tensor of that name, or null.
  Tensor find(const std::string& name) const;
  std::string name_of(const Tensor& tensor);
  void set_name(const Tensor& tensor, const std::string& name);

  // A gradient is null if no target can depend on that input. Otherwise it has a `present` flag.
  Gradients differentiate(const Tensors& targets, const Tensors& seeds, const Tensors& inputs);
  // The outside tensors that require a gradient and that the target may depend on.
  Tensors parameters_behind(const Tensor& target);

  // Whether runs may give it other values: it comes from a feed, a parameter, or state that is
  // written.
  bool varies(const Tensor& variable) const;
  // Computes a variable now, once, which is how it can become a parameter.
  Tensor evaluate(const Tensor& variable);

  std::shared_ptr<ExplicitBuilder> clone(bool for_test) const;
  Job make_job(const Tensors& fetches) const;

 private:
  bool owns(const Tensor& proxy) const override;
  void check_unused(const std::string& name) const;
  std::vector<bool> differentiable_sources(const Tensors& targets);
  void check_no_history_is_carried(const Program& part) const;
  Job prune(const Tensors& fetches, bool with_updates, std::vector<bool>* kept = nullptr) const;

  std::unordered_map<std::string, int> named_;  // values, by every name that they have had
  std::unordered_set<int> differentiated_;      // the inputs that a gradient could flow to
  std::unordered_map<int, uint64_t> hooks_;     // by input that has a gradient: their fingerprint
  // A clone knows the variables that its ancestors had when it was made: (id, count).
  std::vector<std::pair<uint64_t, size_t>> ancestors_;
};

// Drops the updates, and turns dropout and batch normalization to their evaluation forms.
Program test_program(const Program& program);

}  // namespace mg

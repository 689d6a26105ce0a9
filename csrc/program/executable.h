#pragma once

#include <list>
#include <mutex>

#include "core/launch.h"
#include "program/plan.h"

namespace mg {

// Everything about the inputs of a run that a plan depends on.
struct Signature {
  Key key;
  bool overlaps = false;  // an input that the program writes shares addresses with another
};

// A finished program, with a bounded cache of its plans. Safe to use from several threads.
class Executable {
 public:
  explicit Executable(Program program);

  // With `only`, it describes just the inputs that are marked there.
  Signature signature(const Tensors& inputs, const Bindings& bindings,
                      const std::vector<bool>* only = nullptr) const;

  // The plan for these inputs, or null if they overlap: then only interpret() is right.
  std::shared_ptr<const Plan> plan(const Tensors& inputs, const Bindings& bindings,
                                   const Signature& signature) const;

  // Runs the instructions one by one, as eager code: results join the ordinary tape.
  void interpret(const Tensors& inputs, const Bindings& bindings, std::vector<Event>& events) const;

  size_t plan_count() const;

  const Program program;
  const std::vector<bool> written;  // by input

 private:
  mutable std::mutex mutex_;
  mutable int64_t configuration_ = 0;  // of the back end, when the plans were made
  mutable std::list<std::pair<Key, std::shared_ptr<const Plan>>> plans_;  // the latest first
};

// How to run a plan. The binding passes one that lets other Python threads run meanwhile.
using PlanRunner = void (*)(const Plan&, const Tensors& inputs, std::vector<Event>& events);

inline void run_plan(const Plan& plan, const Tensors& inputs, std::vector<Event>& events) {
  plan.run(inputs, events);
}

}  // namespace mg

#pragma once

#include <list>
#include <unordered_map>

#include "program/plan.h"

namespace mg {

// Everything about the inputs of a run that a plan depends on.
struct Signature {
  Key key;
  bool overlaps = false;  // an input that the program writes shares addresses with another
  // As the key has them, though another thread may have changed that since.
  SmallVector<bool, 64> steady;
  bool is_restless = false;
};

class History;

struct Planned {
  std::shared_ptr<const Plan> plan;        // null if only interpret() is right
  std::shared_ptr<const History> history;  // to attach after each run, if results have any
};

// A finished program, with a bounded cache of its plans. Safe to use from several threads.
class Executable {
 public:
  // `weights` marks the inputs that are the same tensors from run to run.
  explicit Executable(Program program, bool keeps_history = false, std::vector<bool> weights = {});

  // With `only`, it describes just the inputs that are marked there.
  Signature signature(const Tensors& inputs, const Bindings& bindings,
                      const std::vector<bool>* only = nullptr, bool with_layouts = true) const;

  // Inputs that overlap have no plan, and nor have those that were seen at most `patience` times.
  Planned plan(const Tensors& inputs, const Bindings& bindings, const Signature& signature,
               int patience = 0) const;

  // Runs the instructions one by one, as eager code: results join the ordinary tape.
  void interpret(const Tensors& inputs, const Bindings& bindings, std::vector<Event>& events) const;

  // Call it after each run, unless rounding must not depend on earlier ones. While the weights
  // change every few runs, plans prepare only those that one run repays.
  void watch_weights(const Tensors& inputs) const;

  size_t plan_count() const;

  const Program program;
  const std::vector<bool> written;  // by input

 private:
  struct Entry {
    size_t hash;
    Key key;
    Planned planned;
  };

  Planned make_plan(const Tensors& inputs, const Bindings& bindings,
                    const Signature& signature) const;

  const bool keeps_history_;
  const std::vector<bool> weights_;
  mutable std::atomic<uint64_t> weights_stamp_ = 0;
  mutable std::atomic<int> unrest_ = 0;
  mutable std::atomic<bool> is_restless_ = false;
  mutable std::mutex mutex_;
  mutable int64_t configuration_ = 0;  // of the back end, when the plans were made
  mutable std::list<Entry> plans_;     // the latest first
  mutable std::unordered_map<size_t, size_t> sightings_;  // by the hash of a key that has no plan
  mutable size_t recent_calls_ = 0;
};

// How to run a plan. The binding passes one that lets other Python threads run meanwhile.
using PlanRunner = void (*)(const Plan&, const Tensors& inputs, std::vector<Event>& events);

inline void run_plan(const Plan& plan, const Tensors& inputs, std::vector<Event>& events) {
  plan.run(inputs, events);
}

}  // namespace mg

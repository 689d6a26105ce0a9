#pragma once

#include <map>
#include <optional>
#include <unordered_set>

#include "core/free_sizes.h"
#include "core/gpu.h"
#include "ops/autocast.h"
#include "program/builder.h"
#include "program/executable.h"
#include "program/undo.h"

namespace mg {

// One trace of a compiled function: a program, and the conditions under which it may be replayed.
// With concrete sizes and strides, backward() runs while tracing and its operations are recorded. A
// trace that has free sizes knows no strides, and postpones it. Changes to .grad and requires_grad
// become events, which a run applies in order.
class Trace : public Builder {
 public:
  explicit Trace(bool has_free_sizes) : Builder(!has_free_sizes, true) {}

  // ---- While tracing ----
  Tensor lift(const Tensor& tensor) override;
  void record(const Op& op, const Inputs& inputs, const Attrs& attrs,
              const Tensors& outputs) override;
  void reading_grad(const Tensor& proxy) override;
  void assigned_grad(const Tensor& proxy) override;
  void reading_hooks(const Tensor& proxy) override;
  void postponing_backward(const Tensors& roots) override;
  // Before its first use, frees those sizes of a tensor for which `symbols` has a number, and not
  // -1.
  void free(const Tensor& outside, const Ints& symbols);
  // Says which of the outside tensors each call supplies, and which others the code has seen.
  // `weights` are those of either kind that are likely to be the same in the next call.
  void declare(const Tensors& arguments, const Tensors& fixed, const Tensors& weights);
  // After the last event, while the user's code can still be called; then finish().
  void settle();
  // A run that fails after the first `undone_from` instructions can be undone, if that is given.
  void finish(std::optional<size_t> undone_from);
  // Whether a history outlives the call.
  bool is_live() const { return is_live_; }

  FreeSizes free_sizes;

  // ---- Afterwards ----
  struct Bound {
    Tensors inputs;
    Bindings sizes;
    Signature signature;
  };
  // Takes the inputs of a call, unless a tensor differs from the traced one in a way that matters.
  bool bind(std::span<Tensor> arguments, Bound& call) const;
  // In the latest call that was bound, or before that in the traced one.
  Dim size_now(Dim size) const { return size.bind(latest_.empty() ? free_sizes.example : latest_); }

  // After a failure of an operation, or of the trace itself, nothing has happened.
  enum Outcome { kDone, kUndone, kUnfit };
  // Appends the events with an id of zero or more that the run reached, also if it then raises.
  // Free sizes are interpreted at the first `patience` sights of them.
  Outcome run(const Bound& call, std::vector<Event>& events, PlanRunner runner = run_plan,
              int patience = 0) const;
  // Where another trace of the same call does something else, or nothing.
  std::optional<std::string> difference(const Trace& other) const;

  const Program& recorded() const override { return executable_ ? executable_->program : program; }
  Origin origin(size_t input) const override { return origins_[input]; }
  size_t plan_count() const { return executable_->plan_count(); }
  // Whether a run changes anything that outlives it, the random state aside.
  bool changes_tensors() const;

 private:
  enum EventId { kSetGrad = -1, kSetRequiresGrad = -2, kClearRequiresGrad = -3 };

  void doubt_rule(const std::string& line, const std::string& reason) override;
  Tensor add(const Tensor& outside, Origin origin, const Dims* free_shape = nullptr);
  void check_unknown_sharing(const Op& op, const Inputs& inputs, const Tensors& outputs);
  void record_rules_behind(std::vector<Edge> edges, bool is_last);
  bool bind_sizes(Bound& call) const;
  void drop_overwritten_grads();
  void check_emitted_false_views() const;
  void find_cleared_grads();
  std::vector<Edge> find_live_history();
  void apply_events(std::vector<Event>& events) const;

  std::vector<bool> weights_;              // by input
  std::vector<Origin> origins_;            // by input
  std::unordered_map<int, int> input_of_;  // by value
  std::unordered_set<int> grad_settled_;   // by input: its .grad was read or assigned
  std::vector<int> without_grad_;          // inputs whose .grad was read, and was None
  std::vector<int> cleared_;               // inputs whose .grad is freed before a run
  std::map<int, uint64_t> hooks_;          // by input that backward reached: their fingerprint
  std::unordered_set<const TensorImpl*> captured_;
  int argument_count_ = 0;
  std::vector<Event> emitted_;  // with their proxies, until finish()
  // Without strides: the memory that reshape() or contiguous() may have copied or shared, and the
  // values that may be the very tensor that they were made from.
  std::unordered_set<const Storage*> maybe_copied_;
  std::unordered_set<int> maybe_same_;
  std::optional<Error> doubt_;

  std::shared_ptr<const Executable> executable_;
  std::vector<bool> guarded_;  // by input: all but the optimizers' own state
  Key expected_;
  mutable Bindings latest_;
  mutable Key accepted_;  // the full signature of the latest call that fitted
  bool grad_enabled_ = context().grad_enabled, inference_ = context().inference;
  decltype(autocast_state()) autocast_ = autocast_state();
  int gpu_ = current_gpu;
  DType default_float_ = default_float();
  bool is_live_ = false, changes_histories_ = false, has_postponed_ = false;
  // With free sizes the interpreter may fail at any of them, but a plan only where it is made.
  std::optional<Undo> undo_, undo_of_interpreter_;
};

}  // namespace mg

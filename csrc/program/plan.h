#pragma once

#include <mutex>

#include "core/launch.h"
#include "program/arena.h"
#include "program/capture.h"
#include "program/weights.h"

namespace mg {

// Changes with the settings of the back ends that plans depend on.
int64_t plan_configuration();
// For a cache of plans. Its holder may need Python, to find a library, so nobody keeps Python's
// lock while waiting.
std::unique_lock<std::mutex> locked(std::mutex& mutex);

// A flat list of prepared kernels. It owns no memory but its constants and prepared weights: an
// operand is an offset into a slot, and each run fills the slots with its inputs, fresh results and
// a borrowed arena. Only a plan that is captured as a CUDA graph keeps its arena. Any number of
// threads may run one plan at a time.
class Plan {
 public:
  // Runs the passes, as MINIGRAD_DEBUG says.
  explicit Plan(Graph graph);
  Plan(const Plan&) = delete;

  // Appends the events that the run reached, also if it then fails.
  void run(const Tensors& inputs, std::vector<Event>& events) const;

  size_t footprint() const { return footprint_; }  // roughly, in bytes

 private:
  struct Address {
    uint32_t slot;
    size_t offset;
  };
  struct Step {
    void (*run)(const Call&);
    const void* row;
    const GraphNode* node;
    std::shared_ptr<const Prepared> prepared;
    size_t first_operand;
    Device device;
  };
  using Storages = SmallVector<Ref<Storage>, 16>;

  void prepare_steps();
  void assign_slots();
  void choose_capture();
  void run_steps(std::span<std::byte* const> slots, const Step*& step, const Step* end) const;
  void deliver(const Tensors& inputs, const Storages& results, const GraphNode* failed,
               std::vector<Event>& events) const;

  Graph graph_;
  Arena arena_;
  std::vector<Step> steps_;
  std::vector<const GraphNode*> emits_;
  std::vector<Array> operands_;  // without their data
  std::vector<Address> addresses_;
  // The slots are the arenas, the inputs, then these buffers.
  std::vector<int> results_;
  std::unique_ptr<PreparedWeights> weights_;
  std::vector<int> constants_;
  std::vector<uint32_t> slot_of_;  // by buffer; 0 for one in an arena
  std::vector<bool> shared_;       // by buffer: several tensors that leave the run lie in it
  size_t tensor_count_ = 0, most_operands_ = 0, footprint_ = 0;
  bool poison_ = false;
  std::unique_ptr<Capture> capture_;
  std::span<const Step> captured_;
};

}  // namespace mg

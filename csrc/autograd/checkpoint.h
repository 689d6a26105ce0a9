#pragma once

#include <unordered_map>

#include "autograd/tape.h"

// Activation checkpoints. The code runs on the ordinary tape, which then drops what it has saved of
// the code's own tensors. When a pass needs one, the code runs again, and what it saves then takes
// their places, in order. Older tensors that the code changes, such as random states and running
// statistics, have their first values during that run, and their present ones after it.
namespace mg {

class Checkpoint;

// Stands in a node for a saved tensor.
struct Dropped : Counted {
  ~Dropped() override;
  Tensor fetch();

  Ref<Checkpoint> checkpoint;
  size_t position;  // among all that the code saves
  Dims shape;
  DType dtype;
  Tensor tensor;  // between the second run and the node's turn in the pass
};

class Checkpoint : public Counted {
 public:
  using Code = std::function<void()>;
  static void run(const Code& first, Code again);

  // What the code does, as apply() and the tape report it.
  void note_read(const Tensor& input);
  void note_write(const Tensor& target);
  void note_rebase(const Tensor& root);
  void note_saved(const Ref<Node>& node);

 private:
  friend Dropped;
  struct Save {
    Ref<Node> node;
    size_t index;
  };
  struct Read {
    Tensor tensor;
    uint64_t version;
    size_t writes = 0;
  };
  struct Write {
    static Write before(const Tensor& target);

    Tensor target, values;
    uint64_t version;
  };

  bool is_older(const Tensor& tensor) const { return tensor->storage->checkpoint < id_; }
  void watch(const Code& code, Checkpoint* outer);
  void drop(const Ref<Checkpoint>& self);
  void recompute();
  void run_again(Checkpoint& second) const;
  size_t writes_to(const Storage* storage) const;
  void take_saved(const Checkpoint& second);

  uint64_t id_ = 0;              // above that of every checkpoint before it
  Checkpoint* outer_ = nullptr;  // whose code has called this one's
  bool is_second_ = false;       // it watches the second run, and collects what that saves
  bool can_repeat_ = true;
  Code again_;
  std::vector<Save> saves_;  // during a run
  Tensors collected_;
  std::vector<const Op*> savers_;
  std::vector<Dropped*> dropped_;  // by position, while they live
  std::unordered_map<const Storage*, Read> reads_;
  std::vector<Write> writes_;  // with the values before each
};

}  // namespace mg

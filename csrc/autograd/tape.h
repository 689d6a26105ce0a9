#pragma once

#include <unordered_set>

#include "core/op.h"

// The tape. A tensor that requires a gradient is a leaf or the output of a Node. A view also keeps
// its base: a write gives the base a new history, and each view then derives its own from that.
namespace mg {

// Where the gradient of one input goes: to an output of a node, to a leaf, or nowhere.
struct Edge {
  Ref<Node> node = {};
  Tensor leaf = {};
  uint32_t index = 0;
  DType dtype = DType::Float32;
  Dims shape = {};

  explicit operator bool() const { return node || leaf; }
};

struct Dropped;
struct Rule;

// What few tensors and nodes have. See custom.h.
struct Hooks : Counted {
  struct Entry {
    std::shared_ptr<const Rule> rule;
    uint32_t output;  // of the node
  };
  std::vector<Entry> entries;

  // Of a node that was made while anomalies were detected.
  std::string line;
  bool gave_nan = false;
};

inline Hooks& made(Ref<Hooks>& hooks) { return *(hooks ? hooks : hooks = Ref<Hooks>::make()); }

// The first of some sequence numbers, above that of every node so far.
uint64_t reserve_sequences(size_t count);

struct Node : Counted {
  // Without its history, so that the tape has no cycles.
  struct Saved {
    Tensor tensor;
    uint64_t version;
    int slot;                   // an input's index, or -1 - index for an output
    Ref<Dropped> dropped = {};  // by a checkpoint; then there is no tensor

    bool is_stale() const { return tensor && tensor->storage->version != version; }
  };

  Node(const Op& op, const Attrs& attrs, uint64_t sequence = reserve_sequences(1));
  ~Node() override;

  const Op& op;
  const Attrs attrs;
  const uint64_t sequence;  // above that of every node that it depends on
  uint32_t output_count = 1;
  bool freed = false;  // backward has released the tensors that it saved
  SmallVector<Edge, 3> edges;
  SmallVector<Saved, 2> saved;
  Ref<Hooks> hooks;
};

inline bool requires_grad(const Tensor& tensor) {
  const auto own = [](const Tensor& t) { return t->wants_grad || t->node; };
  return tensor && (own(tensor) || (tensor->base && own(tensor->base)));
}
bool any_requires_grad(const Inputs& inputs);
void set_requires_grad(const Tensor& tensor, bool wanted);

// The tensor's current history.
Edge edge_of(const Tensor& tensor);

// What a view of this tensor has as its base.
inline const Tensor& base_for_view_of(const Tensor& tensor) {
  return tensor->base && tensor->base->storage == tensor->storage ? tensor->base : tensor;
}

// For apply(): after an operation, before a write, and after copy_().
void extend_tape(const Op& op, const Inputs& inputs, const Attrs& attrs, const Tensors& outputs);
void check_differentiable_write(const Tensor& target);
void rebase(const Op& copy, const Tensor& target, const Tensor& source, const Attrs& attrs);

// For an operation that makes its node itself.
void save(const Ref<Node>& node, const Tensor& tensor, int slot);
void set_history(const Tensor& tensor, Ref<Node> node, size_t index = 0);

// Makes a leaf of the tensor, in place.
void detach_(const Tensor& tensor);
extern Primitive forget_op;

// Gives the tensor a history that is freed, and that does not say where it led.
void spend_history(const Tensor& tensor);
extern const Op spend_op, spent_op;  // that call in a program, and the node that it leaves

// Every node that the edges lead to, inputs before their users.
std::vector<Node*> nodes_behind(std::span<const Edge> roots);
// Those of them from which backward() is bound to fail, since what it needs is freed or
// overwritten.
std::unordered_set<const Node*> spent_nodes(std::span<const Edge> roots);

}  // namespace mg

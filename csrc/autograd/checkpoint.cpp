#include "autograd/checkpoint.h"

#include "core/context.h"
#include "ops/ops.h"

namespace mg {
namespace {

std::atomic<uint64_t> last_checkpoint = 0;

// A checkpoint's own copies are no part of any code, nor of the tape.
class Unnoticed {
  const Scoped<Checkpoint*> outside_{context().checkpoint, nullptr};
  const Scoped<bool> no_grad_{context().grad_enabled, false};
};

}  // namespace

Dropped::~Dropped() { checkpoint->dropped_[position] = nullptr; }

Tensor Dropped::fetch() {
  if (!tensor) checkpoint->recompute();
  return tensor;
}

Checkpoint::Write Checkpoint::Write::before(const Tensor& target) {
  const Unnoticed unnoticed;
  return {alias(target), clone(target), target->storage->version};
}

void Checkpoint::run(const Code& first, Code again) {
  const auto self = Ref<Checkpoint>::make();
  self->again_ = std::move(again);
  self->watch(first, context().checkpoint);
  if (self->can_repeat_) self->drop(self);
  self->saves_.clear();
}

void Checkpoint::watch(const Code& code, Checkpoint* outer) {
  outer_ = outer;
  id_ = ++last_checkpoint;
  const Scoped inside(context().checkpoint, this);
  const Scoped marking(context().checkpoint_id, id_);
  code();
}

void Checkpoint::note_read(const Tensor& input) {
  if (!is_older(input)) return;
  if (const auto [read, is_new] = reads_.try_emplace(input->storage.get()); is_new)
    read->second = {alias(input), input->storage->version};
  if (outer_) outer_->note_read(input);
}

void Checkpoint::note_write(const Tensor& target) {
  if (!is_older(target)) return;
  note_read(target);
  ++reads_[target->storage.get()].writes;
  if (outer_) outer_->note_write(target);
  writes_.push_back(Write::before(target));
}

// A second run would change the history of that tensor once more. So everything is kept.
void Checkpoint::note_rebase(const Tensor& root) {
  if (is_older(root)) can_repeat_ = false;
  if (outer_) outer_->note_rebase(root);
}

void Checkpoint::note_saved(const Ref<Node>& node) {
  savers_.push_back(&node->op);
  if (is_second_) return collected_.push_back(node->saved.back().tensor);
  saves_.push_back({node, static_cast<size_t>(node->saved.size() - 1)});
}

// What is older lives on anyway. A stale tensor stays too, for the pass to report it.
void Checkpoint::drop(const Ref<Checkpoint>& self) {
  for (auto& [storage, read] : reads_) {
    if (read.writes) read.version = storage->version;
  }
  dropped_.resize(saves_.size());
  for (size_t position = 0; position < saves_.size(); ++position) {
    const auto& [node, index] = saves_[position];
    if (node->freed) continue;
    Node::Saved& saved = node->saved[index];
    const bool is_leaf = saved.slot >= 0 && node->edges[saved.slot].leaf;
    if (is_leaf || is_older(saved.tensor) || saved.is_stale()) continue;
    Dropped& dropped = *(saved.dropped = Ref<Dropped>::make());
    dropped.checkpoint = self;
    dropped.position = position;
    dropped.shape = saved.tensor->shape;
    dropped.dtype = saved.tensor->dtype;
    dropped_[position] = &dropped;
    saved.tensor = {};
  }
}

void Checkpoint::recompute() {
  if (context().recorder) {
    fail<ErrorKind::Trace>("a program cannot go backward through a checkpoint made outside it");
  }
  for (const auto& [storage, read] : reads_) {
    if (read.writes || storage->version == read.version) continue;
    fail("checkpoint: a ", read.tensor, " tensor that the function used has been modified by an ",
         "inplace operation since. Change a clone() of it instead, or go backward first");
  }
  Checkpoint second;
  run_again(second);
  // What only the first run writes, as an initialization does, has to stay written.
  const auto is_once = [&](const Write& write) {
    return second.writes_to(write.target->storage.get()) == 0;
  };
  if (std::ranges::none_of(writes_, is_once)) return take_saved(second);
  second.collected_.clear();
  const auto before = std::pair(reads_, writes_);
  for (const Write& write : writes_) {
    if (is_once(write)) reads_[write.target->storage.get()].writes = 0;
  }
  std::erase_if(writes_, is_once);
  try {
    recompute();
  } catch (...) {
    std::tie(reads_, writes_) = before;
    throw;
  }
}

void Checkpoint::run_again(Checkpoint& second) const {
  const Unnoticed unnoticed;
  std::vector<Write> present;
  for (const Write& write : writes_) present.push_back(Write::before(write.target));
  const auto undo = [](const std::vector<Write>& writes) {
    for (size_t i = writes.size(); i-- > 0;) {
      copy_(writes[i].target, writes[i].values);
      writes[i].target->storage->version = writes[i].version;
    }
  };
  std::exception_ptr error;
  try {
    undo(writes_);
    const Scoped on_tape(context().grad_enabled, true);
    const Scoped no_inference(context().inference, false);
    second.is_second_ = true;
    second.watch(again_, nullptr);
  } catch (...) {
    error = std::current_exception();
  }
  undo(second.writes_);
  undo(present);
  if (error) std::rethrow_exception(error);
}

size_t Checkpoint::writes_to(const Storage* storage) const {
  const auto read = reads_.find(storage);
  return read == reads_.end() ? 0 : read->second.writes;
}

void Checkpoint::take_saved(const Checkpoint& second) {
  const auto fits = [&](const Dropped* dropped) {
    if (!dropped) return true;
    const Tensor& tensor = second.collected_[dropped->position];
    return tensor->shape == dropped->shape && tensor->dtype == dropped->dtype;
  };
  const auto is_repeated = [&](const auto& read) {
    return !read.second.writes || read.second.writes == second.writes_to(read.first);
  };
  if (second.savers_ != savers_ || !std::ranges::all_of(dropped_, fits) ||
      !std::ranges::all_of(reads_, is_repeated)) {
    fail(
        "checkpoint: the function did other operations when backward() called it again. Keep "
        "train(), requires_grad and all else that it reads as they were until then");
  }
  for (Dropped* dropped : dropped_) {
    if (dropped) dropped->tensor = second.collected_[dropped->position];
  }
}

}  // namespace mg

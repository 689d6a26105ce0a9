#pragma once

#include <unordered_map>

#include "core/recorder.h"
#include "program/program.h"

namespace mg {

struct Rule;

// Records a Program. A tensor from outside becomes an input when it is first used.
class Builder : public Recorder {
 public:
  // The builder of a control-flow body has a parent, and takes its outside tensors through it.
  Builder(bool has_strides, Recorder* parent)
      : Recorder(has_strides, parent->has_devices), parent_(parent) {}
  Builder(bool has_strides, bool has_devices)
      : Recorder(has_strides, has_devices), parent_(nullptr) {}

  Tensor lift(const Tensor& tensor) override;
  void record(const Op& op, const Inputs& inputs, const Attrs& attrs,
              const Tensors& outputs) override;
  void copied_instead_of_viewed(const Tensor& copy, const Tensor& source) override;

  // An input that whoever runs the program supplies. With strides, it is taken to be contiguous.
  Tensor add_input(const Dims& shape, DType dtype, bool wants_grad = false, Device device = {});
  void emit(int64_t id, const Tensors& tensors);

  // Whether a proxy is the very result of detach() or .data of another.
  bool is_detached(const Tensor& proxy, const Tensor& source) const;

  // Puts programs in the place of the code of Functions and hooks, which a replay must not call.
  // Those that no gradient can reach get none, if this is the last call. See rules.cpp.
  void record_rules(const std::function<bool(const Rule&)>& is_reachable, int order = 1,
                    bool is_last = true);

  // Whether it records the code of a rule. If so, `original` stands for `saved` there from now on.
  bool takes_as_saved(const Tensor& original, const Tensor& saved);

  virtual const Program& recorded() const { return program; }

  // Where a call of a trace finds an input: among its arguments, in the .grad of another input, or
  // in `sources`.
  struct Origin {
    int argument = -1;
    int grad_of = -1;
  };
  virtual Origin origin(size_t /*input*/) const { return {}; }
  // The outside tensor of an input, or null.
  Tensor source(size_t input, const Tensors& arguments) const {
    const size_t argument = origin(input).argument;
    return argument < arguments.size() ? arguments[argument] : sources[input];
  }

  Program program;
  Tensors sources;  // by input: the outside tensor that it stands for, or null

 protected:
  // Called for a rule that a gradient may reach, but that a replay could not always follow.
  virtual void doubt_rule(const std::string& /*line*/, const std::string& /*reason*/) {}
  virtual bool owns(const Tensor& proxy) const { return proxy->recorder == id; }
  // Adds an input for an outside tensor, and gives its proxy: the earlier one, if it has one.
  Tensor capture(const Tensor& outside, const Dims* free_shape = nullptr);

  // By outside tensor, and by its storage.
  std::unordered_map<const TensorImpl*, Tensor> proxies_;
  std::unordered_map<const Storage*, Ref<Storage>> storages_;

  // A copy that eager mode would have made as a view is as good only while neither it nor its
  // source is changed. Versions cannot tell, since a write through .data leaves them alone.
  struct FalseViews {
    struct Copy {
      Ref<Storage> memory, source;
      uint64_t writes;  // to the source, when the copy was made
    };
    std::unordered_map<const Storage*, Copy> copies;
    std::unordered_map<const Storage*, uint64_t> writes;  // by source
  };
  FalseViews false_views_;
  void check_false_view(const Tensor& proxy, bool written) const;

 private:
  void number(const Tensor& proxy);
  void record_rule(size_t position, Rule& recorded, const Rule& rule, int order);

  Recorder* parent_;
  bool is_rule_ = false;
};

// A tensor without data that behaves like `outside`: layout, dtype, permissions, requires_grad.
Tensor stand_in_for(const Tensor& outside, Ref<Storage> storage = {});

}  // namespace mg

// Turns an untrusted graph into a program. apply() checks each call against its schema and runs the
// shape rule.

#include <numeric>
#include <set>

#include "autograd/tape.h"
#include "core/context.h"
#include "model/saved.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"
#include "program/control_flow.h"

namespace mg {
namespace {

constexpr size_t kDeepestControlFlow = 16;

template <class... Parts>
[[noreturn]] void refuse_graph(const Parts&... parts) {
  fail<ErrorKind::Value>(parts...);
}

DType dtype_named(const Json& name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name.is(to_text(DType(i)))) return DType(i);
  }
  refuse_graph(name, " is not a dtype");
}

const Json& declaration_of(const Json& graph, int64_t number) {
  const Json::List& values = graph["values"].as<Json::List>();
  if (uint64_t(number) >= values.size()) refuse_graph("the value ", number, " is not declared");
  return values[number];
}

class Checker {
 public:
  Checker(const Json& graph, int64_t version, const std::function<void(const Tensor&)>& keep)
      : graph_(graph), keep_(keep) {
    for (const Op* op : all_ops()) {
      if (op->is(kStored) || (version == 1 && is_only_in_version_1(op->name))) ops_[op->name] = op;
    }
  }

  void add_feeds(ExplicitBuilder& builder, RecordedModel& model) {
    const Json::List& entries = graph_["feeds"].as<Json::Object>().entries;
    for (size_t i = 0; i < entries.size(); i += 2) {
      const std::string& name = entries[i].as<std::string>();
      if (name.empty() || name[0] == '%') refuse_graph(entries[i], " is no name for a feed");
      const Json& value = declaration_of(graph_, entries[i + 1].as<int64_t>());
      Dims shape;
      for (const Json& n : value["shape"].as<Json::List>())
        shape.push_back(n.is<int64_t>() ? n.as<int64_t>() : -1);
      feeds_[name] = builder.add_feed(name, shape, dtype_named(value["dtype"]));
      model.feeds.emplace_back(name, feeds_[name]);
    }
    for (size_t i = 0; i < model.feeds.size(); ++i)
      define(entries[2 * i + 1].as<int64_t>(), model.feeds[i].second);
  }

  void define(int64_t number, const Tensor& x) {
    const Json& value = declaration_of(graph_, number);
    if (!defined_.insert(number).second) refuse_graph("the value ", number, " is defined twice");
    const Json::List& shape = value["shape"].as<Json::List>();
    bool fits = shape.size() == x->rank() && value["dtype"].is(to_text(x->dtype));
    for (size_t d = 0; fits && d < shape.size(); ++d) {
      // A later version may find a simpler formula for a free size.
      const Dim declared = size(shape[d]);
      fits = declared.is_free() || x->shape[d].is_free() || declared == x->shape[d];
    }
    if (!fits) {
      refuse_graph("the value ", number, " is declared as ", value["dtype"], " ", value["shape"],
                   ", but is ", x);
    }
    scopes_.back()[number] = x;
  }

  Tensors run(const Json& block) {
    for (int64_t position = 0; const Json& at : block["code"].as<Json::List>()) {
      try {
        define_all(at["outputs"], record(at));
      } catch (const Error& error) {
        refuse_graph("instruction ", position, ", ", at["op"], ": ", error.what());
      }
      ++position;
    }
    Tensors results;
    for (const Json& number : block["outputs"].as<Json::List>()) results.push_back(find(number));
    return results;
  }

 private:
  void define_all(const Json& given, const Tensors& results) {
    const Json::List& numbers = given.as<Json::List>();
    if (numbers.size() != results.size())
      refuse_graph("it declares ", numbers.size(), " values where there are ", results.size());
    for (size_t i = 0; i < numbers.size(); ++i) define(numbers[i].as<int64_t>(), results[i]);
  }

  Tensor find(const Json& number) const {
    for (const auto& scope : scopes_) {
      if (const auto found = scope.find(number.as<int64_t>()); found != scope.end())
        return found->second;
    }
    refuse_graph("the value ", number, " is not defined here");
  }

  Dim size(const Json& node) const {
    if (node.is<int64_t>()) return node.as<int64_t>();
    const auto items = node.items(3, true);
    const Json& name = items[0];
    if (name.is("size")) {
      const auto feed = feeds_.find(node.items(3)[1].as<std::string>());
      if (feed == feeds_.end() || uint64_t(items[2].as<int64_t>()) >= feed->second->rank())
        refuse_graph("it is corrupt: ", node, " is no size of a feed");
      return feed->second->shape[items[2].as<int64_t>()];
    }
    Dims sizes;
    for (const Json& part : items.subspan(1)) sizes.push_back(size(part));
    // With at most one integer, the limits on expressions apply.
    if (sizes.size() - std::ranges::count_if(sizes, &Dim::is_free) <= 1) {
      if (name.is("mul")) return product(sizes);
      if (name.is("add")) return std::accumulate(sizes.begin(), sizes.end(), Dim(0));
      if (sizes.size() == 2 && name.is("floordiv")) return floor_divide(sizes[0], sizes[1]);
      if (sizes.size() == 2 && name.is("max")) return max(sizes[0], sizes[1]);
      if (sizes.size() == 2 && name.is("broadcast")) return broadcast(sizes[0], sizes[1]);
      if (sizes.size() == 2 && name.is("bound"))
        return check_shape("slice", {sizes[1]}), slice_bound(sizes[0], sizes[1]);
    }
    refuse_graph(node, " is not a size");
  }

  static bool is_size(const Json& node) {
    return node.is<int64_t>() || (node.is<Json::List>() && !node.as<Json::List>().empty() &&
                                  node.as<Json::List>()[0].is<std::string>());
  }

  // False if the node is of another kind. Attributes must come in the order of their schema.
  bool append(const Attribute& attribute, const Json& node, Attrs& attrs) const {
    Dims items;
    switch (attribute.kind) {
      case Attribute::kDType:
        attrs.dtype = dtype_named(node);
        return true;
      case Attribute::kNumber:
      case Attribute::kReal:
        attrs.scalars.push_back(node.is<bool>()      ? Scalar(node.as<bool>())
                                : node.is<double>()  ? Scalar(node.as<double>())
                                : node.is<int64_t>() ? Scalar(node.as<int64_t>())
                                                     : Scalar(size(node)));
        return true;
      case Attribute::kFlag:
        items.push_back(node.is<bool>() ? node.as<bool>() : node.as<int64_t>() != 0);
        break;
      case Attribute::kChoice:
        for (int64_t i = 0; !attribute.choice(i).empty(); ++i) {
          if (node.is(attribute.choice(i))) items.push_back(i);
        }
        break;
      default:
        if (!is_size(node) && !node.is<Json::List>()) return false;
        for (const Json& item : is_size(node) ? std::span(&node, 1) : node.items(0, true))
          items.push_back(attribute.kind == Attribute::kSize ? size(item) : size(item).value());
    }
    if (attribute.count != Attribute::kAnyCount && items.size() != attribute.count) return false;
    attribute.is_scalar ? attrs.scalars.push_back(items[0]) : attrs.ints.append(items);
    return true;
  }

  Attrs attributes_of(const Op& op, const Json& given) const {
    Attrs attrs;
    size_t used = 0;
    for (const Attribute& attribute : op.attributes()) {
      const Json *const node = given.find(attribute.name), left_out(false);
      if (!node && attribute.kind != Attribute::kFlag)
        refuse_graph("the attribute '", attribute.name, "' is missing");
      if (!append(attribute, node ? *node : left_out, attrs))
        refuse_graph(attribute.name, " cannot be ", *node);
      used += node != nullptr;
    }
    if (2 * used < given.as<Json::Object>().entries.size())
      refuse_graph("unknown attributes in ", given);
    return attrs;
  }

  Tensors record(const Json& at) {
    const auto known = ops_.find(at["op"].as<std::string>());
    if (known == ops_.end())
      refuse_graph("there is no such operation in this minigrad's saved models");
    const Op& op = *known->second;
    Tensors inputs;
    for (const Json& n : at["inputs"].as<Json::List>())
      inputs.push_back(n.is<std::nullptr_t>() ? Tensor() : find(n));
    const auto expect = [&](size_t count) {
      if (inputs.size() != count || std::ranges::count(inputs, Tensor()))
        refuse_graph("expected ", count, " inputs, none of them null");
    };
    const Scoped mode(context().grad_enabled, at["grad"].as<bool>());
    if (op.name == "detach_") return expect(1), detach_(inputs[0]), Tensors();
    if (&op == &random_tick_op && inputs.size() == 1 && !inputs[0]) return {random_tick()};
    if (op.name == "checked") return expect(2), record_check(inputs, at["error"].items(2));
    if (op.name == "cond" || op.name == "while_loop") {
      if (scopes_.size() > kDeepestControlFlow)
        refuse_graph("control flow nests more than ", kDeepestControlFlow, " deep");
      const auto bodies = at["bodies"].items(2);
      if (op.name == "cond") return expect(1), cond(inputs[0], body(bodies[0]), body(bodies[1]));
      return expect(inputs.size()), while_loop(body(bodies[0]), body(bodies[1]), inputs);
    }
    if (op.is(kHasPayload) || (op.name == "gradients" && context().body))
      refuse_graph("it cannot be inside control flow");
    Tensors results = apply(op, inputs, attributes_of(op, at["attrs"]));
    // Its gradient trusts the positions, so nothing may write them.
    if (op.name == "max_pool2d") results[1] = clone(results[1]);
    return results;
  }

  Tensors record_check(const Tensors& inputs, std::span<const Json> error) const {
    constexpr std::string_view kKinds[] = {"RuntimeError", "ValueError", "TypeError", "IndexError",
                                           "AssertionError"};
    const auto name = std::ranges::find(kKinds, error[0].as<std::string>());
    if (name == std::end(kKinds)) refuse_graph("it cannot raise ", error[0]);
    const auto kind = ErrorKind(name - kKinds);
    const Tensor result = checked(inputs[0], inputs[1], Error(kind, error[1].as<std::string>()));
    if (kind == ErrorKind::Assertion && !context().body) keep_(result);
    return {result};
  }

  Body body(const Json& block) {
    return [this, &block](const Tensors& variables) {
      scopes_.emplace_back();
      define_all(block["inputs"], variables);
      const Tensors results = run(block);
      scopes_.pop_back();
      return results;
    };
  }

  const Json& graph_;
  const std::function<void(const Tensor&)>& keep_;
  std::map<std::string_view, const Op*> ops_;
  std::map<std::string, Tensor> feeds_;
  std::set<int64_t> defined_;
  std::vector<std::map<int64_t, Tensor>> scopes_ = {{}};
};

// With the layout that it had, since which views are possible depends on that.
Tensor restored(const Tensor& stored, const Json& value, Device place) {
  const auto order = value["order"].items(stored->rank());
  Ints dims;
  for (int64_t d = 0; d < stored->rank(); ++d) {
    const auto is_it = [&](const Json& n) { return n.as<int64_t>() == d; };
    dims.push_back(std::ranges::find_if(order, is_it) - order.begin());
  }
  const Tensor x = alias(permute(transfer(alias(stored), place), dims));
  requires_grad_(x, requires_grad(stored));
  return x;
}

}  // namespace

void for_each_instruction(Json& block, const std::function<void(Json&)>& body) {
  for (Json& at : block["code"].as<Json::List>()) {
    body(at);
    if (!at.find("bodies")) continue;
    for (Json& inner : at["bodies"].as<Json::List>()) for_each_instruction(inner, body);
  }
}

RecordedModel record_model(const SavedModel& saved, ExplicitBuilder& builder, Device place,
                           const std::function<void(const Tensor&)>& keep) {
  const Scoped plain(context(), {.grad_enabled = false});
  Json graph = Json::parse(saved.graph);
  if (saved.version == 1) migrate_from_version_1(graph);
  std::set<int64_t> random_states;  // which stay on the host
  for_each_instruction(graph, [&](const Json& at) {
    for (const Json& input : at["inputs"].as<Json::List>()) {
      if (at["op"].is("random_tick") && input.is<int64_t>())
        random_states.insert(input.as<int64_t>());
    }
  });
  std::map<int64_t, Tensor> tensors;
  for (const auto& [number, stored] : saved.tensors) {
    tensors[number] = restored(stored, declaration_of(graph, number),
                               random_states.contains(number) ? Device() : place);
  }

  context().recorder = &builder;
  RecordedModel model;
  Checker checker(graph, saved.version, keep);
  checker.add_feeds(builder, model);
  for (const auto& [number, x] : tensors) checker.define(number, x);
  // A fetch has to be a variable, since an Executor would not run a program for a tensor.
  for (const Tensor& x : checker.run(graph)) model.fetches.push_back(x->recorder ? x : detach(x));
  return model;
}

}  // namespace mg

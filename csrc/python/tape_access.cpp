#include "python/tape_access.h"

#include "autograd/checkpoint.h"
#include "autograd/custom.h"
#include "core/recorder.h"
#include "ops/autocast.h"
#include "ops/ops.h"
#include "program/builder.h"
#include "python/gil.h"

namespace mg::python {
namespace {

// Runs only under the GIL, but the last reference to it may go away without.
struct PythonCode {
  explicit PythonCode(py::object callable) : function(callable.release().ptr(), release) {}

  static void release(PyObject* object) {
    with_gil([&] { Py_DECREF(object); });
  }

  Tensors operator()(const Tensors& saved, const Tensors& grads) const {
    const WithoutAutocast off;
    try {
      return py::handle(function.get())(saved, grads).cast<MaybeTensors>();
    } catch (const py::error_already_set& error) {
      // A body cannot go backward, so this call records ahead of time, and may fail harmlessly.
      if (!context().body || !error.matches(PyExc_Exception)) throw;
      fail<ErrorKind::Trace>(std::string(py::repr(error.value())));
    }
  }

  std::shared_ptr<PyObject> function;
};

Rule make_rule(Rule::Kind kind, const std::string& name, py::object code) {
  Rule rule;
  rule.kind = kind;
  rule.name = name;
  rule.code = PythonCode(std::move(code));
  return rule;
}

template <class Held>
int visit_code(const std::shared_ptr<const Held>& rule, visitproc visit, void* arg) {
  const auto* code = static_cast<const Rule&>(*rule).code.template target<PythonCode>();
  if (code && rule.use_count() == 1 && code->function.use_count() == 1)
    Py_VISIT(code->function.get());
  return 0;
}

}  // namespace

int visit_hooks(const Tensor& tensor, visitproc visit, void* arg) {
  if (!tensor || !tensor.unique() || (tensor->node && !tensor->node.unique())) return 0;
  if (const Ref<Hooks>& hooks = tensor->node ? tensor->node->hooks : tensor->hooks) {
    for (const Hooks::Entry& hook : hooks->entries) {
      if (const int status = visit_code(hook.rule, visit, arg)) return status;
    }
  }
  const bool is_custom = tensor->node && &tensor->node->op == &function_op;
  return is_custom ? visit_code(tensor->node->attrs.payload, visit, arg) : 0;
}

void define_tape_access(py::module_& module) {
  const auto track = [](const Tensor& tensor) {
    py::object object = wrap(tensor);
    if (!PyObject_GC_IsTracked(object.ptr())) PyObject_GC_Track(object.ptr());
    return object;
  };
  module.def(
      "_apply_function", [=](const std::string& name, py::object code, const Tensors& results,
                             const Tensors& arguments, const Tensors& saved, bool materializes) {
        Rule rule = make_rule(Rule::kFunction, name, std::move(code));
        rule.materializes = materializes;
        py::list outputs;
        for (const Tensor& output : apply_function(std::move(rule), results, arguments, saved))
          outputs.append(track(output));
        return outputs;
      });
  // The object that a Function has saved, unless that has got other elements since.
  module.def("_as_saved", [](const Tensor& original, const Tensor& saved) {
    auto* const builder = dynamic_cast<Builder*>(context().recorder);
    if (builder && builder->takes_as_saved(original, saved)) return original;
    const Tensor now = lifted(original);
    return now->storage == saved->storage && now->same_elements(*saved) ? original : saved;
  });
  // After each write to the tensor's memory, `code` gets it and a mask of what was written.
  module.def("_on_write", [](const Tensor& tensor, py::object code) {
    tensor->storage->on_write = std::make_shared<Storage::OnWrite>(
        [code = PythonCode(std::move(code)), layout = Layout(*tensor)](const TensorImpl& part) {
          const py::gil_scoped_acquire gil;
          const auto mask =
              full({layout.offset + layout.extent()}, false, DType::Bool, part.device())->storage;
          copy_(Tensor::make(part, DType::Bool, mask), true);
          code({Tensor::make(layout, part.dtype, part.storage)},
               {Tensor::make(layout, DType::Bool, mask)});
        });
  });
  // Returns the function that removes the hook.
  module.def("_add_hook",
             [=](const Tensor& tensor, int kind, const std::string& name, py::object code) {
               Rule rule = make_rule(static_cast<Rule::Kind>(kind), name, std::move(code));
               const auto state = rule.state;
               add_hook(tensor, std::move(rule));
               track(tensor);
               return py::cpp_function([state] { state->remove(); });
             });
  module.def("_retains_grad",
             [](const Tensor& x) { return retains_grad(devices_known() ? lifted(x) : x); });
  module.def("_detach_", detach_);
  // Gives the result of `first`. `again` is called like a rule.
  module.def("_checkpoint", [](Typed<"Callable[[], _R]"> first, py::object again) {
    py::object result;
    Checkpoint::run([&] { result = first(); },
                    [code = PythonCode(std::move(again))] { code({}, {}); });
    return Typed<"_R">(result);
  });
  module.def("_in_checkpoint", [] { return context().checkpoint != nullptr; });

  // describe() gives (identity, name, whether it is a Function, leaf, index of the output).
  py::class_<Edge>(module, "_Edge")
      .def(py::init([](const Tensor& x) { return exact_edge_of(devices_known() ? lifted(x) : x); }))
      .def("describe",
           [](const Edge& edge) {
             const Node* const node = edge.node.get();
             const void* const target = node ? static_cast<const void*>(node) : edge.leaf.get();
             return Typed<"tuple[int, str, bool, Tensor | None, int]">(
                 py::make_tuple(reinterpret_cast<uintptr_t>(target), node ? name_of(*node) : "",
                                node && &node->op == &function_op, edge.leaf, edge.index));
           })
      .def("next", [](const Edge& edge) {
        ListOf<"_Edge | None"> edges;
        if (!edge.node) return edges;
        std::span<const Edge> inputs = edge.node->edges;
        if (&edge.node->op == &function_op) {
          const Rule& rule = edge.node->attrs.payload_as<Rule>();
          inputs = inputs.subspan(rule.outputs, rule.arguments);
        }
        for (const Edge& input : inputs) edges.append(input ? py::cast(Edge(input)) : py::none());
        return edges;
      });
}

}  // namespace mg::python

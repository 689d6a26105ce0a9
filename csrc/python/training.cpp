#include <signal.h>

#include "autograd/engine.h"
#include "core/context.h"
#include "python/binding.h"
#include "python/effects.h"
#include "python/tape_access.h"

// Gradients and updates. A gradient crosses the binding as two lists: values and `present` flags.
namespace mg::python {

Typed<"tuple[list[Tensor | None], list[Tensor | None]]"> from_gradients(const Gradients& grads) {
  Tensors values, flags;
  for (const Gradient& grad : grads) {
    values.push_back(grad.value);
    flags.push_back(grad.present);
  }
  return py::make_tuple(values, flags);
}

namespace {

void check_seeds(const Tensors& roots, const Tensors& seeds) {
  if (roots.size() != seeds.size())
    fail("backward: got ", roots.size(), " tensors but ", seeds.size(), " gradients");
}

// The parameters of a group that have a gradient: their .grad, or what `given` maps them to.
// `states` maps a parameter to its step count and slots. Where `gate` is false, none has.
std::vector<UpdateTarget> targets_of(py::handle group, py::handle states, py::handle given,
                                     const Tensor& gate) {
  std::vector<UpdateTarget> targets;
  static const py::handle name = PyUnicode_InternFromString("params");
  const Tensors parameters = group[name].cast<Tensors>();
  targets.reserve(parameters.size());
  for (const Tensor& parameter : parameters) {
    const py::object key = wrap(parameter);
    Gradient grad = given.is_none() ? grad_of(parameter) : Gradient();
    if (const py::handle pair =
            given.is_none() ? nullptr : PyDict_GetItem(given.ptr(), key.ptr())) {
      const auto both = pair.cast<MaybeTensors>();
      grad = {both[0], both[1]};
    }
    if (!grad.value) continue;
    if (gate) {
      const Tensor open = transfer(gate, parameter->device());
      grad.present = grad.present
                         ? binary(bitwise_and_op, transfer(grad.present, open->device()), open)
                         : open;
    }
    const py::handle known = PyDict_GetItem(states.ptr(), key.ptr());
    Tensors state = known ? known.cast<Tensors>() : Tensors();
    if (!known || !same_memory(state[0]->device(), parameter->device()))
      state = states.attr("bound")(key, group).cast<Tensors>();
    targets.push_back({parameter, std::move(grad), std::move(state)});
  }
  return targets;
}

// Each group is (rate, settings as a tensor, dict). Says whether anything was updated: as a bool,
// or as a tensor if that depends on the run. If so, it counts the update at once.
py::object update(const std::string& name, const py::list& rows, const py::dict& states,
                  py::handle given, const MaybeTensor& gate, py::handle counts) {
  std::vector<UpdateGroup> groups;
  for (py::handle row : rows) {
    const auto [rate, settings, group] = row.cast<std::tuple<Tensor, Tensor, py::handle>>();
    groups.push_back({rate, settings, targets_of(group, states, given, gate)});
  }
  optimizer_update(find_op(name), groups);

  Tensors flags;
  for (const UpdateGroup& group : groups) {
    for (const UpdateTarget& target : group.targets) {
      if (target.grad.present) {
        flags.push_back(target.grad.present);
        continue;
      }
      if (!counts.is_none()) count_update(counts);
      return py::bool_(true);
    }
  }
  if (flags.empty()) return py::bool_(false);
  Tensor any = flags[0];
  for (const Tensor& flag : flags) {
    if (flag != any) any = maximum(any, transfer(flag, any->device()));
  }
  return wrap(any);
}

void zero_grad(const Tensors& parameters, bool set_to_none) {
  const Scoped no_grad(context().grad_enabled, false);
  for (const Tensor& parameter : parameters) {
    Gradient grad = set_to_none ? Gradient() : grad_of(parameter);
    if (!set_to_none && !grad.value) continue;
    if (requires_grad(grad.value)) grad.value = detach(grad.value);
    if (grad.value) copy_(grad.value, 0);
    set_grad(parameter, std::move(grad));
  }
}

// Sets the modes of a Switch (minigrad/_system/interrupts.py), and gives the values that they had.
py::tuple exchange_modes(py::handle self, const py::tuple& values) {
  static const py::handle name = PyUnicode_InternFromString("_setters");
  const py::tuple setters = self.attr(name);
  py::tuple previous(setters.size());
  for (size_t i = 0; i < setters.size(); ++i) previous[i] = setters[i](values[i]);
  return previous;
}

py::list open_blocks(py::handle self) {
  static const py::handle name = PyUnicode_InternFromString("_previous");
  return self.attr(name);
}

// From Python 3.14 on, a signal can raise between `__enter__` and the block, and the `__exit__`
// that was looked up before is then dropped without a call. So that holds one of these for its
// `self`.
struct PendingExit {
  ~PendingExit() {
    if (is_called) return;
    const py::error_scope raised;
    try {
      if (py::list blocks = open_blocks(owner); blocks.size() > depth)
        exchange_modes(owner, blocks.attr("pop")());
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(owner);
    }
  }

  py::object owner;
  size_t depth = open_blocks(owner).size();
  bool is_called = false;
};

// A descriptor that binds the function so.
py::object with_pending_exits(py::handle function) {
  static const py::handle leave = function.inc_ref();
  static constexpr descrgetfunc bind = [](PyObject*, PyObject* self, PyObject*) {
    return guarded<PyObject*>(nullptr, [&] {
      if (!self) return leave.inc_ref().ptr();
      const py::capsule pending(new PendingExit{py::reinterpret_borrow<py::object>(self)},
                                [](void* held) { delete static_cast<PendingExit*>(held); });
      return PyMethod_New(leave.ptr(), pending.ptr());
    });
  };
  static PyType_Slot slots[] = {{Py_tp_descr_get, reinterpret_cast<void*>(bind)}, {}};
  static PyType_Spec spec = {"minigrad._C._Exit", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
  return py::reinterpret_steal<py::object>(PyType_FromSpec(&spec))();
}

void define_interrupts(py::module_& module) {
  const auto method = [&](const char* name, auto function) {
    module.def(name, function);
    return py::reinterpret_steal<py::object>(PyInstanceMethod_New(module.attr(name).ptr()));
  };
  const auto enter = [](py::handle self) {
    static const py::handle name = PyUnicode_InternFromString("_values");
    py::list blocks = open_blocks(self);
    blocks.append(exchange_modes(self, self.attr(name)));
    return self;
  };
  const auto leave = [](py::handle self, const py::args&) {
    if (PyCapsule_CheckExact(self.ptr())) {
      auto* pending = py::reinterpret_borrow<py::capsule>(self).get_pointer<PendingExit>();
      pending->is_called = true, self = pending->owner;
    }
    exchange_modes(self, open_blocks(self).attr("pop")());
  };
  py::object exit = method("_leave_switch", leave);
  if (PY_VERSION_HEX >= 0x030E0000) exit = with_pending_exits(module.attr("_leave_switch"));
  module.attr("_switch_methods") = py::make_tuple(method("_enter_switch", enter), exit);
  // Python's own function also takes the signal from a native handler, such as faulthandler's.
  module.def("_set_python_handler", [](int number, py::handle handler) {
    static const py::handle set =
        py::object(py::module_::import("_signal").attr("signal")).release();
    struct Kept {
      int number;
      struct sigaction action;
      ~Kept() { sigaction(number, &action, nullptr); }
    } kept{number, {}};
    sigaction(number, nullptr, &kept.action);
    set(number, handler);
  });
}

}  // namespace

void define_training(py::module_& module) {
  module.def(
      "is_grad_enabled", [] { return context().grad_enabled; },
      "Whether operations in this thread extend the tape.");
  module.def("_set_grad_enabled", [](bool enabled) {
    return std::exchange(context().grad_enabled, enabled && !context().inference);
  });
  module.def(
      "is_inference_mode_enabled", [] { return context().inference; },
      "Whether this thread is inside inference_mode().");
  module.def("_set_inference",
             [](bool enabled) { return std::exchange(context().inference, enabled); });
  module.def(
      "is_anomaly_enabled", [] { return context().detects_anomalies; },
      "Whether backward passes in this thread look for NaN.");
  module.def("_set_anomaly",
             [](bool enabled) { return std::exchange(context().detects_anomalies, enabled); });
  define_interrupts(module);
  define_tape_access(module);
  module.def(
      "_backward",
      [](const Tensors& roots, const MaybeTensors& seeds, bool retain, bool create,
         const Tensors& inputs) {
        check_seeds(roots, seeds);
        backward(roots, seeds, {retain, create}, inputs);
      },
      py::arg("roots"), py::arg("seeds"), py::arg("retain"), py::arg("create"),
      py::arg("inputs") = py::tuple());
  module.def("_gradients", [](const Tensors& roots, const MaybeTensors& seeds,
                              const Tensors& inputs, bool retain, bool create) {
    check_seeds(roots, seeds);
    return from_gradients(gradients(roots, seeds, inputs, {retain, create}));
  });
  // Where it depends on the run whether a gradient exists, it holds zeros if it does not.
  module.def("_existing_grads", [](const Tensors& parameters) {
    Tensors grads;
    for (const Tensor& parameter : parameters) {
      if (Tensor grad = grad_of(parameter).value) grads.push_back(std::move(grad));
    }
    return grads;
  });
  module.def("_grads_of", [](const Tensors& parameters) {
    Gradients grads;
    for (const Tensor& parameter : parameters) grads.push_back(grad_of(parameter));
    return from_gradients(grads);
  });
  module.def("_set_grads",
             [](const Tensors& parameters, const MaybeTensors& values, const MaybeTensors& flags) {
               if (values.size() != parameters.size() || flags.size() != parameters.size())
                 fail("_set_grads: expected a value and a flag for each parameter");
               for (size_t i = 0; i < parameters.size(); ++i)
                 set_grad(parameters[i], {values[i], flags[i]});
             });
  module.def("_zero_grad", zero_grad);
  module.def("_update", update, py::arg("kernel"), py::arg("groups"), py::arg("states"),
             py::arg("given"), py::arg("gate") = py::none(), py::arg("counts") = py::none());
  module.def("_count_update", count_update);
}

}  // namespace mg::python

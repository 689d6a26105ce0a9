#pragma once

#include "python/binding.h"

// The Python state that a trace depends on, as a flat list that is checked before every replay.
// minigrad/_observing/state.py writes it. Reading a place never runs the user's code.
namespace mg::python {

// As in minigrad/_observing/places.py and state.py.
enum Way { kConstant, kArguments, kItself, kItem, kLength, kItems, kCell, kAttribute, kInherited };
enum Check { kEqual, kIdentical, kType, kSameAs, kPresent, kContents };

// Each step reads a place in the value of an earlier step, and checks what it finds. A value that
// is checked only by its type may be another object at each call. It must then differ from all the
// others, as it did in the trace.
class Guards {
 public:
  Guards(const py::list& steps, const py::list& wanted, py::object missing);

  // The values of the wanted steps as a list, or else the number of the step that failed.
  py::object match(py::handle args, py::handle kwargs) const;

  // So that the garbage collector can free a model that holds its own compiled method.
  static void make_collectable(PyHeapTypeObject* heap);

 private:
  struct Step {
    int holder;
    Way access;
    Check check;
    PyObject *key, *expected;
    PyTypeObject* type;            // of that, since even a fixed object can be given another class
    mutable unsigned version = 0;  // of the class in which it was last found
  };

  bool passes(const Step& step, PyObject* found, std::span<PyObject* const> values) const;

  py::tuple owner_;  // of the keys and the expected values
  py::object missing_;
  std::vector<Step> steps_;
  std::vector<PyObject*> fixed_;
  std::vector<int> wanted_;
};

}  // namespace mg::python

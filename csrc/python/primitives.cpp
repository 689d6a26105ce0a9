#include "python/binding.h"

// _C._apply(name, inputs, **attributes): a primitive, by the names in its schema.
namespace mg::python {
namespace {

// False if the value is of another kind.
bool load_items(const Attribute& attribute, py::handle value, Dims& items) {
  if (attribute.kind == Attribute::kFlag) {
    items.push_back(value && py::bool_(py::reinterpret_borrow<py::object>(value)));
    return true;
  }
  if (attribute.kind == Attribute::kChoice) {
    const std::string_view wanted = text_of(value.ptr());
    for (int64_t i = 0; !attribute.choice(i).empty(); ++i) {
      if (attribute.choice(i) == wanted) items.push_back(i);
    }
  } else if (!load_dims(value, items)) {
    return false;
  }
  for (Dim& item : items) {
    if (attribute.kind != Attribute::kSize) item = item.value();
  }
  return attribute.count == Attribute::kAnyCount || items.size() == attribute.count;
}

// Attributes must come in the order of their schema.
bool append_attribute(const Attribute& attribute, py::handle value, Attrs& attrs) {
  if (attribute.kind == Attribute::kDType) return attrs.dtype = value.cast<DType>(), true;
  if (attribute.kind == Attribute::kNumber || attribute.kind == Attribute::kReal)
    return load_scalar(value, attrs.scalars.emplace_back());
  Dims items;
  if (!load_items(attribute, value, items)) return false;
  attribute.is_scalar ? attrs.scalars.push_back(items[0]) : attrs.ints.append(items);
  return true;
}

Attrs load_attrs(const Op& op, PyObject* const* values, PyObject* names) {
  const size_t count = names ? PyTuple_GET_SIZE(names) : 0;
  Attrs attrs;
  size_t used = 0;
  for (const Attribute& attribute : op.attributes()) {
    py::handle value;
    for (size_t i = 0; i < count && !value; ++i) {
      if (text_of(PyTuple_GET_ITEM(names, i)) == attribute.name) value = values[i], ++used;
    }
    if (!value && attribute.kind != Attribute::kFlag)
      fail<ErrorKind::Type>(op.name, ": the attribute '", attribute.name, "' is missing");
    if (!append_attribute(attribute, value, attrs)) {
      fail<ErrorKind::Type>(op.name, ": ", attribute.name, " cannot be ",
                            std::string(py::repr(value)).substr(0, 200));
    }
  }
  if (used < count)
    fail<ErrorKind::Type>(op.name, ": unknown attributes in ", std::string(py::repr(names)));
  return attrs;
}

// A backward kernel or a view's raw layout trusts its caller, and a payload has no name to go by.
bool checks_its_call(const Op& op) {
  return (op.is(kStored) || op.decompose) && !op.is(kHasPayload);
}

PyObject* apply_by_name(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return guarded<PyObject*>(nullptr, [&] {
    py::detail::make_caster<MaybeTensors> inputs;
    if (count != 2 || !inputs.load(args[1], true))
      fail<ErrorKind::Type>("_apply: expected a name and a list of tensors");
    const Op& op = find_op(text_of(args[0]));
    if (!checks_its_call(op)) fail<ErrorKind::Value>(op.name, " is internal to the core");
    const Tensors& tensors = py::detail::cast_op<MaybeTensors&>(inputs);
    return py::cast(apply(op, tensors, load_attrs(op, args + 2, names))).release().ptr();
  });
}

}  // namespace

std::string_view text_of(PyObject* object) {
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw py::error_already_set();
  return {text, static_cast<size_t>(size)};
}

void define_primitives(py::module_& module) {
  static PyMethodDef methods[] = {
      {"_apply", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(apply_by_name)),
       METH_FASTCALL | METH_KEYWORDS, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
  module.def("_operations", [] {
    using namespace py::literals;
    py::dict records;
    for (const Op* op : all_ops()) {
      records[py::cast(op->name)] =
          py::dict("inputs"_a = op->arity, "elementwise"_a = op->is(kElementwise),
                   "stored"_a = op->is(kStored), "decomposes"_a = op->decompose != nullptr);
    }
    return records;
  });
}

}  // namespace mg::python

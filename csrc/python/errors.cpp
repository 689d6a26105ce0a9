#include "core/recorder.h"
#include "program/control_flow.h"
#include "python/binding.h"
#include "python/gil.h"

namespace mg::python {
namespace {

PyObject *trace_error, *out_of_memory_error;

// The innermost frame that is not minigrad's own. Each recorded instruction asks for it.
std::string find_user_line() {
  static const auto interned = [](const char* text) {
    return py::handle(PyUnicode_InternFromString(text));
  };
  static const py::handle back = interned("f_back"), globals = interned("f_globals"),
                          name_key = interned("__name__");
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr(back)) {
    const py::handle name = PyDict_GetItem(frame.attr(globals).ptr(), name_key.ptr());
    const std::string module = name ? py::str(name) : py::str();
    if (module.starts_with("minigrad.") || module == "contextlib") continue;
    auto* const native = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* const code = PyFrame_GetCode(native);
    const auto owner = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(code));
    // A path may hold bytes that are not UTF-8.
    const auto path = py::reinterpret_steal<py::bytes>(
        PyUnicode_AsEncodedString(code->co_filename, "utf-8", "replace"));
    return concat(std::string(path), ":", PyFrame_GetLineNumber(native));
  }
  return {};
}

// A refusal begins with the user's line. Any other error keeps the words that it has in eager mode,
// and gets the line at which its operation was recorded as a note.
void raise(const Error& error) {
  std::string message = error.what(), line = error.recorded_at;
  if (error.kind == ErrorKind::Trace) {
    if (line.empty()) line = find_user_line();
    if (!line.empty()) message = concat(std::exchange(line, {}), ": ", message);
  }
  const py::handle type = exception_type(error.kind);
  const py::object exception = type(message);
  if (!line.empty()) {
    py::list notes;
    notes.append(concat("The operation was recorded at ", line));
    exception.attr("__notes__") = notes;
  }
  if (error.kind == ErrorKind::Trace && context().recorder)  // before any `except` can swallow it
    callbacks["note_refusal"](exception);
  PyErr_SetObject(type.ptr(), exception.ptr());
}

void raise_current_exception() {
  try {
    try {
      throw;
    } catch (const Error& error) {
      raise(error);
    }
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

Typed<"NoReturn"> refuse(const std::string& reason) { fail<ErrorKind::Trace>(reason); }

}  // namespace

PyObject* exception_type(ErrorKind kind) {
  PyObject* const types[] = {PyExc_RuntimeError,  PyExc_ValueError,     PyExc_TypeError,
                             PyExc_IndexError,    PyExc_AssertionError, PyExc_NotImplementedError,
                             out_of_memory_error, trace_error};
  return types[static_cast<int>(kind)];
}

// Any call into Python may take the GIL, so what is caught may be the end of a daemon thread. That
// is no C++ exception, and libc++ cannot throw it again.
void set_python_error() {
  if (!std::current_exception()) sleep_until_exit();
  outliving_exit(raise_current_exception);
}

void define_errors(py::module_& module) {
  trace_error = PyErr_NewExceptionWithDoc(
      "minigrad.TraceError", "Static mode cannot give eager mode's result for this line.",
      PyExc_RuntimeError, nullptr);
  out_of_memory_error = PyErr_NewExceptionWithDoc(
      "minigrad.OutOfMemoryError", "A tensor does not fit in memory.",
      py::make_tuple(py::handle(PyExc_RuntimeError), py::handle(PyExc_MemoryError)).ptr(), nullptr);
  module.attr("TraceError") = py::handle(trace_error);
  module.attr("OutOfMemoryError") = py::handle(out_of_memory_error);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    if (!thrown) sleep_until_exit();
    try {
      std::rethrow_exception(thrown);
    } catch (const Error&) {
      set_python_error();
    }
  });

  user_line = find_user_line;
  show_warning = [](const std::string& message) {
    const py::gil_scoped_acquire gil;
    const std::string line = find_user_line(), text = line + (line.empty() ? "" : ": ") + message;
    if (PyErr_WarnEx(PyExc_RuntimeWarning, text.c_str(), 1) != 0) throw py::error_already_set();
  };
  check_interrupt = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  module.def("_user_line", find_user_line);
  module.def("_refuse", refuse);
}

}  // namespace mg::python

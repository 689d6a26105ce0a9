#include "core/context.h"
#include "ops/host_call.h"
#include "python/binding.h"
#include "python/gil.h"

namespace mg::python {
namespace {

py::memoryview bytes_of(const Array& array, bool read_only) {
  static std::byte nowhere;  // an empty tensor may have no address
  return py::memoryview::from_memory(array.data ? array.data : &nowhere,
                                     array.numel() * item_size(array.dtype), read_only);
}

// Calls function(source, target, shape) with views of bytes, which are valid only meanwhile.
class PythonCall final : public HostCall {
 public:
  PythonCall(std::string name, py::handle function)
      : name_(std::move(name)), function_(function.inc_ref()) {}
  PythonCall(const PythonCall&) = delete;
  ~PythonCall() override {
    with_gil([&] { function_.dec_ref(); });
  }

  std::string describe() const override { return name_; }

  void run(const Array& source, const Array& target) const override {
    PyGILState_STATE state;
    outliving_exit([&] { state = PyGILState_Ensure(); });
    std::exception_ptr failure;
    outliving_exit([&] {
      try {
        py::tuple shape(source.rank());
        for (int d = 0; d < source.rank(); ++d) shape[d] = source.shape[d];
        function_(bytes_of(source, true), bytes_of(target, false), shape);
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
    });
    PyGILState_Release(state);
    if (failure) std::rethrow_exception(failure);
  }

 private:
  std::string name_;
  py::handle function_;
};

}  // namespace

void define_host_calls(py::module_& module) {
  module.def("_call_host", [](const std::string& name, py::handle function, const Tensor& x,
                              const Dims& leading) {
    // A backward pass would run the body again, and an Executor might not run it at all.
    if (context().recorder && context().body) {
      fail<ErrorKind::Trace>(name, " cannot be recorded inside cond(), while_loop() or a backward ",
                             "function that is recorded ahead of time; call it outside");
    }
    Attrs attrs = named(kHostCall.leading(leading), kHostCall.is_due(true));
    attrs.payload = std::make_shared<PythonCall>(name, function);
    return apply_one(host_call_op, {x}, attrs);
  });
}

}  // namespace mg::python

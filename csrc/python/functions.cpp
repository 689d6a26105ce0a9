#include "core/recorder.h"
#include "python/binding.h"

// The operations that are hot enough to have no Python wrapper, and the primitives of the others.
namespace mg::python {
namespace {

using namespace py::literals;

class Definer {
 public:
  explicit Definer(py::module_& module) : module_(module) {}

  template <class Function, class... Extra>
  py::object method(const std::string& name, Function&& function, const Extra&... extra) {
    const py::cpp_function bound(std::forward<Function>(function), py::name(name.c_str()),
                                 py::scope(module_), extra...);
    const py::object operation = make_operation(bound, bound);
    py::setattr(reinterpret_cast<PyObject*>(tensor_type), name.c_str(), operation);
    return operation;
  }

  // Both minigrad.name(x, ...) and x.name(...).
  template <class Function, class... Extra>
  void both(const std::string& name, Function&& function, const Extra&... extra) {
    module_.attr(name.c_str()) =
        method(name, std::forward<Function>(function), "input"_a, extra...);
  }

 private:
  py::module_& module_;
};

// Sizes as PyTorch takes them: view(2, 3) or view((2, 3)).
Dims sizes_in(const char* op, const py::tuple& args) {
  Dims dims;
  if (!load_dims(args.size() == 1 ? py::handle(args[0]) : py::handle(args), dims)) {
    fail<ErrorKind::Type>(op, ": expected integers, got ", std::string(py::repr(args)));
  }
  return dims;
}

Ints dims_in(const char* op, const py::tuple& args) {
  Ints dims;
  for (Dim dim : sizes_in(op, args)) dims.push_back(dim.value());
  return dims;
}

template <Primitive& op>
Tensor extremum_of(const Tensor& x, const Ints& dims, bool keepdim) {
  return extremum(op, x, dims, keepdim);
}

template <Primitive& op>
Tensor position_of(const Tensor& x, const Ints& dims, bool keepdim) {
  if (dims.size() > 1) fail<ErrorKind::Type>("expected one dimension, got ", dims);
  return extreme_position(op, x, dims.empty() ? std::nullopt : std::optional(dims[0]), keepdim);
}

// The item of an enum that has this name. `names` has those of all, with a space between.
template <class Enum>
Enum chosen(std::string_view names, const py::str& given) {
  const std::string_view name = text_of(given.ptr());
  for (size_t at = 0, position = 0, end; at < names.size(); at = end + 1, ++position) {
    end = std::min(names.find(' ', at), names.size());
    if (names.substr(at, end - at) == name) return static_cast<Enum>(position);
  }
  fail<ErrorKind::Value>("expected one of the words in '", names, "', got '", name, "'");
}

MemoryFormat format_named(const py::str& name) {
  return chosen<MemoryFormat>("preserve_format contiguous_format channels_last", name);
}

// The `other` of add() and sub(), times alpha.
template <class Function>
Tensor with_alpha(const Op& op, const Operand& input, const Operand& other, const Scalar& alpha,
                  const Function& function) {
  if (!alpha.is_free() && alpha.to<double>() == 1) return function(other);
  const DType dtype = common_dtype(op, input, other);
  if (is_floating(alpha.dtype()) && !is_floating(dtype)) {
    fail(op.name, ": alpha must be an integer for ", dtype, " operands, got ", alpha);
  }
  if (dtype == DType::Bool) return function(binary(mul_op, other, Scalar(alpha.to<bool>())));
  if (other.tensor) {
    const Tensor result = function(cast(*other.tensor, widened(dtype)) * alpha);
    return is_half(dtype) ? cast(result, dtype) : result;
  }
  if (!is_floating(other.number.dtype()) && !is_floating(alpha.dtype())) {
    return function(Scalar(other.number.dim() * alpha.dim()));
  }
  return function(other.number.to<double>() * alpha.to<double>());
}

void define_elementwise(Definer& define) {
  for (const Op* op : all_ops()) {
    const std::string name(op->name),
        doc = concat("Apply ", name, " to each element, as PyTorch does.");
    const char* const in_place_doc = "The same operation in place. Returns the tensor.";
    if (op->is(kUnary)) {
      define.both(name, [op](const Tensor& x) { return unary(*op, x); }, doc.c_str());
      define.method(
          name + "_", [op](const Tensor& x) { return in_place(*op, x), x; }, in_place_doc);
    } else if (op == &add_op || op == &sub_op) {
      const auto pure = [op](const Operand& a, const Operand& b, Scalar alpha) {
        return with_alpha(*op, a, b, alpha,
                          [&](const Operand& scaled) { return binary(*op, a, scaled); });
      };
      const auto changing = [op](const Tensor& x, const Operand& b, Scalar alpha) {
        return with_alpha(*op, x, b, alpha,
                          [&](const Operand& scaled) { return in_place(*op, x, scaled), x; });
      };
      define.both(name, pure, "other"_a, py::kw_only(), "alpha"_a = 1, doc.c_str());
      define.method(name + "_", changing, "input"_a, "other"_a, py::kw_only(), "alpha"_a = 1,
                    in_place_doc);
    } else if (op->is(kBinary)) {
      const py::arg second(op == &pow_op ? "exponent" : "other");
      const auto pure = [op](const Operand& a, const Operand& b) {
        return op == &pow_op ? pow(a, b) : binary(*op, a, b);
      };
      const auto changing = [op](const Tensor& x, const Operand& b) {
        return in_place(*op, x, b), x;
      };
      define.both(name, pure, second, doc.c_str());
      define.method(name + "_", changing, "input"_a, second, in_place_doc);
    }
  }
}

void define_views(Definer& define, py::module_& module) {
  define.method(
      "view",
      [](const Tensor& x, py::args shape) {
        if (shape.size() == 1 && Py_IS_TYPE(shape[0].ptr(), Py_TYPE(from_dtype(x->dtype).ptr())))
          return view_as_dtype(x, shape[0].cast<DType>());
        return view(x, sizes_in("view", shape));
      },
      "The same elements in another shape, where one size may be -1, or their bits as a dtype.");
  module.attr("reshape") = define.method(
      "reshape",
      [](const Tensor& x, py::args shape) { return reshape(x, sizes_in("reshape", shape)); },
      "As view(), but a copy if the strides allow no view.");
  define.method(
      "expand",
      [](const Tensor& x, py::args shape) { return expand(x, sizes_in("expand", shape)); },
      "A view that repeats dimensions of size 1. A size of -1 stays as it is.");
  module.attr("permute") = define.method(
      "permute",
      [](const Tensor& x, py::args order) { return permute(x, dims_in("permute", order)); },
      "A view with the dimensions in this order.");
  define.both("flatten", flatten, "start_dim"_a = 0, "end_dim"_a = -1,
              "Merge a range of dimensions into one.");
  define.both("transpose", transpose, "dim0"_a, "dim1"_a, "A view with two dimensions exchanged.");
  define.both("unsqueeze", unsqueeze, "dim"_a, "A view with a new dimension of size 1.");
  define.both(
      "squeeze",
      [](const Tensor& x, const Typed<"int | Sequence[int] | None">& dim) {
        Ints dims = dim.is_none() ? Ints() : dims_in("squeeze", py::make_tuple(dim));
        for (int d = 0; dim.is_none() && d < x->rank(); ++d) dims.push_back(d);
        return squeeze(x, dims);
      },
      "dim"_a = py::none(), "A view without these dimensions, or any, where they have size 1.");
  define.both("narrow", narrow, "dim"_a, "start"_a, "length"_a,
              "A view of a range along one dimension.");
  define.both("select", mg::select, "dim"_a, "index"_a,
              "A view of one position along one dimension.");
  define.both(
      "detach", [](const Tensor& x) { return detach(x); }, "The same elements without a history.");
}

void define_copies(Definer& define, py::module_& module) {
  define.method(
      "copy_", [](const Tensor& x, const Operand& source, bool) { return copy_(x, source), x; },
      "input"_a, "src"_a, "non_blocking"_a = false,
      "Overwrite the elements, broadcasting and casting the source.");
  module.def("_overwrite", [](std::string_view name, const Tensor& x, const Tensor& parameter) {
    overwrite(find_op(name), x, parameter);
  });
  module.def("_cast", cast);
  module.def("_transfer", transfer);
  module.def("_arranged_like", arranged_like);
  module.def("_as_new", as_new);
  module.def("_clone",
             [](const Tensor& x, const py::str& format) { return clone(x, format_named(format)); });
  module.def("_contiguous", [](const Tensor& x, const py::str& format) {
    return contiguous(x, format_named(format));
  });
  module.def("_full", [](const Dims& shape, Scalar value, DType dtype, Device device) {
    if (!value.fits(dtype)) fail("full: ", value, " does not fit in a ", dtype, " tensor");
    return full(shape, value, dtype, device);
  });
  module.def("_arange", arange);
  module.def("cat", cat, "tensors"_a, "dim"_a = 0,
             "Join tensors along a dimension that they have.");
  module.def("stack", stack, "tensors"_a, "dim"_a = 0,
             "Join tensors of one shape along a new dimension.");
}

void define_reductions(Definer& define, py::module_& module) {
  module.def("_reduce", [](std::string_view name, const Tensor& x, const Ints& dims, bool keepdim) {
    return reduce(find_op(name), x, dims, keepdim);
  });
  module.def("_statistic", [](std::string_view name, const py::str& kind, const Tensor& x,
                              const Ints& dims, bool keepdim, double parameter, DType dtype) {
    return statistic(name, chosen<Statistic>(kStatistics, kind), x, dims, keepdim, parameter,
                     dtype);
  });
  for (const std::string name : {"weigh", "excess"}) {
    module.def(("_" + name).c_str(), [op = &find_op(name)](const Operand& a, const Operand& b) {
      return binary(*op, a, b);
    });
  }
  const auto reduction = [&](const char* name, Tensor (*function)(const Tensor&, const Ints&, bool),
                             const char* doc) {
    define.both(name, function, "dim"_a = py::none(), "keepdim"_a = false, doc);
  };
  reduction("sum", sum, "The sum over these dimensions, or all. Integers sum as int64.");
  reduction("mean", mean, "The mean over these dimensions, or all.");
  reduction("amax", extremum_of<amax_op>, "The largest value over these dimensions, or all.");
  reduction("amin", extremum_of<amin_op>, "The smallest value over these dimensions, or all.");
  reduction("argmax", position_of<argmax_op>,
            "The first position of the largest value along a dimension, or in the flat tensor.");
  reduction("argmin", position_of<argmin_op>,
            "The first position of the smallest value along a dimension, or in the flat tensor.");
  define.both("softmax", softmax, "dim"_a,
              "Exponentiate, and scale to a sum of 1 along a dimension.");
  define.both("log_softmax", log_softmax, "dim"_a, "The logarithm of softmax(), computed stably.");
}

void define_indexing(Definer& define, py::module_& module) {
  define.both("gather", gather, "dim"_a, "index"_a,
              "Pick an element along a dimension for each index.");
  define.both("index_select", index_select, "dim"_a, "index"_a,
              "Pick whole slices along a dimension.");
  define.both("nonzero", nonzero,
              "A row of coordinates for each element that is not zero. Eager only.");
  module.def("_scatter", scatter);
  module.def("where", where, "condition"_a, "input"_a, "other"_a,
             "Take input where the condition holds, and other elsewhere.");
}

void define_layers(Definer& define, py::module_& module) {
  define.both("matmul", matmul, "other"_a,
              "The matrix product, broadcast over leading dimensions.");
  module.def("linear", linear, "input"_a, "weight"_a, "bias"_a = py::none(),
             "input @ weight.T + bias");
  module.def("_conv2d", conv2d);
  module.def("_max_pool2d", max_pool2d);
  module.def("_dropout", dropout);
  // So that autocast and __torch_function__ see them.
  for (const char* name : {"linear", "_conv2d", "_max_pool2d", "_dropout"})
    module.attr(name) = make_operation(module.attr(name), module.attr(name));
  module.def("_nll_loss", [](const Tensor& x, const Tensor& target, const MaybeTensor& weight,
                             const py::str& reduction, int64_t ignore) {
    return nll_loss(x, target, weight, chosen<Reduction>(kReductions, reduction), ignore);
  });
  module.def("_update_running_statistics", update_running_statistics);
  module.def("_batch_norm", batch_norm);
}

void define_random(py::module_& module) {
  module.def("_random_state", make_random_state);
  module.def("_default_random_state", default_random_state);
  module.def("_uniform", uniform);
  module.def("_normal", normal);
  module.def("_randint", randint);
  module.def("_randperm", randperm);
}

}  // namespace

void define_functions(py::module_& module) {
  Definer define(module);
  define_elementwise(define);
  define_views(define, module);
  define_copies(define, module);
  define_reductions(define, module);
  define_indexing(define, module);
  define_layers(define, module);
  define_random(module);

  module.def("_checked", [](const Tensor& value, const Tensor& condition, const py::str& kind,
                            const char* message) {
    constexpr std::string_view kKinds =
        "RuntimeError ValueError TypeError IndexError AssertionError";
    return checked(value, condition, Error(chosen<ErrorKind>(kKinds, kind), message));
  });
  module.def("promote_types", promote, "type1"_a, "type2"_a, "The smallest dtype that holds both.");
  module.def(
      "can_cast", [](DType from, DType to) { return category(from) <= category(to); }, "from_"_a,
      "to"_a, "Whether a result of one dtype may be stored in a tensor of another.");
  module.def(
      "get_default_dtype", [] { return default_float(); },
      "The dtype that Python's floats, and functions such as zeros(), give.");
  module.def(
      "set_default_dtype",
      [](DType dtype) {
        if (!is_floating(dtype))
          fail<ErrorKind::Type>("set_default_dtype: expected a floating-point dtype, got ", dtype);
        default_float() = dtype;
      },
      "d"_a, "Set that dtype, for all threads.");
  define.method(
      "item", [](const Tensor& x) { return item(x, "item()"); },
      "The only element, as a Python number.");
  module.def("_placement", [](const Tensor& tensor) {
    const Tensor x = devices_known() && !tensor->recorder ? lifted(tensor) : tensor;
    if (x->strides.size() != x->rank()) {
      fail<ErrorKind::Trace>(
          "a variable has no strides until its program runs. Call contiguous() "
          "or reshape() without asking first");
    }
    py::tuple strides(x->rank());
    for (int d = 0; d < x->rank(); ++d) strides[d] = x->strides[d];
    return std::tuple(strides, x->is_contiguous(), x->is_channels_last());
  });
}

}  // namespace mg::python

#include <bit>
#include <cstring>
#include <unordered_map>

#include "cpu/thread_pool.h"
#include "python/binding.h"

// Tells, at the speed of memory, whether anything has changed in a data set.
namespace mg::python {
namespace {

// One to one in either argument, so a single changed word always shows.
uint64_t stirred(uint64_t sum, uint64_t word) {
  return std::rotl((sum ^ word) * 0x9E3779B97F4A7C15, 29);
}

// It fetches what is at `next` meanwhile, since samples lie all over the memory.
uint64_t checksum_of(std::span<const char> bytes, uint64_t sum, const char* next) {
  uint64_t lanes[8] = {};  // which do not wait for each other
  size_t at = 0;
  for (uint64_t word; at + sizeof lanes <= bytes.size(); at += sizeof lanes) {
    __builtin_prefetch(next + at);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      std::memcpy(&word, &bytes[at + 8 * i], 8);
      lanes[i] = stirred(lanes[i], word);
    }
  }
  for (; at < bytes.size(); ++at) sum = stirred(sum, bytes[at]);
  for (uint64_t lane : lanes) sum = stirred(sum, lane);
  return sum;
}

class Checksum {
 public:
  explicit Checksum(py::handle stand_in) : stand_in_(stand_in) {}

  Typed<"int | None"> of(py::handle value) {
    for (add(value); !waiting_.empty();) {
      const py::object next = std::move(waiting_.back());
      waiting_.pop_back();
      if (open(next)) continue;
      if (stand_in_.is_none()) return py::object(py::none());
      read_pieces();  // before Python code runs, which might move them
      add(stand_in_(next));
    }
    read_pieces();
    return py::object(py::int_(stirred(sum_, sum_of_pieces_)));
  }

 private:
  static constexpr size_t kPieceBytes = 64 << 10, kWaitingBytes = 8 << 20;

  void add(py::handle value) {
    PyObject* const object = value.ptr();
    uint64_t word = ++count_;
    if (PyFloat_CheckExact(object)) {
      word = ~std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object));
    } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
      int overflow;
      word = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (overflow) word = py::hash(value);
    } else if (PyUnicode_CheckExact(object) || value.is_none()) {
      word = py::hash(value);
    } else {
      // What is shared, or lies on a cycle, is read once. A sample is not worth remembering.
      const bool is_sample = opened_ == 1 && PyTuple_CheckExact(object) && Py_SIZE(object) < 8;
      auto held = py::reinterpret_borrow<py::object>(value);
      if (Py_REFCNT(object) > 2 && !is_sample)
        word = seen_.try_emplace(object, word, held).first->second.first;
      if (word == count_) waiting_.push_back(std::move(held));
    }
    sum_ = stirred(sum_, word);
  }

  // Returns false for an object that needs a stand-in.
  bool open(const py::object& value) {
    PyObject* const object = value.ptr();
    ++opened_;
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
        add(PySequence_Fast_GET_ITEM(object, i));
    } else if (PyAnySet_CheckExact(object)) {
      for (py::handle item : value) add(item);
    } else if (PyDict_CheckExact(object)) {
      for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(value)) add(key), add(item);
    } else if (is_tensor(object)) {
      const Tensor& x = unwrap(object);
      if (stand_in_.is_none() || x->recorder || !x->device().is_host() || !x->is_contiguous())
        return false;
      add_bytes(value, x->data(), byte_size(x->shape, x->dtype));
    } else {
      // A memmap is a class of Python's, and is not read.
      const std::string_view kind = Py_TYPE(object)->tp_name;
      if (!kind.starts_with("numpy.") && !PyBytes_CheckExact(object)) return false;
      Py_buffer buffer;
      if (PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) != 0) return PyErr_Clear(), false;
      add_bytes(value, buffer.buf, buffer.len);
      PyBuffer_Release(&buffer);
    }
    sum_ = stirred(sum_, count_);
    return true;
  }

  void add_bytes(const py::object& owner, const void* data, size_t size) {
    for (size_t at = 0; at < size; at += kPieceBytes)
      pieces_.emplace_back(static_cast<const char*>(data) + at, std::min(kPieceBytes, size - at));
    owners_.push_back(owner);
    if ((bytes_ += size + 64) > kWaitingBytes) read_pieces();
  }

  void read_pieces() {
    std::atomic<uint64_t> total = 0;
    const int64_t grain = pieces_.size() * 2 * kPieceBytes / (bytes_ + 1) + 1;
    cpu::parallel_for(pieces_.size(), grain, [&](int64_t begin, int64_t end) {
      uint64_t part = 0;
      for (int64_t i = begin; i < end; ++i) {
        const bool fetches = i + 1 < end && pieces_[i + 1].size() >= pieces_[i].size();
        part += checksum_of(pieces_[i], pieces_read_ + i, pieces_[i + fetches].data());
      }
      total += part;
    });
    sum_of_pieces_ += total, pieces_read_ += pieces_.size();
    pieces_.clear(), owners_.clear(), bytes_ = 0;
  }

  py::handle stand_in_;
  uint64_t sum_ = 0, count_ = 0, opened_ = 0, sum_of_pieces_ = 0, pieces_read_ = 0, bytes_ = 0;
  std::vector<py::object> waiting_, owners_;
  std::unordered_map<PyObject*, std::pair<uint64_t, py::object>> seen_;
  std::vector<std::span<const char>> pieces_;
};

}  // namespace

void define_checksums(py::module_& module) {
  // Of all that the value leads to. `stand_in` gives what to read for an object other than a
  // number, a text, a dense array or a built-in container. Without it, that or a tensor gives None.
  module.def(
      "_checksum",
      [](py::handle value, py::handle stand_in) { return Checksum(stand_in).of(value); },
      py::arg("value"), py::arg("stand_in") = py::none());
}

}  // namespace mg::python

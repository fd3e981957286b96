// Calls from eager Python, which skip the dispatcher when it would have nothing to add.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

#include "torch/autograd.h"

namespace fused_norm {

// Fills a call's fields from Python objects, and then from keywords that are in the fields' order.
// Other fields keep their defaults.
class ArgumentReader {
 public:
  ArgumentReader(PyObject* const* objects, Py_ssize_t count, PyObject* keywords = nullptr)
      : next_(objects),
        end_(objects + count),
        keywords_(keywords),
        unread_(keywords == nullptr ? 0 : PyDict_GET_SIZE(keywords)) {}

  template <class T>
  void operator()(const Parameter& parameter, T& field) {
    culprit_ = next_ == end_ ? take_keyword(parameter) : *next_++;
    if (culprit_ == nullptr) return;
    expected_ = nullptr;
    read(culprit_, field);
    if (expected_ != nullptr && error_.empty()) {
      error_ = c10::str(parameter.label, " is of type ", Py_TYPE(culprit_)->tp_name,
                        "; it must be ", expected_);
    }
  }

  // Whether all tensors are ordinary ones, and no mode, transform, tracer or profiler is active.
  bool may_skip_dispatcher() const {
    using c10::DispatchKey;
    constexpr c10::DispatchKeySet kOrdinary(
        {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::BackendSelect,
         DispatchKey::ADInplaceOrView, DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA,
         DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
    return !special_ &&
           kOrdinary.isSupersetOf(keys_ | c10::impl::tls_local_dispatch_key_set().included_) &&
           !at::impl::torch_function_mode_enabled() && !at::hasCallbacks();
  }

  void throw_if_mistyped(const char* function) const {
    TORCH_CHECK_TYPE(error_.empty(), function, ": ", error_);
  }

  // Whether every argument was read, and none is mistyped or missing.
  bool fits_schema() const { return next_ == end_ && unread_ == 0 && !missing_ && error_.empty(); }

 private:
  PyObject* take_keyword(const Parameter& parameter) {
    Py_ssize_t place = place_;
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    if (unread_ > 0 && PyDict_Next(keywords_, &place, &name, &value) != 0 &&
        PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, parameter.name) == 0) {
      place_ = place;
      --unread_;
      return value;
    }
    missing_ |= parameter.need != Need::kOptional;
    return nullptr;
  }

  void read(PyObject* object, at::Tensor& field) {
    if (object == Py_None) return;
    if (!THPVariable_CheckExact(object)) {
      if (!THPVariable_Check(object)) return mistyped(object, "a Tensor");
      special_ = true;
    }
    field = THPVariable_Unpack(object);
    keys_ = keys_ | field.key_set();
  }

  // Python has made it a list.
  void read(PyObject* object, std::vector<at::Tensor>& field) {
    if (!PyList_Check(object)) return mistyped(object, "a list");
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object) && expected_ == nullptr; ++i)
      read(culprit_ = PyList_GET_ITEM(object, i), field.emplace_back());
  }

  void read(PyObject* object, std::string& field) {
    const char* text = PyUnicode_Check(object) ? PyUnicode_AsUTF8(object) : nullptr;
    if (text == nullptr) return mistyped(object, "a str");
    field = text;
  }

  void read(PyObject* object, bool& field) {
    field = object == Py_True;
    if (!PyBool_Check(object)) mistyped(object, "a bool");
  }

  void read(PyObject* object, double& field) {
    // float(tensor) would synchronise, and be frozen into a CUDA graph.
    if (!PyFloat_Check(object) && THPVariable_Check(object)) {
      expected_ = "a number";
    } else if (!PyFloat_Check(object) && is_symbolic(object)) {
      special_ = true;
    } else if (field = PyFloat_AsDouble(object); field == -1 && PyErr_Occurred()) {
      mistyped(object, "a number");
    }
  }

  void read(PyObject* object, int64_t& field) {
    if (!PyLong_Check(object) && is_symbolic(object)) {
      special_ = true;
    } else if (field = PyLong_AsLongLong(object); field == -1 && PyErr_Occurred()) {
      mistyped(object, "an int");
    }
  }

  void read(PyObject* object, at::ScalarType& field) {
    if (!THPDtype_Check(object)) return mistyped(object, "a torch.dtype");
    field = reinterpret_cast<THPDtype*>(object)->scalar_type;
  }

  template <unsigned kInline>
  void read(PyObject* object, c10::SmallVector<c10::SymInt, kInline>& field) {
    const bool sequence = PyTuple_Check(object) || PyList_Check(object);
    for (Py_ssize_t i = 0; i < (sequence ? PySequence_Fast_GET_SIZE(object) : 1); ++i) {
      int64_t size = 0;
      read(sequence ? PySequence_Fast_GET_ITEM(object, i) : object, size);
      field.emplace_back(size);
    }
    if (expected_ != nullptr) expected_ = "an int or a sequence of ints";
  }

  template <class T>
  void read(PyObject* object, std::optional<T>& field) {
    if (object != Py_None) read(object, field.emplace());
  }

  static bool is_symbolic(PyObject* object) {
    return torch::is_symint(object) || torch::is_symfloat(object);
  }

  void mistyped(PyObject* object, const char* expected) {
    PyErr_Clear();
    // Stand-ins for tensors, such as torch.fx's proxies, are the registered operator's to judge.
    if (PyObject_HasAttrString(object, "__torch_function__")) {
      special_ = true;
    } else {
      expected_ = expected;
    }
  }

  PyObject* const* next_;
  PyObject* const* end_;
  PyObject* keywords_;
  Py_ssize_t unread_;     // keywords
  Py_ssize_t place_ = 0;  // of the next one
  bool missing_ = false;
  c10::DispatchKeySet keys_;
  bool special_ = false;
  const char* expected_ = nullptr;
  PyObject* culprit_ = nullptr;  // if `expected_` is set
  std::string error_;
};

template <class Call>
Tensors run_past_dispatcher(Call& call, const Tensors& tracked = {}, const Tensors& targets = {}) {
  const pybind11::gil_scoped_release release;
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return call.run();
  };
  Tensors outputs = tracked.empty() ? run() : forward_only(call.name(), tracked, run);
  bump_versions(targets);
  return outputs;
}

// A new pybind11::tuple or pybind11::list.
template <class Sequence>
PyObject* wrap_all(Tensors outputs) {
  Sequence sequence(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    PyObject* tensor = THPVariable_Wrap(std::move(outputs[i]));
    if (tensor == nullptr) return nullptr;
    PySequence_Fast_ITEMS(sequence.ptr())[i] = tensor;
  }
  return sequence.release().ptr();
}

// Runs a call that has been read. Returns one tensor, a tuple of several, or None if the call
// must go through its registered operator.
template <class Call>
PyObject* run_eagerly(Call& call, const ArgumentReader& reader, const Tensors& targets = {}) {
  reader.throw_if_mistyped(call.name());
  if (!reader.may_skip_dispatcher()) Py_RETURN_NONE;
  const Tensors tracked = tracked_inputs(call);
  if (!targets.empty() &&
      (!tracked.empty() || std::any_of(targets.begin(), targets.end(), is_tracked))) {
    Py_RETURN_NONE;
  }
  Tensors outputs = run_past_dispatcher(call, tracked, targets);
  if (outputs.size() == 1) return THPVariable_Wrap(std::move(outputs[0]));
  return wrap_all<pybind11::tuple>(std::move(outputs));
}

}  // namespace fused_norm

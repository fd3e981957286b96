// A cache key for a fused module's call, which Python would take as long to make as the call takes.
#pragma once

#include <Python.h>

namespace fused_norm {

// Bytes that differ between calls whenever one of these does: the state of autocast, and each
// argument's dtype, device type, rank, last size, order in memory, and having the first's shape.
// None unless every argument is None or an ordinary tensor, and TorchScript is not tracing.
PyObject* kinds(PyObject*, PyObject* const* objects, Py_ssize_t count);

}  // namespace fused_norm

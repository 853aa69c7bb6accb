#ifndef TIEPOINT_PYTHON_BINDING_COPY_H_
#define TIEPOINT_PYTHON_BINDING_COPY_H_

#include <nanobind/nanobind.h>

namespace tiepoint::python {

// Following a run, and copying and amending checkpoints.
void BindCopy(nanobind::module_& module);

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_COPY_H_

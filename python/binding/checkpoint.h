#ifndef TIEPOINT_PYTHON_BINDING_CHECKPOINT_H_
#define TIEPOINT_PYTHON_BINDING_CHECKPOINT_H_

#include <nanobind/nanobind.h>

namespace tiepoint::python {

// An open checkpoint, and its plain values.
void BindCheckpoint(nanobind::module_& module);

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_CHECKPOINT_H_

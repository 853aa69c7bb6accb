#ifndef TIEPOINT_PYTHON_BINDING_CONVERT_H_
#define TIEPOINT_PYTHON_BINDING_CONVERT_H_

#include <nanobind/nanobind.h>

namespace tiepoint::python {

// Defines what Python's importer and integrations use of convert/.
void BindConvert(nanobind::module_& module);

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_CONVERT_H_

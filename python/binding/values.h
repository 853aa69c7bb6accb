#ifndef TIEPOINT_PYTHON_BINDING_VALUES_H_
#define TIEPOINT_PYTHON_BINDING_VALUES_H_

#include <nanobind/nanobind.h>

#include "tiepoint/shard/value.h"

namespace tiepoint::python {

// Converts between a Value and the plain tree that tiepoint/_core/tree.py describes.
Value ValueFromTree(nanobind::handle tree);
nanobind::object TreeFromValue(const Value& value);

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_VALUES_H_

#ifndef TIEPOINT_PYTHON_BINDING_AFTER_TRAINING_H_
#define TIEPOINT_PYTHON_BINDING_AFTER_TRAINING_H_

#include <nanobind/nanobind.h>

namespace tiepoint::python {

// Averages, stats and the overview of many runs.
void BindAfterTraining(nanobind::module_& module);

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_AFTER_TRAINING_H_

#ifndef TIEPOINT_PYTHON_BINDING_CALLS_H_
#define TIEPOINT_PYTHON_BINDING_CALLS_H_

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tiepoint/client/options.h"

namespace tiepoint::python {

namespace nb = nanobind;

// In seconds.
using Timeout = std::optional<double>;

// For paths and targets, which need not be UTF-8.
inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes ToBytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Raises the tiepoint.Error for a failure. Needs the GIL.
[[noreturn]] void Raise(const absl::Status& status);

// The reverse: a failure with the code and kind that `label` stands for.
absl::Status StatusFromLabel(std::string_view label, std::string_view message);

// Where the call that this thread is in keeps an exception such as Ctrl-C's, to raise it at its
// end.
inline thread_local std::optional<nb::python_error>* current_interruption = nullptr;

// Runs `call` with the GIL, on any thread. It returns None, or the label and message of a failure.
absl::Status CallForStatus(absl::FunctionRef<nb::object()> call);

inline void Unwrap(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}

// Runs `call` without the GIL. Returns its value, or raises its failure.
template <typename Call>
auto Run(const Call& call) {
  return Unwrap([&] {
    const nb::gil_scoped_release released;
    return call();
  }());
}

// Like Run, for a call that takes WaitOptions. Python's signal handlers run while it waits, and
// if one raises, as Ctrl-C's does, the call ends with that exception. So does `watch`, unless it is
// None, with the bytes done and the total as far as they are known.
template <typename Call>
auto RunInterruptibly(std::optional<double> timeout_seconds, const Call& call,
                      nb::handle watch = nb::none()) {
  std::optional<nb::python_error> interruption;
  const absl::Cleanup restore = [outer = std::exchange(current_interruption, &interruption)] {
    current_interruption = outer;
  };
  std::pair<int64_t, int64_t> bytes;
  WaitOptions wait{.on_progress = [&bytes](int64_t done, int64_t total) { bytes = {done, total}; }};
  if (timeout_seconds) wait.timeout = absl::Seconds(*timeout_seconds);
  wait.interrupted = [&] {
    const nb::gil_scoped_acquire held;
    if (!interruption && PyErr_CheckSignals() != 0) interruption.emplace();
    try {
      if (!interruption && !watch.is_none()) watch(bytes.first, bytes.second);
    } catch (nb::python_error& error) {
      interruption.emplace(std::move(error));
    }
    return interruption.has_value();
  };
  auto result = [&] {
    const nb::gil_scoped_release released;
    return call(wait);
  }();
  if (interruption) throw std::move(*interruption);
  return Unwrap(std::move(result));
}

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_CALLS_H_

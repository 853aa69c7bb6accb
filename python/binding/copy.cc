#include "python/binding/copy.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/status_macros.h"
#include "client/embedded/bootstrap.h"
#include "client/run/follower.h"
#include "client/run/run_backend.h"
#include "copy/copy.h"
#include "copy/mirror.h"
#include "google/protobuf/util/time_util.h"
#include "python/binding/calls.h"

namespace tiepoint::python {
namespace {

using Timeout = std::optional<double>;

std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// `wait` must outlive the result.
Progress ProgressOf(const WaitOptions& wait) {
  return [&wait](int64_t done, int64_t total) {
    wait.on_progress(done, total);
    return wait.interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
  };
}

// `after` is the sequence number and the time in microseconds of a commit.
std::unique_ptr<Follower> Follow(const nb::bytes& target, const ConnectOptions& connect, int held,
                                 std::optional<std::pair<int64_t, int64_t>> after) {
  const std::string text = FromBytes(target);
  std::optional<v1::Manifest> last;
  if (after) {
    last.emplace().set_sequence(after->first);
    *last->mutable_time() =
        google::protobuf::util::TimeUtil::MicrosecondsToTimestamp(after->second);
  }
  return Run([&]() -> absl::StatusOr<std::unique_ptr<Follower>> {
    TP_ASSIGN_OR_RETURN(auto run, MakeBackend(text, connect));
    return std::make_unique<Follower>(std::move(run), held, std::move(last));
  });
}

std::unique_ptr<Mirror> MirrorBetween(const nb::bytes& source, const nb::bytes& target,
                                      const JobOptions& options) {
  const std::string from = FromBytes(source);
  const std::string to = FromBytes(target);
  return Run([&] { return Mirror::Between(from, to, options.connect, RetentionOf(options)); });
}

}  // namespace

void BindCopy(nb::module_& module) {
  nb::class_<Follower>(module, "Follower")
      .def_static("of", &Follow)
      .def("next", [](Follower& self, Timeout timeout, nb::handle watch) {
        return RunInterruptibly(
            timeout, [&](const WaitOptions& wait) { return self.Next(wait); }, watch);
      });
  module.def("await_latest", [](const nb::bytes& target, const ConnectOptions& connect,
                                Timeout timeout, nb::handle watch) {
    const std::string text = FromBytes(target);
    const auto run = Run([&] { return MakeBackend(text, connect); });
    return RunInterruptibly(
        timeout, [&](const WaitOptions& wait) { return AwaitLatest(run, wait); }, watch);
  });

  nb::class_<Mirror>(module, "Mirror")
      .def_static("between", &MirrorBetween)
      .def("copy_next", [](Mirror& self, Timeout timeout, nb::handle watch) {
        return RunInterruptibly(
            timeout, [&](const WaitOptions& wait) { return self.CopyNext(wait, ProgressOf(wait)); },
            watch);
      });

  module.def("copy", [](const Checkpoint& source, const nb::bytes& target, const std::string& name,
                        const ConnectOptions& connect, bool overwrite, nb::handle watch) {
    const std::string text = FromBytes(target);
    return RunInterruptibly(
        {},
        [&](const WaitOptions& wait) {
          return Copy(source, text, name, connect, overwrite, ProgressOf(wait));
        },
        watch);
  });

  module.def("amend",
             [](const nb::bytes& folder, const std::string& name, const ConnectOptions& connect) {
               const std::string text = FromBytes(folder);
               return Run([&] { return AmendIn(text, name, connect); });
             });
}

}  // namespace tiepoint::python

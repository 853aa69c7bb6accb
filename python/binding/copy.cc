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

#include "client/run/follower.h"
#include "client/run/run_backend.h"
#include "copy/copy.h"
#include "python/binding/calls.h"
#include "tiepoint/copy/copying.h"

namespace tiepoint::python {
namespace {

// `after` is the sequence number and the time in microseconds of a commit.
std::unique_ptr<CommitStream> Follow(const nb::bytes& target, const ConnectOptions& connect,
                                     int hold, std::optional<std::pair<int64_t, int64_t>> after) {
  const std::string text = FromBytes(target);
  std::optional<Info> last;
  if (after) last = {.sequence = after->first, .time = absl::FromUnixMicros(after->second)};
  return Run([&] { return CommitStream::Follow(text, connect, last, hold); });
}

std::unique_ptr<CommitStream> MirrorTo(const nb::bytes& source, const nb::bytes& target,
                                       const JobOptions& options) {
  const std::string from = FromBytes(source);
  const std::string to = FromBytes(target);
  return Run([&] { return CommitStream::MirrorTo(from, to, options); });
}

}  // namespace

void BindCopy(nb::module_& module) {
  nb::class_<CommitStream>(module, "CommitStream")
      .def_static("follow", &Follow)
      .def_static("mirror_to", &MirrorTo)
      .def("next", [](CommitStream& self, Timeout timeout, nb::handle watch) {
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

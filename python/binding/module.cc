// tiepoint._native: the C++ client, call for call. tiepoint/_native.pyi gives its types.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/preemption/stop_signals.h"
#include "nanobind/stl/pair.h"
#include "python/binding/after_training.h"
#include "python/binding/calls.h"
#include "python/binding/checkpoint.h"
#include "python/binding/convert.h"
#include "python/binding/copy.h"
#include "python/binding/state.h"
#include "python/binding/warnings.h"
#include "shard/plan/tie_groups.h"
#include "store/open_storage.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/client/run_client.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/shard/value.h"

namespace tiepoint::python {
namespace {

// The name and the id of a CheckpointRef.
using Ref = std::pair<std::string, std::string>;

CheckpointRef ToRef(const Ref& ref) { return {ref.first, ref.second}; }

// Binds a method of RunClient that takes a checkpoint and nothing else.
template <auto Method>
auto CallWithRef(const RunClient& self, const Ref& ref) {
  return Run([&] { return (self.*Method)(ToRef(ref)); });
}

nb::list TakeMessages(const std::function<void(const std::string&)>& sink) {
  nb::list messages;
  if (const auto* queue = sink.target<WarningQueue>()) {
    for (const std::string& text : queue->Take())
      messages.append(nb::bytes(text.data(), text.size()));
  }
  return messages;
}

void BindOptions(nb::module_& module) {
  nb::class_<ConnectOptions>(module, "ConnectOptions")
      .def("__init__",
           [](ConnectOptions* self, double timeout, bool grpc_only, std::string token) {
             new (self) ConnectOptions{.timeout = absl::Seconds(timeout),
                                       .transport = grpc_only ? Transport::kGrpc : Transport::kAuto,
                                       .token = std::move(token),
                                       .on_warning = WarningQueue(),
                                       .on_event = WarningQueue()};
           })
      .def("take_warnings",
           [](const ConnectOptions& self) { return TakeMessages(self.on_warning); })
      .def("take_events", [](const ConnectOptions& self) { return TakeMessages(self.on_event); });

  module.def("join_ties", [](size_t count, const std::vector<std::vector<int>>& groups) {
    std::vector<NumberedTie> ties;
    ties.reserve(groups.size());
    for (const std::vector<int>& names : groups) ties.push_back({names});
    return JoinTies(count, ties);
  });
  module.def("outlive_notices", [](pid_t rank, const std::vector<int>& signals) {
    Run([&] { return StopSignals::Outlive(rank, signals); });
  });
  module.def("expand_home", [](const nb::bytes& path) {
    const std::string expanded = ExpandHome({path.c_str(), path.size()});
    return nb::bytes(expanded.data(), expanded.size());
  });

  nb::class_<JobOptions>(module, "JobOptions")
      .def(nb::init<>())
      .def_rw("rank", &JobOptions::rank)
      .def_rw("world_size", &JobOptions::world_size)
      .def_rw("job_id", &JobOptions::job_id)
      .def_rw("coordinator", &JobOptions::coordinator)
      .def_rw("single_host", &JobOptions::single_host)
      .def_rw("advertised_host", &JobOptions::advertised_host)
      .def_rw("keep_last", &JobOptions::keep_last)
      .def_rw("keep_best", &JobOptions::keep_best)
      .def_rw("best_metric", &JobOptions::best_metric)
      .def_rw("best_is_highest", &JobOptions::best_is_highest)
      .def_rw("keep_every", &JobOptions::keep_every)
      .def_rw("keep_state", &JobOptions::keep_state)
      .def_rw("memory", &JobOptions::memory)
      .def_rw("save_every_steps", &JobOptions::save_every_steps)
      .def("save_every_seconds",
           [](JobOptions& self, double seconds) { self.save_every_time = absl::Seconds(seconds); })
      .def_rw("stop_on", &JobOptions::stop_on)
      .def("rescue_with",
           [](JobOptions& self, const nb::bytes& program, bool with_parity) {
             self.rescue = true;
             self.with_parity = with_parity;
             self.keeper_program.assign(program.c_str(), program.size());
           })
      .def_rw("connect", &JobOptions::connect);

  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::init<>())
      .def_rw("step", &SaveOptions::step)
      .def_rw("metrics", &SaveOptions::metrics)
      .def_rw("overwrite", &SaveOptions::overwrite)
      .def_rw("max_file_size", &SaveOptions::max_file_size)
      .def_rw("replaces", &SaveOptions::replaces)
      // The caller keeps `copy` alive until the save has ended.
      .def("report_copied_to", [](SaveOptions& self, nb::handle copy) {
        self.on_copied = [copy] { return CallForStatus([&] { return copy.attr("on_copied")(); }); };
      });
}

nb::list NamePairs(const std::vector<TensorName>& names) {
  nb::list pairs;
  for (const TensorName& name : names) pairs.append(nb::make_tuple(name.part, name.name));
  return pairs;
}

void BindResults(nb::module_& module) {
  nb::class_<TieGroup>(module, "TieGroup")
      .def_ro("part", &TieGroup::part)
      .def_ro("names", &TieGroup::names);

  nb::class_<Info>(module, "Info")
      .def_ro("name", &Info::name)
      .def_prop_ro("path", [](const Info& i) { return nb::bytes(i.path.data(), i.path.size()); })
      .def_ro("id", &Info::id)
      .def_ro("sequence", &Info::sequence)
      .def_prop_ro("time",
                   [](const Info& i) { return absl::ToDoubleSeconds(i.time - absl::UnixEpoch()); })
      .def_ro("step", &Info::step)
      .def_ro("metrics", &Info::metrics)
      .def_ro("world_size", &Info::world_size)
      .def_ro("size", &Info::size)
      .def_ro("parts", &Info::parts)
      .def_ro("ties", &Info::ties)
      .def_ro("pinned", &Info::pinned)
      .def_ro("copied", &Info::copied)
      .def_ro("rescued", &Info::rescued)
      .def_ro("abandoned", &Info::abandoned)
      .def_ro("in_memory", &Info::in_memory)
      .def_ro("stripped", &Info::stripped)
      .def_ro("averaged", &Info::averaged)
      .def_prop_ro("diverged", [](const Info& i) { return NamePairs(i.diverged); })
      .def_prop_ro("nan",
                   [](const Info& i) -> nb::object {
                     return i.nan ? nb::object(NamePairs(*i.nan)) : nb::none();
                   })
      .def_prop_ro("timings",
                   [](const Info& i) -> nb::object {
                     if (!i.timings) return nb::none();
                     const auto seconds = absl::ToDoubleSeconds;
                     return nb::make_tuple(seconds(i.timings->blocked), seconds(i.timings->waiting),
                                           seconds(i.timings->writing),
                                           seconds(i.timings->committing), i.timings->bytes,
                                           i.timings->writers);
                   })
      .def_prop_ro("damage",
                   [](const Info& i) { return nb::bytes(i.damage.data(), i.damage.size()); });

  nb::class_<Loaded>(module, "Loaded")
      .def_prop_ro("unexpected", [](const Loaded& self) { return NamePairs(self.unexpected); })
      .def_ro("unused_state", &Loaded::unused_state)
      .def_ro("resized", &Loaded::resized);
}

void BindRunClient(nb::module_& module) {
  nb::class_<RunClient>(module, "RunClient")
      .def_static("connect",
                  [](const nb::bytes& target, const ConnectOptions& options) {
                    const std::string text(target.c_str(), target.size());
                    return Run([&] { return RunClient::Connect(text, options); });
                  })
      .def("list", [](const RunClient& self) { return Run([&] { return self.List(); }); })
      .def("latest",
           [](const RunClient& self, bool with_state) {
             return Run([&] { return with_state ? self.LatestWithState() : self.Latest(); });
           })
      .def("open", &CallWithRef<&RunClient::Open>)
      .def("verify",
           [](const RunClient& self, const Ref& ref, Timeout timeout, nb::handle watch) {
             RunInterruptibly(
                 timeout,
                 [&](const WaitOptions& wait) {
                   return self.Verify(ToRef(ref), wait, wait.on_progress);
                 },
                 watch);
           })
      .def("strip",
           [](const RunClient& self, const Ref& ref, nb::handle watch) {
             return RunInterruptibly(
                 {}, [&](const WaitOptions& wait) { return self.Strip(ToRef(ref), wait); }, watch);
           })
      .def("prune", [](const RunClient& self,
                       const std::string& name) { Run([&] { return self.Prune(name); }); })
      .def("prune_to_last",
           [](const RunClient& self, int count, const std::vector<std::string>& keep,
              const std::string& prefix) {
             Run([&] { return self.PruneToLast(count, keep, prefix); });
           })
      .def("delete", &CallWithRef<&RunClient::Delete>)
      .def("roll_back", &CallWithRef<&RunClient::RollBack>)
      .def("pin", &CallWithRef<&RunClient::Pin>)
      .def("unpin", &CallWithRef<&RunClient::Unpin>);
}

// `broadcast` is None or a function from bytes to bytes. What it raises ends the call.
std::unique_ptr<Checkpointer> Join(const nb::bytes& target, JobOptions options,
                                   const std::optional<nb::callable>& broadcast) {
  std::optional<nb::python_error> failure;
  if (broadcast) {
    options.broadcast = [&](const std::string& message) -> absl::StatusOr<std::string> {
      const nb::gil_scoped_acquire held;
      try {
        const auto answer =
            nb::cast<nb::bytes>((*broadcast)(nb::bytes(message.data(), message.size())));
        return std::string(answer.c_str(), answer.size());
      } catch (nb::python_error& error) {
        failure.emplace(std::move(error));
        return absl::AbortedError("the rendezvous failed");
      }
    };
  }
  const std::string text(target.c_str(), target.size());
  auto joined = [&] {
    const nb::gil_scoped_release released;
    return Checkpointer::Join(text, options);
  }();
  // An earlier failure of this rank comes first, but not before Ctrl-C.
  if (failure && (absl::IsAborted(joined.status()) || !failure->matches(PyExc_Exception)))
    throw std::move(*failure);
  return Unwrap(std::move(joined));
}

// Binds Save, SaveAsync or Snapshot.
template <auto Method>
auto CallSave(Checkpointer& self, const std::string& name, const State& state, SaveOptions options,
              Timeout timeout, nb::handle watch) {
  return RunInterruptibly(
      timeout,
      [&](const WaitOptions& wait) {
        options.wait = wait;
        return (self.*Method)(name, state, options);
      },
      watch);
}

void BindCheckpointer(nb::module_& module) {
  nb::class_<PendingSave>(module, "PendingSave")
      .def("wait", [](const PendingSave& self) { return Run([&] { return self.Wait(); }); })
      .def("cancel", &PendingSave::Cancel, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Checkpointer>(module, "Checkpointer")
      .def_static("join", &Join)
      .def("save", &CallSave<&Checkpointer::Save>)
      .def("save_async", &CallSave<&Checkpointer::SaveAsync>)
      .def("snapshot", &CallSave<&Checkpointer::Snapshot>)
      .def("is_ready_for_snapshot",
           [](Checkpointer& self, Timeout timeout) {
             return RunInterruptibly(
                 timeout, [&](const WaitOptions& wait) { return self.IsReadyForSnapshot(wait); });
           })
      .def("skip_snapshot", &Checkpointer::SkipSnapshot, nb::call_guard<nb::gil_scoped_release>())
      .def("request_rescue", &Checkpointer::RequestRescue)
      .def("should_save",
           [](Checkpointer& self, int64_t step) {
             return RunInterruptibly(
                 {}, [&](const WaitOptions& wait) { return self.ShouldSave(step, wait); });
           })
      .def("should_stop", &Checkpointer::ShouldStop)
      .def("request_stop", &Checkpointer::RequestStop)
      .def("stop_on",
           [](Checkpointer& self, const std::vector<int>& signals) {
             Run([&] { return self.StopOn(signals); });
           })
      .def("await_earlier_rescue",
           [](Checkpointer& self) {
             RunInterruptibly(
                 {}, [&](const WaitOptions& wait) { return self.AwaitEarlierRescue(wait); });
           })
      .def(
          "prepare",
          [](Checkpointer& self, int64_t bytes, const std::optional<nb::handle>& copier) {
            const auto pinner = copier ? CopierBehind(*copier) : nullptr;
            RunInterruptibly(
                {}, [&](const WaitOptions& wait) { return self.Prepare(bytes, wait, pinner); });
          },
          nb::arg(), nb::arg() = nb::none())
      .def("wait_copied",
           [](Checkpointer& self) {
             RunInterruptibly({}, [&](const WaitOptions& wait) { return self.WaitCopied(wait); });
           })
      .def("wait",
           [](Checkpointer& self) {
             RunInterruptibly({}, [&](const WaitOptions& wait) { return self.Wait(wait); });
           })
      .def("begin_training",
           [](Checkpointer& self, const std::optional<Ref>& from, nb::handle watch) {
             const std::optional<Info> info =
                 from ? std::optional(Info{.name = from->first, .id = from->second}) : std::nullopt;
             RunInterruptibly(
                 {}, [&](const WaitOptions& wait) { return self.BeginTraining(info, wait); },
                 watch);
           })
      .def("end_training",
           [](Checkpointer& self, Timeout timeout) {
             RunInterruptibly(timeout,
                              [&](const WaitOptions& wait) { return self.EndTraining(wait); });
           })
      .def("roll_back",
           [](Checkpointer& self, const Ref& ref, Timeout timeout) {
             return RunInterruptibly(
                 timeout, [&](const WaitOptions& wait) { return self.RollBack(ToRef(ref), wait); });
           })
      .def("gather",
           [](Checkpointer& self, const std::string& topic, const nb::bytes& own, Timeout timeout) {
             const std::string_view bytes(own.c_str(), own.size());
             const auto gathered = RunInterruptibly(
                 timeout, [&](const WaitOptions& wait) { return self.Gather(topic, bytes, wait); });
             nb::dict by_rank;
             for (const auto& [rank, one] : gathered)
               by_rank[nb::int_(rank)] = nb::bytes(one.data(), one.size());
             return by_rank;
           })
      .def("latest",
           [](Checkpointer& self, bool with_state, bool in_memory, Timeout timeout,
              nb::handle watch) {
             return RunInterruptibly(
                 timeout,
                 [&](const WaitOptions& wait) {
                   if (in_memory) return self.LatestInMemory(with_state, wait);
                   return with_state ? self.LatestWithState(wait) : self.Latest(wait);
                 },
                 watch);
           })
      .def("open",
           [](Checkpointer& self, const Ref& ref, bool in_memory, Timeout timeout,
              nb::handle watch) {
             return RunInterruptibly(
                 timeout,
                 [&](const WaitOptions& wait) {
                   return in_memory ? self.Open(ToRef(ref), wait)
                                    : self.OpenCommitted(ToRef(ref), wait);
                 },
                 watch);
           })
      .def("load",
           [](Checkpointer& self, const Checkpoint& checkpoint, const State& state, bool strict,
              std::optional<bool> voids_snapshot, Timeout timeout, nb::handle watch) {
             return RunInterruptibly(
                 timeout,
                 [&](const WaitOptions& wait) {
                   return self.Load(checkpoint, state,
                                    {.strict = strict,
                                     .wait = wait,
                                     .with_values = false,
                                     .voids_snapshot = voids_snapshot});
                 },
                 watch);
           })
      .def(
          "abandon",
          [](Checkpointer& self, const std::string& label, const std::string& message) {
            self.Abandon(StatusFromLabel(label, message));
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def("run", [](const Checkpointer& self) { return self.run(); })
      .def("close", [](Checkpointer& self, Timeout timeout) {
        RunInterruptibly(timeout, [&](const WaitOptions& wait) { return self.Close(wait); });
      });
}

}  // namespace
}  // namespace tiepoint::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's signature.
NB_MODULE(_native, module) {
  // Objects that a program still holds at exit are not a fault of the binding.
  nanobind::set_leak_warnings(false);
  tiepoint::python::BindOptions(module);
  tiepoint::python::BindResults(module);
  tiepoint::python::BindState(module);
  tiepoint::python::BindConvert(module);
  tiepoint::python::BindCheckpoint(module);
  tiepoint::python::BindRunClient(module);
  tiepoint::python::BindCheckpointer(module);
  tiepoint::python::BindCopy(module);
  tiepoint::python::BindAfterTraining(module);
}

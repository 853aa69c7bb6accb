#include "python/binding/after_training.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <vector>

#include "average/average.h"
#include "client/run/many_runs.h"
#include "json/to_json.h"
#include "python/binding/calls.h"
#include "stats/history.h"
#include "stats/stats.h"

namespace tiepoint::python {
namespace {

// `only` is None, or a function of a part and a name that raises nothing.
NameFilter FilterOf(const std::optional<nb::callable>& only) {
  if (!only) return nullptr;
  return [&call = *only](const std::string& part, const std::string& name) {
    const nb::gil_scoped_acquire held;
    return nb::cast<bool>(call(part, name));
  };
}

nb::tuple Row(const Magnitudes& values) {
  return nb::make_tuple(values.rms, values.largest, values.non_finite);
}

nb::list Stats(const Checkpoint& checkpoint, const std::optional<nb::callable>& only,
               nb::handle watch) {
  const auto tensors = RunInterruptibly(
      {},
      [&](const WaitOptions& wait) {
        return StatsOf(checkpoint, FilterOf(only), ProgressOf(wait));
      },
      watch);
  nb::list rows;
  for (const auto& [tensor, values] : tensors)
    rows.append(nb::make_tuple(tensor->part, tensor->name, Row(values)));
  return rows;
}

nb::tuple Changes(const nb::bytes& run, const ConnectOptions& connect, int last,
                  const std::optional<nb::callable>& only, nb::handle watch) {
  const std::string text = FromBytes(run);
  const History history = RunInterruptibly(
      {},
      [&](const WaitOptions& wait) {
        return HistoryOf(text, connect, last, FilterOf(only), ProgressOf(wait));
      },
      watch);
  nb::list rows;
  for (const History::Series& series : history.tensors) {
    nb::list points;
    for (const std::optional<Magnitudes>& point : series.points)
      points.append(point ? nb::object(Row(*point)) : nb::none());
    rows.append(nb::make_tuple(series.name.part, series.name.name, series.change, points));
  }
  return nb::make_tuple(history.checkpoints, rows);
}

}  // namespace

void BindAfterTraining(nb::module_& module) {
  module.def("open_last_sound", [](const nb::bytes& run, int count, const ConnectOptions& connect) {
    const std::string text = FromBytes(run);
    return Run([&] { return OpenLastSound(text, count, connect); });
  });
  module.def("average", [](const std::vector<Checkpoint>& sources, const nb::bytes& target,
                           const std::string& name, const ConnectOptions& connect, bool overwrite,
                           nb::handle watch) {
    const std::string text = FromBytes(target);
    return RunInterruptibly(
        {},
        [&](const WaitOptions& wait) {
          return Average(sources, text, name, connect, overwrite, ProgressOf(wait));
        },
        watch);
  });
  module.attr("MAX_AVERAGED") = kMaxAveraged;
  module.def("stats", &Stats);
  module.def("history", &Changes);
  module.def("runs_as_json", [](const nb::bytes& target, const ConnectOptions& connect) {
    const std::string text = FromBytes(target);
    const auto runs = RunInterruptibly({}, [&](const WaitOptions& wait) {
      return SummariseRunsOf(text, connect, [&](int64_t) { return ProgressOf(wait)(0, 0); });
    });
    return Dump(JsonOf(runs), -1);
  });
}

}  // namespace tiepoint::python

#include "python/binding/checkpoint.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <memory>
#include <ranges>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "client/load/checkpoint_reader.h"
#include "client/load/load.h"
#include "python/binding/calls.h"
#include "python/binding/values.h"
#include "shard/value/stored_values.h"
#include "tiepoint/client/checkpoint.h"

namespace tiepoint::python {
namespace {

nb::list TensorRows(const Checkpoint& checkpoint) {
  nb::list rows;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    nb::list shape;
    for (const int64_t length : tensor.shape) shape.append(length);
    rows.append(nb::make_tuple(tensor.part, tensor.name, std::string(DTypeName(tensor.dtype)),
                               nb::tuple(shape), tensor.kept_name, tensor.checksum,
                               tensor.differs));
  }
  return rows;
}

// Those of a part that have bytes of their own, in the order of these.
std::vector<std::string> NamesInFiles(const Checkpoint& checkpoint, const std::string& part) {
  std::map<std::tuple<std::string_view, int64_t, std::string_view>, std::string> by_place;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (tensor.part == part && HasOwnBytes(checkpoint, tensor))
      by_place[{tensor.file, tensor.offset, tensor.name}] = tensor.name;
  }
  const auto names = std::views::values(by_place);
  return {names.begin(), names.end()};
}

// It may outlive its Checkpoint, and does not hold off pruning.
struct SavedValues {
  std::shared_ptr<const StoredValues> stored;
};

// A rank that reads without the others, and still gets its own copy of what differed between them.
class OneOfRanks : public LoadPeers {
 public:
  OneOfRanks(int rank, int world_size) : rank_(rank), world_size_(world_size) {}

  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }

 private:
  int rank_;
  int world_size_;
};

}  // namespace

void BindCheckpoint(nb::module_& module) {
  nb::class_<SavedValues>(module, "Values")
      .def("keys",
           [](const SavedValues& self) {
             nb::list rows;
             for (const StoredValues::Entry& entry : self.stored->entries())
               rows.append(nb::make_tuple(entry.key, entry.is_plain));
             return rows;
           })
      .def("decode", [](const SavedValues& self, size_t position) {
        return TreeFromValue(StoredValues::Decode(self.stored->entries().at(position)));
      });

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("info", [](const Checkpoint& self) { return self.info(); })
      .def("tensors", &TensorRows)
      .def("files",
           [](const Checkpoint& self) {
             nb::list paths;
             for (const FileInfo& file : self.files()) paths.append(file.path);
             return paths;
           })
      .def("declares_float32",
           [](const Checkpoint& self, const std::string& part) {
             return self.notes(part).declares_float32;
           })
      .def("module_notes",
           [](const Checkpoint& self, const std::string& part) { return self.notes(part).modules; })
      .def("read_as",
           [](const Checkpoint& self, const State& state, int rank, int world_size,
              Timeout timeout) {
             RunInterruptibly(timeout, [&](const WaitOptions& wait) {
               OneOfRanks alone(rank, world_size);
               const LoadOptions options{.strict = false, .wait = wait, .with_values = false};
               return LoadWith(alone, CheckpointReader::Of(self), state, options).status();
             });
           })
      .def("has_assemblies",
           [](const Checkpoint& self) {
             return CheckpointReader::Of(self).stored().has_assemblies();
           })
      .def("as_published",
           [](const Checkpoint& self) {
             return Run([&] { return CheckpointReader::Of(self).WithAssemblies({}); });
           })
      .def("names_in_files", &NamesInFiles)
      .def("values",
           [](const Checkpoint& self) {
             return SavedValues{CheckpointReader::Of(self).stored().values()};
           })
      .def("read_per_rank",
           [](const Checkpoint& self, const Value::Path& path, const Value::Key& key) {
             return TreeFromValue(Run([&] { return self.ReadPerRank(path, key); }));
           })
      .def("read_file",
           [](const Checkpoint& self, const std::string& path) {
             const std::string contents = Run([&] { return self.ReadFile(path); });
             return nb::bytes(contents.data(), contents.size());
           })
      .def("load", [](const Checkpoint& self, const State& state, bool strict, Timeout timeout,
                      nb::handle watch) {
        return RunInterruptibly(
            timeout,
            [&](const WaitOptions& wait) {
              return self.Load(state, {.strict = strict, .wait = wait, .with_values = false});
            },
            watch);
      });
}

}  // namespace tiepoint::python

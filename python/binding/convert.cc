#include "python/binding/convert.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "convert/cast_rule.h"
#include "convert/checkpoint_folder.h"
#include "convert/model_folder.h"
#include "convert/new_folders.h"
#include "convert/other_files.h"
#include "convert/python_json.h"
#include "convert/staged_folder.h"
#include "convert/stock_folder.h"
#include "convert/weight_file.h"
#include "python/binding/calls.h"
#include "python/binding/warnings.h"
#include "store/folder/folder_storage.h"
#include "store/format/name_table.h"
#include "store/names.h"
#include "tiepoint/client/info.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint::python {
namespace {

ModelFolder OpenBeside(const nb::bytes& folder, const std::vector<nb::bytes>& read) {
  const std::string path = FromBytes(folder);
  FileNames names;
  for (const nb::bytes& name : read) names.insert(FromBytes(name));
  return Run([&] { return ModelFolder::OpenBeside(path, names); });
}

nb::list TensorRows(const ModelFolder& folder) {
  nb::list rows;
  for (const TensorInfo& tensor : folder.tensors) {
    const std::vector<int64_t> shape(tensor.shape.begin(), tensor.shape.end());
    rows.append(nb::make_tuple(tensor.part, tensor.name, std::string(DTypeName(tensor.dtype)),
                               shape, tensor.kept_name, ToBytes(tensor.file), tensor.offset));
  }
  return rows;
}

nb::dict ReadAttachments(const ModelFolder& folder) {
  nb::dict files;
  for (const auto& attachment : folder.others.attachments) {
    files[attachment.first.c_str()] =
        ToBytes(Run([&] { return ReadAttachment(attachment.second); }));
  }
  return files;
}

// Each row is a name, a dtype and a shape.
std::vector<std::string> CastableAmong(
    const std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>>& rows) {
  NameTable tensors;
  for (const auto& [name, dtype, shape] : rows) {
    tensors.push_back(
        {.name = name, .dtype = Unwrap(ParseDType(dtype)), .shape = {shape.begin(), shape.end()}});
  }
  return CastableNames(tensors);
}

// PlanCast for a load, with dtypes by their names.
std::optional<std::map<std::string, std::string>> CastByName(const Checkpoint& checkpoint,
                                                             const std::string& part,
                                                             std::string_view dtype,
                                                             const Float32Names& asked) {
  const DType target = Unwrap(ParseDType(dtype));
  const auto dtypes = Run([&] { return PlanCast(checkpoint, checkpoint, part, target, asked); });
  if (!dtypes) return std::nullopt;
  std::map<std::string, std::string> names;
  for (const auto& [name, chosen] : *dtypes) names[name] = DTypeName(chosen);
  return names;
}

using Path = std::filesystem::path;

Catalogue RunIn(const Path& folder) { return {Unwrap(OpenFolderStorage(folder.string())), ""}; }

// What the integrations do to folders that are not checkpoints of ours.
void BindFolders(nb::module_& module) {
  module.attr("PRIVATE_FOLDER") = kPrivateFolder;
  module.def("is_foreign_folder", &IsForeignFolder);
  module.def("has_link_note", &HasLinkNote);
  module.def("write_link_note", &WriteLinkNote);
  module.def("weights_format", [](const Path& name) {
    return WeightFile::OfStock(name.string()).value_or(WeightFile()).format;
  });
  module.def("move_aside", [](const Path& path) { return Run([&] { return MoveAside(path); }); });
  module.def("publish_over", [](const Path& folder, const std::string& staging, bool is_durable) {
    return Run([&] { return PublishOver(folder, staging, is_durable); });
  });
  module.def("set_aside", [](const Path& run, const std::string& name) {
    Run([&, catalogue = RunIn(run)] { return SetAside(catalogue, name); });
  });
  module.def("find_set_aside", [](const Path& run, const std::string& prefix) {
    return Run([&, catalogue = RunIn(run)] { return FindSetAside(catalogue, prefix); });
  });
  module.def("dissolve",
             [](const Path& run, const std::string& aside, const std::vector<std::string>& files) {
               const WarningQueue warnings;
               const Catalogue catalogue = RunIn(run).WithWarnings(
                   [&](std::string_view, const std::string& message) { warnings(message); });
               Run([&] { return Dissolve(catalogue, aside, files); });
               return warnings.Take();
             });
}

}  // namespace

void BindConvert(nb::module_& module) {
  BindFolders(module);
  module.def("plan_cast", &CastByName);
  module.def("castable_names", &CastableAmong);
  module.def("set_config_dtype", &SetConfigDType);
  nb::class_<ModelFolder>(module, "ModelFolder")
      .def_static("open_beside", &OpenBeside)
      .def("tensors", &TensorRows)
      .def("read_attachments", &ReadAttachments)
      .def_ro("stems", &ModelFolder::stems)
      .def_ro("metadata", &ModelFolder::metadata)
      .def_prop_ro("left_out", [](const ModelFolder& self) { return self.others.left_out; });

  nb::class_<NewFolders>(module, "NewFolders")
      .def_static("of_run",
                  [](const nb::bytes& target) { return NewFolders::OfRun(FromBytes(target)); })
      .def("remove_if_empty", &NewFolders::RemoveIfEmpty);
}

}  // namespace tiepoint::python

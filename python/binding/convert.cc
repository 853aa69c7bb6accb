#include "python/binding/convert.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <vector>

#include "convert/model_folder.h"
#include "convert/new_folders.h"
#include "convert/other_files.h"
#include "python/binding/calls.h"
#include "tiepoint/client/info.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint::python {
namespace {

// Paths cross as bytes, since they may be in any encoding.
std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes ToBytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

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

}  // namespace

void BindConvert(nb::module_& module) {
  nb::class_<ModelFolder>(module, "ModelFolder")
      .def_static("open_beside", &OpenBeside)
      .def("tensors", &TensorRows)
      .def("read_attachments", &ReadAttachments)
      .def_ro("stems", &ModelFolder::stems)
      .def_prop_ro("left_out", [](const ModelFolder& self) { return self.others.left_out; });

  nb::class_<NewFolders>(module, "NewFolders")
      .def_static("of_run",
                  [](const nb::bytes& target) { return NewFolders::OfRun(FromBytes(target)); })
      .def("remove_if_empty", &NewFolders::RemoveIfEmpty);
}

}  // namespace tiepoint::python

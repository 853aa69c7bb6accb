#include "snapshot/snapshot_image.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/geometry.h"
#include "tiepoint/v1/layout.pb.h"

namespace tiepoint {
namespace {

absl::Status Malformed() { return absl::DataLossError("a snapshot in memory is malformed"); }

// Adds the fragments of one tensor, and takes those that are absent out of its layout. `number` is
// that of the first in the record, and is moved past the last.
absl::Status AddFragments(const SnapshotImage& image, v1::TensorLayout& tensor, int& number,
                          std::vector<Fragment>& fragments) {
  const v1::SnapshotRecord& record = image.record;
  TP_ASSIGN_OR_RETURN(const DType dtype, ParseDType(tensor.dtype()));
  TP_ASSIGN_OR_RETURN(const Grid grid, Grid::Of(dtype, tensor.shape()));
  const int64_t axes = std::ssize(grid.shape);
  const int count = tensor.box_count();
  if (tensor.boxes_size() != 2 * axes * count || count > record.offsets_size() - number)
    return Malformed();
  const auto boxes = std::exchange(*tensor.mutable_boxes(), {});
  const int64_t* numbers = boxes.data();
  tensor.clear_box_count();
  for (int i = 0; i < count; ++i, ++number, numbers += 2 * axes) {
    const int64_t offset = record.offsets(number);
    if (offset < 0) continue;
    Fragment& fragment = fragments.emplace_back();
    fragment.box = {{numbers, numbers + axes}, {numbers + axes, numbers + (2 * axes)}};
    if (!Contains(grid.shape, fragment.box) || Volume(fragment.box.size) == 0) return Malformed();
    fragment.in_tensor = Runs::InTensor(fragment.box, grid.shape, grid.unit);
    fragment.tensor_bytes = grid.bytes;
    fragment.dtype = dtype;
    fragment.parameter = record.parameter_of(number);
    const int64_t size = fragment.in_tensor.bytes();
    if (offset > std::ssize(image.bytes) - size || fragment.parameter >= record.parameters_size())
      return Malformed();
    fragment.view = {&image.bytes[offset], Runs(0, {}, {}, size)};
    tensor.mutable_boxes()->Add(numbers, numbers + (2 * axes));
    tensor.set_box_count(tensor.box_count() + 1);
  }
  return absl::OkStatus();
}

}  // namespace

Descriptor MakeMemoryFile(const char* name) {
  Descriptor fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  return fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0 ? std::move(fd) : Descriptor();
}

absl::StatusOr<SnapshotImage> SnapshotImage::Of(std::shared_ptr<const Pages> pages,
                                                ByteRange record) {
  const std::span<std::byte> all = pages->mapping.bytes();
  if (record.begin < 0 || record.empty() || record.end > std::ssize(all)) return Malformed();
  SnapshotImage image{std::move(pages), all.first(record.begin)};
  // Parse a copy, as a rank that is still alive may be writing over the record.
  const std::string copy(reinterpret_cast<const char*>(&all[record.begin]), record.size());
  if (!image.record.ParseFromString(copy) ||
      image.record.parameter_of_size() != image.record.offsets_size()) {
    return Malformed();
  }
  return image;
}

absl::StatusOr<PreparedSave> SnapshotImage::ToSave() const {
  PreparedSave save{record.save(), {.values = record.values()}};
  for (const v1::NanReport::Parameter& parameter : record.parameters())
    save.declaration.parameters.emplace_back(parameter.part(), parameter.name());
  v1::Layout layout;
  if (!layout.ParseFromString(record.layout())) return Malformed();
  int number = 0;
  for (v1::PartLayout& part : *layout.mutable_parts()) {
    for (v1::TensorLayout& tensor : *part.mutable_tensors())
      TP_RETURN_IF_ERROR(AddFragments(*this, tensor, number, save.declaration.fragments));
  }
  if (number != record.offsets_size()) return Malformed();
  save.declaration.layout = layout.SerializeAsString();
  return save;
}

v1::SnapshotRecord RecordOf(const PreparedSave& save) {
  const Declaration& declaration = save.declaration;
  v1::SnapshotRecord record;
  *record.mutable_save() = save.request;
  record.set_layout(declaration.layout);
  record.set_values(declaration.values);
  for (const Fragment& fragment : declaration.fragments) {
    record.add_offsets(0);
    record.add_parameter_of(fragment.parameter);
  }
  for (const auto& [part, name] : declaration.parameters) {
    v1::NanReport::Parameter& parameter = *record.add_parameters();
    parameter.set_part(part);
    parameter.set_name(name);
  }
  record.set_layout_id(LayoutIdOf(save));
  return record;
}

uint64_t LayoutIdOf(const PreparedSave& save) {
  return Checksum(
      std::string_view(save.declaration.layout).substr(0, save.declaration.tensor_layout_size));
}

}  // namespace tiepoint

#include "python/binding/state.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/status_macros.h"
#include "python/binding/calls.h"
#include "python/binding/values.h"
#include "shard/geometry/device_memory.h"
#include "shard/parts.h"
#include "shard/plan/assembly.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint::python {
namespace {

Memory MemoryAt(uintptr_t address) {
  return {reinterpret_cast<void*>(address)};  // NOLINT(performance-no-int-to-ptr)
}

uintptr_t AddressOf(std::span<std::byte> bytes) {
  return reinterpret_cast<uintptr_t>(bytes.data());
}

// Writable in both directions, because PyTorch has no read-only tensors.
nb::object BufferOf(std::span<const std::byte> bytes) {
  constexpr int kWritable = 0x200;  // PyBUF_WRITE
  char* data = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
  nb::object buffer =
      nb::steal(PyMemoryView_FromMemory(data, static_cast<Py_ssize_t>(bytes.size()), kWritable));
  if (!buffer.is_valid()) throw nb::python_error();
  return buffer;
}

// Memory behind an object of tiepoint/_core/memory.py, which the caller keeps alive.
template <typename Interface>
class PythonMemory : public Interface, public ViewableMemory {
 public:
  explicit PythonMemory(nb::handle object) : object_(object) {}

  absl::Status Read(int64_t byte_offset, std::span<std::byte> out) override {
    return Call("read", byte_offset, out);
  }
  absl::Status Write(int64_t byte_offset, std::span<const std::byte> in) override {
    return Call("write", byte_offset, in);
  }
  absl::StatusOr<Memory> ViewOf(int64_t origin, const Shape& size, const Shape& strides) override {
    Memory memory;
    TP_RETURN_IF_ERROR(CallForStatus([&] {
      nb::object result = object_.attr("view")(origin, std::vector(size.begin(), size.end()),
                                               std::vector(strides.begin(), strides.end()));
      if (!nb::isinstance<Memory>(result)) return result;
      memory = nb::cast<Memory>(result);
      return nb::none();
    }));
    return memory;
  }

 protected:
  absl::Status Call(const char* method, int64_t byte_offset, std::span<const std::byte> bytes) {
    return CallForStatus([&] { return object_.attr(method)(byte_offset, BufferOf(bytes)); });
  }

  nb::handle object_;
};

class PythonDeviceMemory final : public PythonMemory<DeviceMemory> {
 public:
  explicit PythonDeviceMemory(nb::handle object)
      : PythonMemory(object), copier_(object.attr("copier").ptr()) {}

  nb::handle object() const { return object_; }
  std::shared_ptr<DeviceCopier> copier() const override { return CopierBehind(copier_); }

  absl::StatusOr<std::span<std::byte>> Pinned(int64_t size) override {
    std::byte* address = nullptr;
    TP_RETURN_IF_ERROR(CallForStatus([&] {
      nb::object result = object_.attr("pinned")(size);
      if (!nb::isinstance<nb::int_>(result)) return result;
      address = MemoryAt(nb::cast<uintptr_t>(result)).address;
      return nb::none();
    }));
    return std::span(address, size);
  }
  absl::Status StartRead(int64_t byte_offset, std::span<std::byte> out) override {
    return Call("start_read", byte_offset, out);
  }
  absl::Status AwaitRead(std::span<std::byte> out) override {
    return CallForStatus([&] { return object_.attr("await_read")(AddressOf(out)); });
  }

 private:
  nb::handle copier_;
};

class PythonCopier final : public DeviceCopier {
 public:
  explicit PythonCopier(nb::handle object) : object_(object) {}

  absl::Status Pin(std::span<std::byte> pages) override {
    return Call("pin", AddressOf(pages), pages.size());
  }
  bool Unpin(std::span<std::byte> pages) override { return Call("unpin", AddressOf(pages)).ok(); }
  absl::Status AwaitQueued() override { return Call("await_queued"); }
  absl::Status ReadAll(std::span<const Read> reads) override {
    return CallForStatus([&] {
      nb::list rows;
      for (const Read& read : reads) {
        rows.append(nb::make_tuple(static_cast<PythonDeviceMemory*>(read.memory)->object(),
                                   read.byte_offset, BufferOf(read.out)));
      }
      return object_.attr("call")("read_all", rows);
    });
  }

 private:
  template <typename... Arguments>
  absl::Status Call(const char* method, Arguments... arguments) {
    return CallForStatus([&] { return object_.attr("call")(method, arguments...); });
  }

  nb::handle object_;
};

Shape ShapeFrom(nb::handle numbers) {
  Shape shape;
  for (const nb::handle number : nb::cast<nb::tuple>(numbers)) {
    shape.push_back(nb::cast<int64_t>(number));
  }
  return shape;
}

// From an address or a Memory.
Memory MemoryFrom(nb::handle place, nb::handle late) {
  Memory memory = nb::isinstance<nb::int_>(place) ? MemoryAt(nb::cast<uintptr_t>(place))
                                                  : nb::cast<Memory>(place);
  memory.copy_later = nb::cast<bool>(late);
  return memory;
}

// From (offset, size, memory, strides, flat, padded, late).
Piece PieceFrom(const nb::tuple& fields) {
  Piece piece;
  piece.box = {.offset = ShapeFrom(fields[0]), .size = ShapeFrom(fields[1])};
  piece.memory = MemoryFrom(fields[2], fields[6]);
  piece.strides = ShapeFrom(fields[3]);
  if (const nb::object flat = fields[4]; !flat.is_none()) {
    piece.flat = {.begin = nb::cast<int64_t>(flat[0]), .end = nb::cast<int64_t>(flat[1])};
  }
  piece.padded = nb::cast<bool>(fields[5]);
  return piece;
}

StateDict& PartOf(State& state, const std::string& part) {
  if (part == kModelPart) return state.model;
  if (part == kStatePart) return state.tensors;
  return state.parts[part];
}

struct SharedAssembly {
  std::shared_ptr<const Assembly> assembly;
};

// Each block is the fields of a v1::AssemblyBlock, in their order.
SharedAssembly AssemblyFrom(const nb::tuple& shape, const nb::list& blocks) {
  const auto fill = [](auto* field, nb::handle numbers) {
    for (const int64_t number : ShapeFrom(numbers)) field->Add(number);
  };
  v1::Assembly message;
  fill(message.mutable_shape(), shape);
  for (const nb::handle fields : blocks) {
    v1::AssemblyBlock& block = *message.add_blocks();
    block.set_source(nb::cast<std::string>(fields[0]));
    fill(block.mutable_source_shape(), fields[1]);
    fill(block.mutable_offset(), fields[2]);
    fill(block.mutable_source_offset(), fields[3]);
    fill(block.mutable_axes(), fields[4]);
  }
  return {Unwrap(Assembly::Of(message))};
}

// A v1::TensorTable with this one assembly. Joining such bytes joins the tables.
nb::bytes AsTable(const SharedAssembly& self, std::string_view part, std::string_view name) {
  v1::TensorTable table;
  *table.add_assemblies() = self.assembly->ToProto(part, name);
  const std::string bytes = table.SerializeAsString();
  return nb::bytes(bytes.data(), bytes.size());
}

void AddTensor(State& state, const std::string& part, std::string name, std::string_view dtype,
               const nb::tuple& shape, const nb::list& pieces, int copies, bool store_copy,
               const std::optional<SharedAssembly>& assembly, bool is_buffer,
               bool is_optimizer_state, int replica_group, int needs_float32) {
  // Python's Copies has the values of Tensor::Drift, and then this one.
  constexpr int kUnchecked = 3;
  Tensor tensor{.dtype = Unwrap(ParseDType(dtype)),
                .shape = ShapeFrom(shape),
                .may_differ = copies == kUnchecked,
                .store_copy = store_copy,
                .assembly = assembly ? assembly->assembly : nullptr,
                .is_buffer = is_buffer,
                .is_optimizer_state = is_optimizer_state,
                .drift = static_cast<Tensor::Drift>(copies % kUnchecked),
                .replica_group = replica_group,
                .needs_float32 = static_cast<Tensor::NeedsFloat32>(needs_float32)};
  for (const nb::handle piece : pieces) {
    tensor.pieces.push_back(PieceFrom(nb::cast<nb::tuple>(piece)));
  }
  PartOf(state, part).Add(std::move(name), std::move(tensor));
}

// Each of `memories` is (tensor, piece, memory, late), with positions in the other's part.
void Include(State& state, const std::string& part, State& other, const nb::list& memories) {
  StateDict& dict = PartOf(state, part);
  const StateDict& added = PartOf(other, part);
  const size_t first = dict.tensors.size();
  dict.tensors.insert(dict.tensors.end(), added.tensors.begin(), added.tensors.end());
  dict.ties.insert(dict.ties.end(), added.ties.begin(), added.ties.end());
  dict.file_stem = added.file_stem;
  dict.notes = added.notes;
  for (const nb::handle row : memories) {
    const auto fields = nb::cast<nb::tuple>(row);
    Tensor& tensor = dict.tensors.at(first + nb::cast<size_t>(fields[0])).second;
    tensor.pieces.at(nb::cast<size_t>(fields[1])).memory = MemoryFrom(fields[2], fields[3]);
  }
}

}  // namespace

std::shared_ptr<DeviceCopier> CopierBehind(nb::handle object) {
  return std::make_shared<PythonCopier>(object);
}

void BindState(nb::module_& module) {
  nb::class_<Memory>(module, "Memory")
      .def_static("indirect",
                  [](nb::handle object) {
                    return Memory(std::make_shared<PythonMemory<IndirectMemory>>(object));
                  })
      .def_static("device", [](nb::handle object) {
        return Memory(std::make_shared<PythonDeviceMemory>(object));
      });

  module.attr("UNPUBLISHED_PREFIX") = kUnpublishedPrefix;
  nb::class_<SharedAssembly>(module, "Assembly")
      .def_static("of", &AssemblyFrom)
      .def("as_table", &AsTable);

  nb::class_<State>(module, "State")
      .def(nb::init<>())
      .def("add_tensor", &AddTensor, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg("assembly") = nb::none(), nb::arg("is_buffer") = false,
           nb::arg("is_optimizer_state") = false, nb::arg("replica_group") = 0,
           nb::arg("needs_float32") = 0)
      .def("include", &Include)
      .def("add_part",
           [](State& state, const std::string& part, std::string file_stem) {
             PartOf(state, part).file_stem = std::move(file_stem);
           })
      .def("set_notes",
           [](State& state, const std::string& part, Metadata metadata, bool declares_float32,
              Metadata modules) {
             PartOf(state, part).notes = {std::move(metadata), declares_float32,
                                          std::move(modules)};
           })
      .def("add_tie",
           [](State& state, const std::string& part, std::vector<std::string> names, int claim) {
             PartOf(state, part)
                 .ties.push_back(
                     {.names = std::move(names), .claim = static_cast<Tie::Claim>(claim)});
           })
      .def("add_file",
           [](State& state, const std::string& path, const nb::bytes& contents) {
             state.files[path].assign(contents.c_str(), contents.size());
           })
      .def("set_values",
           [](State& state, const nb::dict& tree) { state.values = ValueFromTree(tree); });
}

}  // namespace tiepoint::python

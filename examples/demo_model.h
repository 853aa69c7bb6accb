#ifndef TIEPOINT_EXAMPLES_DEMO_MODEL_H_
#define TIEPOINT_EXAMPLES_DEMO_MODEL_H_

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint::demo {

// A whole tensor, packed.
struct Weight {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  const std::byte* data = nullptr;
};

// What the demo shards, and compares a load with. It is the same in every process.
struct Model {
  // A small transformer's shapes, with made-up values.
  static Model Small();
  // Maps the safetensors files of a Hugging Face folder, and reads its config and tokenizer files.
  static absl::StatusOr<Model> FromFolder(const std::string& folder);

  std::vector<Weight> weights;
  std::map<std::string, std::string> files;
  std::vector<std::shared_ptr<const void>> memory;
};

}  // namespace tiepoint::demo

#endif  // TIEPOINT_EXAMPLES_DEMO_MODEL_H_

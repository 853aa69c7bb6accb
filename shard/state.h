#ifndef TIEPOINT_SHARD_STATE_H_
#define TIEPOINT_SHARD_STATE_H_

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/value.h"

namespace tiepoint {

// Tensors are stored in parts: the model, further models by their own names, and the rest.
inline constexpr std::string_view kModelPart;
inline constexpr std::string_view kStatePart = "state";

// Names for one tensor. Ties that share a name are joined, across ranks too. Each name must be
// given as a tensor by some rank.
struct Tie {
  // How strongly the first name claims to be the one that the bytes are stored under.
  enum class Claim {
    kNone = 0,       // keep the first name in the lowest holder's StateDict
    kPreferred = 1,  // a framework calls it the source
    kDeclared = 2,   // the user asked for it
  };

  std::vector<std::string> names;
  Claim claim = Claim::kDeclared;
};

// The "__metadata__" of a safetensors header.
using Metadata = std::map<std::string, std::string>;

// What is known of a model besides its tensors. A save joins the ranks' notes.
struct ModelNotes {
  // It goes into each of the model's files. "format" is "pt" unless it is given.
  Metadata metadata;
  // Tensor::needs_float32 is set wherever it applies, so an export may cast the other tensors.
  bool declares_float32 = false;
  // What its modules' own loading code will ask for, such as their versions, by their names. It is
  // UTF-8, and otherwise up to the framework. Where ranks differ, the lowest one's counts.
  Metadata modules;
};

// Named, non-owning views of a rank's tensors. It is checked when it is saved or loaded into.
// In a model, names whose pieces are the identical view of memory are tied without being told.
struct StateDict {
  void Add(std::string name, Tensor tensor) {
    tensors.emplace_back(std::move(name), std::move(tensor));
  }

  std::vector<std::pair<std::string, Tensor>> tensors;
  std::vector<Tie> ties;
  // On save: the files are STEM.safetensors and so on. "model" unless some rank sets it.
  std::string file_stem;
  ModelNotes notes;
};

// What one rank gives to a save, or wants filled by a load. Any of it may be empty.
struct State {
  StateDict model;
  // Further models, each in a subfolder of its name.
  std::map<std::string, StateDict> parts;
  // Optimizer state and other tensors that are no model's weights.
  StateDict tensors;
  // None, or a dict. A load looks only at the per-rank values in it, for their keys.
  Value values;
  // On save: contents by path in the checkpoint, such as "config.json" or "ema/config.json".
  // One rank giving a file is enough; ranks that give the same path must give the same bytes.
  std::map<std::string, std::string> files;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_STATE_H_

#ifndef TIEPOINT_STORE_CATALOGUE_LISTED_H_
#define TIEPOINT_STORE_CATALOGUE_LISTED_H_

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "store/names.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// A checkpoint as the catalogue finds it.
struct Listed {
  std::string folder;  // in the storage
  v1::Checkpoint summary;
  // The folder or its manifest is a symbolic link.
  bool linked = false;
  // Sorts as a listing does. Only Catalogue::List sets it.
  std::string position;

  const v1::Manifest& manifest() const { return summary.manifest(); }
  // Whether it is stored as `name`, or as that with a number.
  bool IsStoredAs(std::string_view name) const {
    const std::string& stored = summary.stored_name();
    return stored == name || stored == NumberedName(name, NumberIn(stored));
  }
  // False if somebody has copied or renamed it to this name.
  bool HasSavedName() const { return IsStoredAs(manifest().name()); }
  // Whether it is the commit with this id, which an amendment or a copy has changed, or the rescue
  // of the snapshot with this id.
  bool Is(std::string_view id) const {
    return manifest().id() == id || std::ranges::count(manifest().earlier_ids(), id) > 0 ||
           IsRescueOf(id);
  }
  bool IsRescueOf(std::string_view id) const {
    return !id.empty() && manifest().snapshot_id() == id;
  }
};

using Listing = std::vector<std::shared_ptr<const Listed>>;

inline v1::Reference ReferenceTo(std::string_view name, std::string_view id = {}) {
  v1::Reference reference;
  reference.set_name(name);
  reference.set_id(id);
  return reference;
}

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_LISTED_H_

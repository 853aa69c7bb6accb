#ifndef TIEPOINT_STORE_CATALOGUE_LISTED_H_
#define TIEPOINT_STORE_CATALOGUE_LISTED_H_

#include <memory>
#include <string>
#include <vector>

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

  // False if somebody has copied, renamed or linked it to this name.
  bool HasSavedName() const { return summary.manifest().name() == summary.name(); }
  // A mirror has put it here, under this name.
  bool IsMirrored() const {
    return summary.manifest().copy().mirrored() && HasSavedName() && !linked;
  }
};

using Listing = std::vector<std::shared_ptr<const Listed>>;

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_LISTED_H_

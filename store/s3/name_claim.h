#ifndef TIEPOINT_STORE_S3_NAME_CLAIM_H_
#define TIEPOINT_STORE_S3_NAME_CLAIM_H_

#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "tiepoint/v1/journal.pb.h"

namespace tiepoint::objects {

// The lock on a checkpoint's name in an object store: an object that holds its owner's journal.
// Only the owner completes or removes objects under that name.

// Waits while somebody alive has the name, and resolves the claim of one who is dead. The journal's
// owner must be a lease that the caller holds.
absl::Status Claim(const Catalogue& run, const v1::Journal& journal);

// Gives the claim up, if the journal's owner has it. With `undo`, it first aborts the journal's
// uploads and then, unless there is a manifest, removes its files.
absl::Status Release(const Catalogue& run, const v1::Journal& journal, bool undo);

// Takes over and undoes the claim on `name` if its owner is dead or is `fenced`. False if somebody
// else has it still. `taker` is a lease that the caller holds.
absl::StatusOr<bool> ResolveClaim(const Catalogue& run, std::string_view name,
                                  std::string_view taker, std::string_view fenced = {});

// Removes objects that the claim covers. kAborted if the journal's owner has lost it, which is
// checked first and before each retry, as the store may turn requests away for longer than a lease
// lasts.
absl::Status RemoveClaimed(const Catalogue& run, const v1::Journal& journal,
                           std::span<const std::string> keys);

absl::Status AbortUploads(const Catalogue& run, const v1::Journal& journal);

// kNotFound if there is none. Sets `version` if that is given.
absl::StatusOr<v1::Journal> ReadJournal(const Catalogue& run, const std::string& key,
                                        std::string* version = nullptr);

// kAborted if the claim on the journal's name is no longer its owner's.
absl::Status CheckOwner(const Catalogue& run, const v1::Journal& journal);

}  // namespace tiepoint::objects

#endif  // TIEPOINT_STORE_S3_NAME_CLAIM_H_

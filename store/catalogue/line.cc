#include "store/catalogue/line.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <map>
#include <memory>
#include <numeric>
#include <ranges>
#include <string_view>
#include <utility>

#include "google/protobuf/util/time_util.h"
#include "store/catalogue/divergence.h"
#include "store/format/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

using google::protobuf::util::TimeUtil;

// Equal for checkpoints whose sequence numbers can be compared.
std::string_view RunOf(const Listed& checkpoint) {
  const v1::Manifest& manifest = checkpoint.manifest();
  return !manifest.run_id().empty() || checkpoint.HasSavedName() ? manifest.run_id()
                                                                 : manifest.id();
}

// A time that has been through Python has been rounded.
int64_t TimeAfter(const v1::Manifest& a, const v1::Manifest& b) {
  const int64_t microseconds = TimeUtil::DurationToMicroseconds(a.time() - b.time());
  return std::abs(microseconds) <= 2 ? 0 : microseconds;
}

// What a run's rollbacks mean for each commit.
class Rollbacks {
 public:
  explicit Rollbacks(const Lineage& lineage) : lineage_(lineage) {
    // One that a later rollback has gone back past counts no more. That is how a rollback to an
    // abandoned commit restores the line as it stood then.
    std::map<std::string, int64_t> cut_at;
    for (const v1::Rollback& one : std::views::reverse(lineage.rollbacks())) {
      int64_t& cut = cut_at.try_emplace(Key(one.line()), one.sequence() + 1).first->second;
      if (one.sequence() >= cut) continue;
      in_force_.push_back(&one);
      cut = Key(one.target_line()) == Key(one.line()) ? one.target_sequence() : 0;
    }
  }

  bool HasTarget(const Listed& checkpoint) const {
    return std::ranges::any_of(in_force_, [&](const v1::Rollback* one) {
      return one->target_sequence() == checkpoint.manifest().sequence() &&
             Key(one->target_line()) == Key(checkpoint);
    });
  }

  bool Abandon(const Listed& checkpoint) const {
    if (in_force_.empty()) return false;
    const v1::Manifest& manifest = checkpoint.manifest();
    const std::string key = Key(checkpoint);
    const auto abandons = [&](const v1::Rollback* one) {
      // The target may be a copy from another run. Then all of the run's own came after it.
      const bool is_after_target = key == Key(one->target_line())
                                       ? manifest.sequence() > one->target_sequence()
                                       : key == Key(one->line());
      return is_after_target && (key != Key(one->line()) || manifest.sequence() < one->sequence());
    };
    // A rescue that was under way may be committed just after the rollback that has voided it.
    const auto voids = [&](const v1::Rollback& one) {
      return manifest.rescued() && manifest.term() > 0 && one.term() > manifest.term() &&
             one.sequence() < manifest.sequence() && Key(one.line()) == key;
    };
    return std::ranges::any_of(in_force_, abandons) ||
           std::ranges::any_of(lineage_.rollbacks(), voids);
  }

 private:
  // Empty for the run's own line, which may have several ids.
  std::string Key(const std::string& line) const { return lineage_.IsOwnLine(line) ? "" : line; }
  std::string Key(const Listed& one) const { return lineage_.Includes(one) ? "" : LineOf(one); }

  const Lineage& lineage_;
  std::vector<const v1::Rollback*> in_force_;
};

// What Arrange concludes of one checkpoint.
struct Standing {
  std::shared_ptr<const Listed>* checkpoint;
  v1::Origin origin = v1::ORIGIN_UNSPECIFIED;
  bool abandoned = false;
  bool on_line = false;
  NanNames diverged;
  std::string name;  // if it is not the stored one
};

v1::Origin OriginOf(const Listed& checkpoint, const Lineage& lineage) {
  if (checkpoint.linked) return v1::ORIGIN_FOREIGN;
  if (!checkpoint.summary.has_manifest()) return v1::ORIGIN_UNSPECIFIED;
  if (!checkpoint.HasSavedName()) return v1::ORIGIN_FOREIGN;
  if (lineage.Includes(checkpoint))
    return checkpoint.manifest().rescued() ? v1::ORIGIN_RESCUED : v1::ORIGIN_OWN;
  return checkpoint.manifest().copy().mirrored() ? v1::ORIGIN_MIRRORED : v1::ORIGIN_FOREIGN;
}

void Judge(std::vector<Standing>& all, const Lineage& lineage) {
  const Rollbacks rollbacks(lineage);
  struct SoFar {
    const v1::Manifest* last_sound = nullptr;
    int64_t term = 0;
  };
  std::map<std::string_view, SoFar> by_run;
  bool has_line = false;
  for (size_t i = 0; i < all.size(); ++i) {
    Standing& standing = all[i];
    const Listed& checkpoint = **standing.checkpoint;
    const v1::Manifest& manifest = checkpoint.manifest();
    standing.origin = OriginOf(checkpoint, lineage);
    if (!checkpoint.summary.has_manifest()) continue;
    const bool is_own = lineage.Includes(checkpoint);
    SoFar& before = by_run[is_own ? "own" : RunOf(checkpoint)];

    const bool is_target = rollbacks.HasTarget(checkpoint);
    // Likewise, a rescue may be committed just after a later trainer's sound save.
    const bool is_late = manifest.rescued() && manifest.term() > 0 && manifest.term() < before.term;
    standing.abandoned = !is_target && (is_late || rollbacks.Abandon(checkpoint));
    if (!is_target) standing.diverged = DivergedIn(manifest, before.last_sound);
    if (standing.diverged.empty()) before = {&manifest, std::max(before.term, manifest.term())};

    // A copy that is the target of a rollback stands in for its original, which would sort next.
    const bool stands_in =
        is_target &&
        (i + 1 == all.size() || !IsSameCommit(manifest, (*all[i + 1].checkpoint)->manifest()));
    standing.on_line = !standing.abandoned && (stands_in || (is_own && checkpoint.HasSavedName()));
    has_line |= standing.on_line && (is_own || lineage.last_sequence() > 0);
  }
  if (has_line) return;
  const auto is_average = [](const Standing& one) {
    return !(*one.checkpoint)->manifest().averaged().empty();
  };
  const bool has_only_averages = std::ranges::all_of(all, is_average);
  for (Standing& standing : all) {
    standing.on_line = (*standing.checkpoint)->summary.has_manifest() && !standing.abandoned &&
                       is_average(standing) == has_only_averages;
  }
}

// Shows each name that a save has taken as if the folders had been renamed.
void GiveNames(std::vector<Standing>& all) {
  const auto number_of = [](const Standing* one) {
    return NumberIn((*one->checkpoint)->summary.stored_name());
  };
  std::map<std::string_view, Standing*> takers;
  for (Standing& standing : all) {
    const std::string& name = (*standing.checkpoint)->manifest().takes_name();
    if (name.empty() || !(*standing.checkpoint)->IsStoredAs(name)) continue;
    Standing*& taker = takers[name];
    if (taker == nullptr || number_of(&standing) > number_of(taker)) taker = &standing;
  }
  if (takers.empty()) return;
  for (Standing& standing : all) {
    const Listed& checkpoint = **standing.checkpoint;
    const std::string& stored = checkpoint.summary.stored_name();
    if (takers.contains(stored))
      standing.name = NumberedName(stored, checkpoint.manifest().sequence());
  }
  for (const auto& [name, taker] : takers) taker->name = name;
}

void Apply(Standing& standing) {
  const v1::Checkpoint& was = (*standing.checkpoint)->summary;
  const std::string& name = standing.name.empty() ? was.stored_name() : standing.name;
  if (was.name() == name && was.origin() == standing.origin && was.on_line() == standing.on_line &&
      was.abandoned() == standing.abandoned && was.diverged_size() == standing.diverged.size()) {
    return;
  }
  const auto changed = std::make_shared<Listed>(**standing.checkpoint);
  v1::Checkpoint& summary = changed->summary;
  summary.set_name(name);
  summary.set_origin(standing.origin);
  summary.set_copied(standing.origin == v1::ORIGIN_MIRRORED ||
                     standing.origin == v1::ORIGIN_FOREIGN);
  summary.set_on_line(standing.on_line);
  summary.set_abandoned(standing.abandoned);
  *summary.mutable_diverged() = std::move(standing.diverged);
  *standing.checkpoint = changed;
}

}  // namespace

std::string LineOf(const Listed& checkpoint) { return FingerprintOf(RunOf(checkpoint)); }

std::vector<Position> PositionsOf(const Listing& listing, const Lineage& lineage) {
  std::map<std::string_view, int64_t> last_times;
  for (const auto& checkpoint : listing) {
    if (lineage.Includes(*checkpoint)) continue;
    int64_t& last = last_times[RunOf(*checkpoint)];
    last = std::max(last, TimeUtil::TimestampToMicroseconds(checkpoint->manifest().time()));
  }
  std::vector<Position> positions;
  positions.reserve(listing.size());
  for (const auto& checkpoint : listing) {
    const v1::Manifest& manifest = checkpoint->manifest();
    // Of one commit's copies, the original comes last, in its last amendment.
    const int64_t rank =
        checkpoint->HasSavedName() && !checkpoint->linked ? 1 + manifest.earlier_ids_size() : 0;
    if (!checkpoint->summary.has_manifest()) {
      positions.emplace_back(0, 0, 0, 0);
    } else if (lineage.Includes(*checkpoint)) {
      positions.emplace_back(2, 0, manifest.sequence(), rank);
    } else {
      positions.emplace_back(1, last_times[RunOf(*checkpoint)], manifest.sequence(), rank);
    }
  }
  return positions;
}

Listing Arrange(Listing& found, const Lineage& lineage) {
  Listing listing;
  std::vector<std::shared_ptr<const Listed>*> places;
  for (std::shared_ptr<const Listed>& checkpoint : found) {
    if (checkpoint == nullptr) continue;
    listing.push_back(checkpoint);
    places.push_back(&checkpoint);
  }
  const std::vector<Position> positions = PositionsOf(listing, lineage);
  std::vector<size_t> order(listing.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    return std::tie(positions[i], listing[i]->summary.stored_name());
  });

  std::vector<Standing> all;
  all.reserve(order.size());
  for (const size_t i : order) all.push_back({places[i]});
  Judge(all, lineage);
  GiveNames(all);
  for (size_t i = 0; i < all.size(); ++i) {
    Apply(all[i]);
    listing[i] = *all[i].checkpoint;
  }
  return listing;
}

bool DependsOnOthers(const Listed& checkpoint) {
  const v1::Manifest& manifest = checkpoint.manifest();
  return manifest.rescued() || !manifest.takes_name().empty() ||
         (!manifest.has_divergence() && !manifest.nan().parameters().empty());
}

int64_t TrainingStateSize(const v1::Manifest& manifest) {
  if (manifest.has_stripped()) return 0;
  if (manifest.has_state_size()) return manifest.state_size();
  int64_t size = 0;
  for (const v1::StoredFile& file : manifest.files()) {
    if (!IsStateFile(file.path())) continue;
    // The header's padding would make a small state seem several times its size.
    const int64_t header = file.path().starts_with(kStateTensorsPrefix) ? kDirectAlignment : 0;
    size += std::max<int64_t>(file.size() - header, 1);
  }
  return size;
}

bool HasTrainingState(const v1::Manifest& manifest) {
  return manifest.averaged().empty() && TrainingStateSize(manifest) > 0;
}

const Listed* StrippedInTheWay(const Listing& listing) {
  const Listed* resumed = Latest(listing, /*with_state=*/true);
  for (const auto& one : std::views::reverse(listing)) {
    if (one.get() == resumed) break;
    if (one->manifest().has_stripped() && one->summary.on_line() && IsSound(one->summary))
      return one.get();
  }
  return nullptr;
}

const Listed* Latest(const Listing& listing, bool with_state) {
  const bool on_line = std::ranges::any_of(
      listing, [](const auto& one) { return one->summary.on_line() && IsSound(one->summary); });
  for (const auto& one : std::views::reverse(listing)) {
    if (one->summary.on_line() == on_line && IsSound(one->summary) &&
        (!with_state || HasTrainingState(one->manifest()))) {
      return one.get();
    }
  }
  return nullptr;
}

Listing PassedOver(const Listing& listing, const Listed* latest) {
  Listing passed;
  bool is_after = latest == nullptr;
  for (const auto& one : listing) {
    const v1::Checkpoint& summary = one->summary;
    if (one.get() == latest) is_after = true;
    if (summary.abandoned() || (summary.on_line() && IsSound(summary))) continue;
    if (!one->manifest().averaged().empty()) continue;
    if (latest != nullptr && IsSameCommit(one->manifest(), latest->manifest())) continue;
    // Another run's numbers and times cannot be compared with ours, but people go by either, so a
    // copy that is ahead in one counts as passed over.
    if (is_after ||
        (!summary.on_line() && (one->manifest().sequence() > latest->manifest().sequence() ||
                                TimeAfter(one->manifest(), latest->manifest()) > 0))) {
      passed.push_back(one);
    }
  }
  return passed;
}

bool IsSameCommit(const v1::Manifest& a, const v1::Manifest& b) {
  return a.sequence() == b.sequence() && TimeAfter(a, b) == 0;
}

Listing CommitsAfter(const Listing& listing, const v1::Manifest& earlier) {
  Listing line;
  std::ranges::copy_if(listing, std::back_inserter(line),
                       [](const auto& one) { return one->summary.on_line(); });
  const auto is_earlier = [&](const auto& one) { return IsSameCommit(one->manifest(), earlier); };
  if (const auto found = std::ranges::find_if(line.rbegin(), line.rend(), is_earlier);
      found != line.rend())
    return {found.base(), line.end()};
  // Numbers are better than the clocks of several hosts, unless they have been given out again.
  const bool goes_by_time = std::ranges::any_of(line, [&](const auto& one) {
    return one->manifest().sequence() <= earlier.sequence() &&
           TimeAfter(one->manifest(), earlier) > 0;
  });
  std::erase_if(line, [&](const auto& one) {
    const v1::Manifest& manifest = one->manifest();
    return goes_by_time || (!earlier.run_id().empty() && manifest.run_id() != earlier.run_id())
               ? TimeAfter(manifest, earlier) <= 0
               : manifest.sequence() <= earlier.sequence();
  });
  return line;
}

}  // namespace tiepoint

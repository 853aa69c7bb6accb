#include "client/load/load.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "client/load/host_ring.h"
#include "client/load/load_agreement.h"
#include "client/load/match.h"
#include "client/session/stall_timer.h"

namespace tiepoint {

absl::StatusOr<std::string> LoadPeers::Agree(std::string_view /*step*/, const absl::Status& own,
                                             std::string flags) {
  TP_RETURN_IF_ERROR(own);
  return flags;
}

absl::StatusOr<Loaded> LoadWith(LoadPeers& peers, const TensorSource& source,
                                const State& destination, const LoadOptions& options) {
  const LoadAgreement agreement(source, destination.values);
  const int as_rank = peers.world_size() == source.info().world_size ? peers.rank() : 0;
  absl::StatusOr<Match> match = Match::Of(source, destination, as_rank);
  absl::Status own = match.status();
  if (own.ok() && options.strict) own = match->RefuseMissing(source);
  const bool in_company = peers.world_size() > 1;
  ChunkNeeds in_common = own.ok() && in_company ? source.NeedsInCommon(*match) : ChunkNeeds();
  std::string flags =
      own.ok() ? agreement.OwnFlags(*match, options.strict, !in_common.needs.empty()) : "";
  TP_ASSIGN_OR_RETURN(flags, peers.Agree("load", own, std::move(flags)));
  Loaded loaded{source.info()};
  TP_RETURN_IF_ERROR(agreement.Conclude(flags, loaded));
  loaded.missing = match->missing;
  loaded.split_ties = match->split_ties;

  HostRing host;
  if (agreement.WantsRing(flags)) TP_RETURN_IF_ERROR(host.Join(peers, std::move(in_common)));
  const auto fill = [&]() -> absl::Status {
    // Leave the ring after the first try, so that a second try reads without the other ranks.
    const absl::Cleanup leave = [&] { host.Leave(); };
    if (options.with_values) {
      TP_ASSIGN_OR_RETURN(loaded.values, agreement.ReadValues(loaded.resized, options.wait));
    }
    StallTimer timer(options.wait, absl::InfiniteDuration());
    return source.Fill(*match, {in_company, host.ring()}, options.wait,
                       [&, seen = int64_t{0}](int64_t done, int64_t total) mutable {
                         if (options.wait.on_progress) options.wait.on_progress(done, total);
                         if (std::exchange(seen, done) != done) peers.NoteProgress();
                         return timer.CheckInterrupt();
                       });
  };
  own = peers.Persist(fill);
  TP_RETURN_IF_ERROR(peers.Agree("finish loading", own, "").status());
  return loaded;
}

}  // namespace tiepoint

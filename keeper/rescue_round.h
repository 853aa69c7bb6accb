#ifndef TIEPOINT_KEEPER_RESCUE_ROUND_H_
#define TIEPOINT_KEEPER_RESCUE_ROUND_H_

#include <optional>
#include <string>

#include "keeper/offer/offer_service.h"
#include "keeper/parity/parity_service.h"
#include "keeper/parity/regroup_service.h"
#include "keeper/stand_in_session.h"

namespace tiepoint {

// What a stand-in needs of its host.
struct RescueSite {
  const std::string& job;  // as in v1::Joined
  bool all_reach;          // the keepers reach each other
  Peers& peers;
  Holdings& holdings;
  OfferService& offers;
  ParityService& parity;
  RegroupService& regroup;
};

// One stand-in's part in one round of a rescue, whose outcome it leaves with `site.regroup`. All
// stand-ins together:
//
// 1. lock their ranks out of the buffers, and have the coordinator choose a snapshot;
// 2. rebuild it for the ranks of lost hosts, of which `lost_host` is this one's, if any;
// 3. offer it to the next job, and free the memory that is then of no use;
// 4. save it, as ranks would, and close the rescue.
void TakePartInRound(RescueSite site, StandInSession& session, const v1::Round& round,
                     std::optional<int> lost_host);

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_RESCUE_ROUND_H_

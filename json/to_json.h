#ifndef TIEPOINT_JSON_TO_JSON_H_
#define TIEPOINT_JSON_TO_JSON_H_

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "stats/history.h"
#include "stats/stats.h"
#include "tiepoint/client/info.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

using Json = nlohmann::ordered_json;

// JSON has no number for a NaN or an infinity, so those are "NaN", "Infinity" and "-Infinity".
Json JsonOf(std::optional<double> number);
Json JsonOf(const Info& info);
Json JsonOf(const TensorInfo& tensor);
Json JsonOf(const TensorStats& stats);
// `history` is what the series belongs to.
Json JsonOf(const History::Series& series, const History& history);
Json JsonOf(const v1::SaveProgress& save);
Json JsonOf(const v1::RunSummary& run);
// The runs, and their totals.
Json JsonOf(const std::vector<v1::RunSummary>& runs);

// In ASCII. A folder's path need not be UTF-8, and such bytes are replaced. -1 gives one line.
std::string Dump(const Json& json, int indent);

// As in "waiting for memory".
std::string PhaseName(v1::SaveProgress::Phase phase);

}  // namespace tiepoint

#endif  // TIEPOINT_JSON_TO_JSON_H_

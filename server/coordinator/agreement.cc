#include "server/coordinator/agreement.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/limits.h"
#include "store/catalogue/retention.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// A mismatch error if the ranks give different descriptions. An empty one abstains.
absl::Status CheckAgreement(const std::vector<Arrival>& arrivals, std::string_view subject,
                            absl::FunctionRef<std::string(const v1::Arrive&)> describe) {
  std::map<std::string, std::vector<int>> ranks_by_choice;
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    ranks_by_choice[describe(arrivals[rank].request)].push_back(rank);
  }
  ranks_by_choice.erase("");
  if (ranks_by_choice.size() <= 1) return absl::OkStatus();
  std::vector<std::string> choices;
  choices.reserve(ranks_by_choice.size());
  for (const auto& [choice, ranks] : ranks_by_choice) {
    choices.push_back(absl::StrCat(choice, " on ", FormatRanks(ranks)));
  }
  return MismatchError(
      absl::StrCat("the ranks disagree on ", subject, ": ", FormatList(choices, "; ")));
}

std::string DescribeRetention(const v1::Arrive& request) {
  const v1::Retention& retention = SaveOf(request).retention();
  if (!PrunesOrStrips(retention)) return "";
  return absl::StrCat("keep_last=", retention.keep_last(), " keep_best=", retention.keep_best(),
                      " by the ", retention.best_is_highest() ? "highest " : "lowest ",
                      Quote(retention.best_metric()), " keep_every=", retention.keep_every(),
                      " keep_state=", retention.keep_state());
}

}  // namespace

absl::Status CheckSamePurpose(const std::vector<Arrival>& arrivals) {
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "what to do", PurposeOf));
  return CheckAgreement(arrivals, "the kind of call", [](const v1::Arrive& request) {
    return absl::StrCat(request.purpose_case());
  });
}

absl::StatusOr<v1::Save> JoinSaveOptions(const std::vector<Arrival>& arrivals) {
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the step", [](const v1::Arrive& request) {
    return SaveOf(request).has_step() ? absl::StrCat(SaveOf(request).step()) : "";
  }));
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the options", [](const v1::Arrive& request) {
    const v1::Save& save = SaveOf(request);
    return absl::StrCat("overwrite=", save.overwrite() ? "true" : "false",
                        " max_file_size=", save.max_file_size());
  }));
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "what to keep", DescribeRetention));

  v1::Save joined = SaveOf(arrivals.front().request);
  for (const Arrival& arrival : arrivals) {
    const v1::Save& save = SaveOf(arrival.request);
    if (save.has_step()) joined.set_step(save.step());
    if (PrunesOrStrips(save.retention())) *joined.mutable_retention() = save.retention();
    joined.mutable_metrics()->insert(save.metrics().begin(), save.metrics().end());
    if (joined.metrics_size() > kMaxMetrics) {
      return absl::ResourceExhaustedError(
          absl::StrCat("there are more metrics than the limit of ", kMaxMetrics));
    }
  }
  TP_RETURN_IF_ERROR(CheckRetention(joined.retention()));
  return joined;
}

absl::StatusOr<std::string> JoinFlags(const std::vector<Arrival>& arrivals) {
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the number of flags", [](const v1::Arrive& request) {
    return absl::StrCat(request.agree().flags().size());
  }));
  std::string joined = arrivals.front().request.agree().flags();
  for (const Arrival& arrival : arrivals) {
    const std::string& flags = arrival.request.agree().flags();
    for (size_t i = 0; i < flags.size(); ++i) joined[i] = static_cast<char>(joined[i] | flags[i]);
  }
  return joined;
}

absl::Status JoinGathered(const std::vector<Arrival>& arrivals, v1::Verdict& verdict) {
  std::set<std::string_view> seen = {""};
  int64_t bytes = 0;
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    const std::string& own = arrivals[rank].request.agree().gathered();
    if (!seen.insert(own).second) continue;
    bytes += std::ssize(own);
    if (bytes > kMaxGatheredBytes) {
      verdict.clear_gathered();
      return absl::ResourceExhaustedError(absl::StrCat(
          "the ranks tell each other more than the limit of ", FormatBytes(kMaxGatheredBytes)));
    }
    (*verdict.mutable_gathered())[rank] = own;
  }
  return absl::OkStatus();
}

std::vector<std::string> HostMessagesOf(const std::vector<Arrival>& arrivals) {
  const auto message_of = [](const Arrival& one) -> const std::string& {
    return one.request.agree().host_message();
  };
  if (std::ranges::all_of(arrivals, &std::string::empty, message_of)) return {};
  std::vector<std::string> messages(arrivals.size());
  std::map<std::string_view, size_t> lowest;
  for (size_t rank = 0; rank < arrivals.size(); ++rank) {
    const size_t first = lowest.try_emplace(arrivals[rank].host, rank).first->second;
    if (first != rank) messages[first] = messages[rank] = message_of(arrivals[first]);
  }
  return messages;
}

}  // namespace tiepoint

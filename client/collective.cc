#include "client/collective.h"

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "client/load/load.h"
#include "client/memory/snapshot_reader.h"
#include "shard/limits.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Makes the call, or if this rank has failed, fails it for all.
absl::StatusOr<v1::Verdict> CallUnlessFailed(Session& session, const absl::Status& own,
                                             v1::Arrive arrive, const WaitOptions& wait) {
  if (own.ok()) return session.Call(std::move(arrive), wait);
  session.Abandon(own);
  return own;
}

// The OR of all ranks' flags, once all have got this far.
absl::StatusOr<std::string> Agree(Session& session, const absl::Status& own, std::string topic,
                                  std::string flags, const WaitOptions& wait,
                                  bool ends_load = false) {
  v1::Arrive arrive;
  arrive.mutable_agree()->set_topic(std::move(topic));
  arrive.mutable_agree()->set_flags(std::move(flags));
  arrive.mutable_agree()->set_ends_load(ends_load);
  TP_ASSIGN_OR_RETURN(v1::Verdict verdict, CallUnlessFailed(session, own, std::move(arrive), wait));
  return std::move(*verdict.mutable_flags());
}

std::string Topic(std::string_view verb, const Info& info) {
  return absl::StrCat(verb, " ", info.name, " (number ", info.sequence, ")");
}

class JobPeers : public LoadPeers {
 public:
  JobPeers(Session& session, int world_size, const Info& info, const WaitOptions& wait)
      : session_(session), world_size_(world_size), info_(info), wait_(wait) {}

  int rank() const override { return session_.rank(); }
  int world_size() const override { return world_size_; }
  absl::StatusOr<std::string> Agree(std::string_view step, const absl::Status& own,
                                    std::string flags) override {
    return tiepoint::Agree(session_, own, Topic(step, info_), std::move(flags), wait_);
  }
  absl::StatusOr<std::string> HearOnHost(std::string_view step,
                                         const std::string& message) override {
    v1::Arrive arrive;
    arrive.mutable_agree()->set_topic(Topic(step, info_));
    arrive.mutable_agree()->set_host_message(message);
    TP_ASSIGN_OR_RETURN(const v1::Verdict verdict, session_.Call(std::move(arrive), wait_));
    return verdict.host_message();
  }
  bool may_share_memory() const override { return session_.transport() == Transport::kAuto; }
  void NoteProgress() override { session_.NoteProgress(); }
  absl::Status Persist(absl::FunctionRef<absl::Status()> read) override {
    return session_.Persist(wait_, read);
  }

 private:
  Session& session_;
  const int world_size_;
  const Info& info_;
  const WaitOptions& wait_;
};

}  // namespace

absl::StatusOr<std::optional<Info>> FindLatestTogether(Session& session, bool with_state,
                                                       bool in_memory, const WaitOptions& wait) {
  v1::Arrive arrive;
  arrive.mutable_resolve()->mutable_checkpoint()->set_name(kLatest);
  arrive.mutable_resolve()->set_with_state(with_state);
  arrive.mutable_resolve()->set_allow_none(true);
  arrive.mutable_resolve()->set_in_memory(in_memory);
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict, session.Call(std::move(arrive), wait));
  if (!verdict.has_checkpoint()) return std::nullopt;
  Info info = ToInfo(verdict.checkpoint());
  info.in_memory = verdict.has_offered_by();
  return info;
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenTogether(
    Session& session, RunBackend& run, const CheckpointRef& wanted,
    std::optional<Transport> in_memory, const WaitOptions& wait) {
  v1::Arrive arrive;
  *arrive.mutable_resolve()->mutable_checkpoint() = ReferenceTo(wanted.name, wanted.id);
  arrive.mutable_resolve()->set_in_memory(in_memory.has_value());
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                      CallUnlessFailed(session, CheckRef(wanted), std::move(arrive), wait));
  std::shared_ptr<const CheckpointReader> reader;
  // The coordinator keeps the checkpoint from being pruned until the ranks hold it themselves.
  const absl::Status own = session.Persist(wait, [&]() -> absl::Status {
    TP_ASSIGN_OR_RETURN(reader, verdict.has_offered_by()
                                    ? OpenOffered(verdict, run.shared_from_this(), session.rank(),
                                                  in_memory.value_or(Transport::kAuto), wait)
                                    : run.Open(verdict.checkpoint(), /*holds=*/true, wait));
    return absl::OkStatus();
  });
  const std::string topic = Topic("read the tables of", ToInfo(verdict.checkpoint()));
  const absl::Status all = Agree(session, own, topic, "", wait, /*ends_load=*/true).status();
  if (verdict.has_offered_by() && absl::IsDataLoss(all)) {
    if (run.log()) run.log()(absl::StrCat(all.message(), "; turning to the run's commits"));
    return OpenTogether(session, run, wanted, std::nullopt, wait);
  }
  TP_RETURN_IF_ERROR(all);
  return reader;
}

absl::StatusOr<Info> RollBackTogether(Session& session, const CheckpointRef& target,
                                      const WaitOptions& wait) {
  v1::Arrive arrive;
  *arrive.mutable_roll_back() = ReferenceTo(target.name, target.id);
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                      CallUnlessFailed(session, CheckRef(target), std::move(arrive), wait));
  return ToInfo(verdict.checkpoint());
}

absl::Status SetTrainingTogether(Session& session, bool trains, const WaitOptions& wait) {
  v1::Arrive arrive;
  arrive.set_train(trains);
  return session.Call(std::move(arrive), wait).status();
}

absl::StatusOr<std::map<int, std::string>> GatherTogether(Session& session, std::string_view topic,
                                                          std::string_view own,
                                                          const WaitOptions& wait) {
  v1::Arrive arrive;
  arrive.mutable_agree()->set_topic(topic);
  arrive.mutable_agree()->set_gathered(own);
  absl::Status fits;
  if (std::ssize(own) > kMaxGatheredBytes) {
    fits = absl::ResourceExhaustedError(absl::StrCat(
        "a rank tells the others more than the limit of ", FormatBytes(kMaxGatheredBytes)));
  }
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                      CallUnlessFailed(session, fits, std::move(arrive), wait));
  return std::map<int, std::string>(verdict.gathered().begin(), verdict.gathered().end());
}

absl::StatusOr<Loaded> LoadTogether(Session& session, int world_size, const TensorSource& source,
                                    const State& destination, const LoadOptions& options) {
  JobPeers peers(session, world_size, source.info(), options.wait);
  return LoadWith(peers, source, destination, options);
}

}  // namespace tiepoint

#include "bench/programs/large_job/declared_rank.h"

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status_proto.h"
#include "shard/plan/declaration.h"
#include "shard/plan/outline.h"
#include "tiepoint/client/options.h"

namespace tiepoint::bench {
namespace {

constexpr int kLayers = 126;

OutlinedLayout LayoutOf(int rank, int world_size, int layers) {
  State state;
  const auto add = [&](const std::string& name, int64_t width) {
    const auto row = [&](DType dtype, const StateDict& dict) {
      // It is never read. Each has another address, so as not to be taken for a tie.
      static const absl::NoDestructor<std::string> kMemory(16 * kLayers, '\0');
      return Tensor::Shard(dtype, {world_size, width}, {{rank, 0}, {1, width}},
                           &(*kMemory)[dict.tensors.size() % kMemory->size()]);
    };
    state.model.Add(name, row(DType::kBF16, state.model));
    for (const char* kind : {"master/", "exp_avg/", "exp_avg_sq/"})
      state.tensors.Add(kind + name, row(DType::kF32, state.tensors));
  };
  add("model.embed_tokens.weight", 128'256);
  for (int layer = 0; layer < layers; ++layer) {
    for (const auto& [name, width] : {std::pair{"self_attn.q_proj", 16'384},
                                      {"self_attn.k_proj", 1024},
                                      {"self_attn.v_proj", 1024},
                                      {"self_attn.o_proj", 16'384},
                                      {"mlp.gate_proj", 53'248},
                                      {"mlp.up_proj", 53'248},
                                      {"mlp.down_proj", 53'248},
                                      {"input_layernorm", 1},
                                      {"post_attention_layernorm", 1}}) {
      add(absl::StrCat("model.layers.", layer, ".", name, ".weight"), width);
    }
  }
  add("model.norm.weight", 1);
  add("lm_head.weight", 128'256);
  const absl::StatusOr<Declaration> declared = Declaration::Of(state);
  QCHECK_OK(declared);
  return OutlinedLayout::Of(declared->layout);
}

v1::Join JoinOf(int rank, int world_size) {
  v1::Join join;
  join.set_run("run");
  join.set_job_id("large");
  join.set_rank(rank);
  join.set_world_size(world_size);
  join.set_host(absl::StrCat("host-", rank / kRanksOnAHost));
  return join;
}

}  // namespace

DeclaredRank::DeclaredRank(const Connection& coordinator, int rank, int world_size)
    : stream_(
          coordinator.Separate(), JoinOf(rank, world_size), CoordinatorStream::Peer::kDaemon,
          [](auto&&...) {}, nullptr, trainer_) {
  // Real ranks describe all layers, each on a core of its own. One layer has the same rules.
  static const absl::NoDestructor<OutlinedLayout> kWhole(LayoutOf(0, world_size, kLayers));
  v1::OwnBoxes own = LayoutOf(rank, world_size, 1).own;
  own.set_outline(kWhole->own.outline());
  boxes_ = own.SerializeAsString();
  outline_ = &kWhole->outline;
}

void DeclaredRank::BeginSave(const std::string& name) {
  const absl::Duration timeout = ConnectOptions().timeout;
  attempt_.reset();
  has_reported_ = has_verdict_ = false;
  stream_.BeginCall();
  stream_.PaceProgressFor(timeout);
  v1::AttendRequest request;
  const bool is_first = stream_.call() == 1;
  if (is_first) {
    request.mutable_upload()->set_boxes(boxes_);
    stream_.Send(request);
  }
  v1::Arrive& arrive = *request.mutable_arrive();
  arrive.set_timeout_ms(absl::ToInt64Milliseconds(timeout));
  arrive.set_same_layout(!is_first);
  arrive.mutable_save()->set_name(name);
  arrive.mutable_save()->set_max_file_size(SaveOptions().max_file_size);
  arrive.mutable_save()->mutable_retention()->set_keep_last(1);
  stream_.Send(std::move(request));
}

void DeclaredRank::Advance(bool is_written) {
  v1::AttendRequest request;
  while (const std::optional<v1::AttendResponse> response = stream_.Receive()) {
    if (response->wants_outline()) {
      request.mutable_upload()->set_outline(*outline_);
      request.mutable_upload()->set_ends_outline(true);
      stream_.Send(request);
    } else if (response->has_assignment()) {
      attempt_ = response->assignment().attempt();
      writers_ = response->assignment().writers_size();
    } else if (response->has_verdict()) {
      QCHECK_OK(FromProto(response->verdict().status()));
      has_verdict_ = true;
    }
  }
  QCHECK(!stream_.ended()) << stream_.lost();
  if (!attempt_ || has_reported_) return;
  if (!is_written) return stream_.SendProgress();
  request.mutable_report()->set_attempt(*attempt_);
  stream_.Send(std::move(request));
  has_reported_ = true;
}

}  // namespace tiepoint::bench

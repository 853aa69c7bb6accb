#include "tests/chaos/rank.h"

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint::testing {
namespace {

// 20 MB: enough windows for two writers.
constexpr int64_t kRows = 1200;
constexpr int64_t kColumns = 2100;

// A rank's columns of the one tensor. No two elements are equal, in any two steps.
class Columns {
 public:
  Columns(int rank, int world_size)
      : width_(kColumns / world_size), first_(rank * width_), elements_(kRows * width_) {
    state.model.Add("w", Tensor::Shard(DType::kI64, {kRows, kColumns},
                                       {{0, first_}, {kRows, width_}}, elements_.data()));
  }

  void Fill(int64_t step) {
    for (int64_t row = 0; row < kRows; ++row) {
      for (int64_t i = 0; i < width_; ++i) elements_[(row * width_) + i] = Element(step, row, i);
    }
  }

  absl::Status Check(const Info& info) const {
    for (int64_t row = 0; row < kRows; ++row) {
      for (int64_t i = 0; i < width_; ++i) {
        if (elements_[(row * width_) + i] == Element(*info.step, row, i)) continue;
        return absl::DataLossError(absl::StrCat(info.name, " has a wrong element in row ", row));
      }
    }
    return absl::OkStatus();
  }

  State state;

 private:
  int64_t Element(int64_t step, int64_t row, int64_t i) const {
    return (step << 32) + (row * kColumns) + first_ + i;
  }

  const int64_t width_;
  const int64_t first_;
  std::vector<int64_t> elements_;
};

void Print(const char* success, int step, const absl::Status& status) {
  const char* word = status.ok() ? success : "failed";
  if (KindOf(status) == ErrorKind::kOutcomeUnknown) word = "unknown";
  if (absl::IsDataLoss(status)) word = "corrupt";
  std::cout << word << ' ' << step << ' ' << status << '\n' << std::flush;
}

}  // namespace

std::string NameOfStep(int step, bool overwrite) {
  return overwrite ? "rolling" : absl::StrCat("step-", step);
}

void RunRank(const RankTask& task) {
  const auto checkpointer = Checkpointer::Join(
      task.target, {.rank = task.rank,
                    .world_size = task.world_size,
                    .job_id = absl::StrCat(task.step),
                    .connect = {absl::Seconds(6), task.grpc ? Transport::kGrpc : Transport::kAuto},
                    .keep_last = kKeptByChaos});
  if (!checkpointer.ok()) return Print("", task.step, checkpointer.status());
  Columns columns(task.rank, task.world_size);
  std::cout << "joined\n" << std::flush;
  for (const int step : {task.step, task.step + 1}) {
    columns.Fill(step);
    const SaveOptions options{.step = step, .overwrite = task.overwrite};
    const absl::Status status =
        (*checkpointer)->Save(NameOfStep(step, task.overwrite), columns.state, options).status();
    Print("saved", step, status);
    if (!status.ok()) return;
  }
  columns.Fill(0);
  const absl::StatusOr<Loaded> loaded = (*checkpointer)->Load("latest", columns.state);
  Print("loaded", 0, loaded.ok() ? columns.Check(loaded->info) : loaded.status());
}

absl::Status CheckContents(const Checkpoint& checkpoint) {
  Columns all(0, 1);
  TP_RETURN_IF_ERROR(checkpoint.Load(all.state).status());
  return all.Check(checkpoint.info());
}

}  // namespace tiepoint::testing

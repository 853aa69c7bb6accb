#include <algorithm>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "cli/report.h"
#include "cli/table.h"
#include "shard/describe.h"

namespace tiepoint {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string StepOf(const Info& info) { return info.step ? absl::StrCat(*info.step) : "-"; }

std::string TimeOf(const Info& info) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", info.time, absl::LocalTimeZone());
}

std::string PartOf(const std::string& part) { return part.empty() ? "-" : Printable(part); }

std::string KindOf(const std::optional<TensorInfo>& tensor) {
  return tensor ? absl::StrCat(DTypeName(tensor->dtype), " ", FormatShape(tensor->shape))
                : "absent";
}

std::string NumberOf(std::optional<double> number) { return number ? absl::StrCat(*number) : "-"; }

class TextReport : public Report {
 public:
  explicit TextReport(std::ostream& out) : out_(out) {}

  void List(const std::vector<Listing>& listings) override {
    Rows rows = {{"NAME", "STEP", "TIME", "SIZE", "RANKS", "TIES", "PIN"}};
    for (const auto& [run, info] : listings) {
      const std::string name = Printable(run ? absl::StrCat(*run, "/", info.name) : info.name);
      const std::string pin = info.pinned ? "pinned" : "";
      const char* note = info.copied ? "copy" : "";
      if (!info.damage.empty()) note = "damaged";
      if (*note != '\0' && rows.front().back() == "PIN") rows.front().emplace_back("NOTE");
      if (info.sequence > 0) {
        rows.push_back({name, StepOf(info), TimeOf(info), FormatBytes(info.size),
                        absl::StrCat(info.world_size), absl::StrCat(info.ties.size()), pin, note});
      } else {
        rows.push_back({name, "-", "unreadable", "-", "-", "-", pin, note});
      }
    }
    PrintTable(rows, out_);
  }

  void Show(const Checkpoint& checkpoint) override {
    const Info& info = checkpoint.info();
    Rows summary = {{"name", Printable(info.name)},
                    {"path", Printable(info.path)},
                    {"id", Printable(info.id)},
                    {"sequence", absl::StrCat(info.sequence)},
                    {"time", TimeOf(info)},
                    {"step", StepOf(info)},
                    {"size", FormatBytes(info.size)},
                    {"ranks", absl::StrCat(info.world_size)},
                    {"pinned", info.pinned ? "yes" : "no"}};
    for (const auto& [metric, value] : info.metrics) {
      summary.push_back({"metric", absl::StrCat(Printable(metric), " = ", value)});
    }
    PrintTable(summary, out_);

    Rows tensors = {{"PART", "TENSOR", "DTYPE", "SHAPE", "SIZE", "FILE"}};
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      tensors.push_back({PartOf(tensor.part), Printable(tensor.name),
                         std::string(DTypeName(tensor.dtype)), FormatShape(tensor.shape),
                         tensor.kept_name == tensor.name ? FormatBytes(tensor.size) : "tied",
                         Printable(tensor.file)});
    }
    Section(tensors);

    Rows ties = {{"PART", "KEPT", "TIED TO IT"}};
    for (const TieGroup& tie : info.ties) {
      ties.push_back({PartOf(tie.part), Printable(tie.names.front()),
                      Printable(absl::StrJoin(tie.names.begin() + 1, tie.names.end(), ", "))});
    }
    Section(ties);

    Rows files = {{"FILE", "SIZE"}};
    for (const FileInfo& file : checkpoint.files())
      files.push_back({Printable(file.path), FormatBytes(file.size)});
    Section(files);
  }

  void Saves(const std::vector<v1::SaveProgress>& saves) override {
    if (saves.empty()) {
      out_ << "no save is under way\n";
      return;
    }
    Rows rows = {{"NAME", "RANKS", "PHASE", "AGE", "WRITTEN", "WAITING FOR"}};
    for (const v1::SaveProgress& save : saves) {
      const std::vector<int> missing(save.missing_ranks().begin(), save.missing_ranks().end());
      const absl::Duration age = absl::Now() - absl::FromUnixSeconds(save.start_time().seconds());
      rows.push_back({Printable(absl::StrCat(save.run(), "/", save.name())),
                      absl::StrCat(save.world_size()), PhaseName(save.phase()),
                      absl::FormatDuration(absl::Trunc(age, absl::Seconds(1))),
                      save.bytes_total() == 0 ? "-"
                                              : absl::StrCat(FormatBytes(save.bytes_done()), " of ",
                                                             FormatBytes(save.bytes_total())),
                      missing.empty() ? "-" : FormatRanks(missing)});
    }
    PrintTable(rows, out_);
  }

  void Differences(const Comparison& comparison) override {
    Rows rows = {{"PART", "TENSOR", "A", "B", "DIFFERING", "LARGEST", "MEAN"}};
    for (const Difference& one : comparison.differences) {
      const TensorInfo& either = one.first ? *one.first : *one.second;
      rows.push_back({PartOf(either.part), Printable(either.name), KindOf(one.first),
                      KindOf(one.second),
                      one.compared > 0 ? absl::StrCat(one.differing, " of ", one.compared) : "-",
                      NumberOf(one.largest), NumberOf(one.mean)});
    }
    if (rows.size() > 1) PrintTable(rows, out_);
    out_ << "tensors: " << rows.size() - 1 << " different, " << comparison.same << " the same\n";
  }

  void Done(const std::string& deed, const std::string& checkpoint) override {
    out_ << deed << ' ' << Printable(checkpoint) << '\n';
  }

  void Failed(const absl::Status& /*status*/) override {}

 private:
  void Section(const Rows& rows) {
    if (rows.size() == 1) return;
    out_ << '\n';
    PrintTable(rows, out_);
  }

  std::ostream& out_;
};

}  // namespace

std::unique_ptr<Report> MakeTextReport(std::ostream& out) {
  return std::make_unique<TextReport>(out);
}

std::string PhaseName(v1::SaveProgress::Phase phase) {
  return absl::AsciiStrToLower(
      absl::StrReplaceAll(v1::SaveProgress::Phase_Name(phase), {{"PHASE_", ""}, {"_", " "}}));
}

}  // namespace tiepoint

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "cli/report.h"
#include "cli/runs_table.h"
#include "cli/stats_tables.h"
#include "cli/table.h"
#include "json/to_json.h"
#include "shard/describe.h"
#include "store/storage.h"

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

std::string NoteOn(const Info& info) {
  if (!info.damage.empty()) return "damaged";
  std::vector<std::string> notes;
  if (info.copied) notes.emplace_back(info.averaged.empty() ? "copy" : "average");
  if (info.stripped) notes.emplace_back("stripped");
  if (info.rescued) notes.emplace_back("rescued");
  if (info.abandoned) notes.emplace_back("abandoned");
  if (!info.diverged.empty()) notes.emplace_back("diverged");
  if (info.nan && !info.nan->empty()) notes.emplace_back("NaN");
  return absl::StrJoin(notes, ",");
}

std::string MetricsOf(const Info& info) {
  std::vector<std::string> metrics;
  metrics.reserve(info.metrics.size());
  for (const auto& [name, value] : info.metrics)
    metrics.push_back(absl::StrFormat("%s=%.4g", Printable(name), value));
  return FormatList(metrics, " ");
}

// Of a header's metadata, on one line. It leaves out what comes before `start`.
std::string TextOf(const std::optional<std::string>& value, size_t start = 0) {
  constexpr size_t kLongest = 60;
  if (!value) return "absent";
  const std::string text = absl::StrJoin(absl::StrSplit(std::string_view(*value).substr(start),
                                                        absl::ByAnyChar(" \n"), absl::SkipEmpty()),
                                         " ");
  return absl::StrCat(start > 0 ? "..." : "", Printable(text.substr(0, kLongest)),
                      text.size() > kLongest ? "..." : "");
}

// The items that each row of a table stands for, in the order of their first ones.
template <typename Item>
class Folded {
 public:
  struct Row {
    // A row of one keeps that one's name.
    std::string Name(const std::string& first) const {
      return Printable(items.size() == 1 ? first : absl::StrCat(name, " (", items.size(), ")"));
    }

    // What `cell` gives, if that is the same for all.
    template <typename Cell>
    std::string Common(Cell cell) const {
      const std::string first = cell(*items.front());
      const auto is_same = [&](const Item* item) { return cell(*item) == first; };
      return std::ranges::all_of(items, is_same) ? first : "various";
    }

    std::string name;
    std::vector<const Item*> items;
  };

  void Add(const std::string& part, const std::string& name, const Item& item) {
    const auto [position, is_new] = positions_.try_emplace({part, name}, rows_.size());
    if (is_new) rows_.push_back({name});
    rows_[position->second].items.push_back(&item);
  }

  const std::vector<Row>& rows() const { return rows_; }

 private:
  std::map<std::pair<std::string, std::string>, size_t> positions_;
  std::vector<Row> rows_;
};

const TensorInfo& EitherOf(const Difference& one) {
  return one.first ? one.first.value()
                   : one.second.value();  // NOLINT(bugprone-unchecked-optional-access)
}

class TextReport : public Report {
 public:
  TextReport(std::ostream& out, Selection selection)
      : out_(out), selection_(std::move(selection)) {}

  void List(const std::vector<ListedRow>& listings) override {
    Rows rows = {{"NAME", "STEP", "TIME", "SIZE", "RANKS", "TIES", "PIN"}};
    const bool has_metrics = std::ranges::any_of(
        listings, [](const ListedRow& one) { return !one.info.metrics.empty(); });
    const bool has_notes = std::ranges::any_of(
        listings, [](const ListedRow& one) { return !NoteOn(one.info).empty(); });
    if (has_notes) rows.front().emplace_back("NOTE");
    if (has_metrics) rows.front().emplace_back("METRICS");
    for (const auto& [run, info] : listings) {
      const std::string name = Printable(run ? absl::StrCat(*run, "/", info.name) : info.name);
      const std::string pin = info.pinned ? "pinned" : "";
      if (info.sequence > 0) {
        rows.push_back({name, StepOf(info), TimeOf(info), FormatBytes(info.size),
                        absl::StrCat(info.world_size), absl::StrCat(info.ties.size()), pin});
      } else {
        rows.push_back({name, "-", "unreadable", "-", "-", "-", pin});
      }
      if (has_notes) rows.back().push_back(NoteOn(info));
      rows.back().push_back(MetricsOf(info));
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
    if (info.rescued)
      summary.push_back({"rescued", "yes, from a snapshot after its job had ended"});
    if (info.stripped) summary.push_back({"stripped", "yes, of its optimizer state and extra"});
    if (!info.averaged.empty())
      summary.push_back({"average of", Printable(FormatList(info.averaged))});
    if (info.abandoned) summary.push_back({"abandoned", "yes, by a rollback"});
    std::vector<std::string> diverged;
    diverged.reserve(info.diverged.size());
    for (const TensorName& name : info.diverged)
      diverged.push_back(Printable(JoinPath(name.part, name.name)));
    if (!diverged.empty()) summary.push_back({"diverged in", FormatList(diverged)});
    std::vector<std::string> nans;
    for (const TensorName& name : info.nan.value_or(std::vector<TensorName>()))
      nans.push_back(Printable(JoinPath(name.part, name.name)));
    if (!nans.empty()) summary.push_back({"NaN in", FormatList(nans)});
    std::vector<std::string> differing;
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      if (tensor.differs) differing.push_back(Printable(JoinPath(tensor.part, tensor.name)));
    }
    if (!differing.empty()) summary.push_back({"ranks differ in", FormatList(differing)});
    PrintTable(summary, out_);

    Rows tensors = {{"PART", "TENSOR", "DTYPE", "SHAPE", "SIZE", "FILE"}};
    Folded<TensorInfo> folded;
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      if (selection_.Includes(tensor.part, tensor.name))
        folded.Add(tensor.part, selection_.RowOf(tensor.part, tensor.name), tensor);
    }
    for (const auto& row : folded.rows()) {
      int64_t size = 0;
      bool all_tied = true;
      for (const TensorInfo* tensor : row.items) {
        if (tensor->kept_name != tensor->name) continue;
        size += tensor->size;
        all_tied = false;
      }
      tensors.push_back(
          {PartOf(row.items[0]->part), row.Name(row.items[0]->name),
           row.Common([](const auto& one) { return std::string(DTypeName(one.dtype)); }),
           row.Common([](const auto& one) { return FormatShape(one.shape); }),
           all_tied ? "tied" : FormatBytes(size),
           row.Common([](const auto& one) { return Printable(one.file); })});
    }
    Section(tensors);

    Rows ties = {{"PART", "KEPT", "TIED TO IT"}};
    for (const TieGroup& tie : info.ties) {
      ties.push_back({PartOf(tie.part), Printable(tie.names.front()),
                      Printable(absl::StrJoin(tie.names.begin() + 1, tie.names.end(), ", "))});
    }
    Section(ties);

    Rows metadata = {{"PART", "METADATA", "VALUE"}};
    std::vector<std::string> models = info.parts;
    models.insert(models.begin(), "");
    for (const std::string& part : models) {
      for (const auto& [key, value] : checkpoint.notes(part).metadata)
        metadata.push_back({PartOf(part), TextOf(key), TextOf(value)});
    }
    Section(metadata);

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
      rows.push_back({Printable(JoinPath(save.run(), save.name())), absl::StrCat(save.world_size()),
                      PhaseName(save.phase()),
                      absl::FormatDuration(absl::Trunc(age, absl::Seconds(1))),
                      save.bytes_total() == 0 ? "-"
                                              : absl::StrCat(FormatBytes(save.bytes_done()), " of ",
                                                             FormatBytes(save.bytes_total())),
                      missing.empty() ? "-" : FormatRanks(missing)});
    }
    PrintTable(rows, out_);
  }

  void Runs(const std::vector<v1::RunSummary>& runs) override { PrintRuns(runs, out_); }

  void Stats(const std::vector<TensorStats>& tensors) override {
    PrintStats(tensors, selection_.folds, out_);
  }

  void Changes(const History& history) override { PrintChanges(history, selection_.folds, out_); }

  void Differences(const Comparison& comparison) override {
    Rows rows = {{"PART", "TENSOR", "A", "B", "DIFFERING", "LARGEST", "MEAN"}};
    Folded<Difference> folded;
    for (const Difference& one : comparison.differences)
      folded.Add(EitherOf(one).part, selection_.RowOf(EitherOf(one).part, EitherOf(one).name), one);
    for (const auto& row : folded.rows()) {
      Difference sum;
      for (const Difference* one : row.items) {
        sum.differing += one->differing;
        sum.compared += one->compared;
        if (const std::optional<double> largest = one->largest;
            largest && (!sum.largest || std::isnan(*largest) || *largest > *sum.largest)) {
          sum.largest = largest;
        }
        if (const std::optional<double> mean = one->mean)
          sum.mean = sum.mean.value_or(0) + (*mean * static_cast<double>(one->compared));
      }
      if (sum.mean) *sum.mean /= static_cast<double>(std::max<int64_t>(sum.compared, 1));
      const TensorInfo& first = EitherOf(*row.items[0]);
      rows.push_back({PartOf(first.part), row.Name(first.name),
                      row.Common([](const Difference& one) { return KindOf(one.first); }),
                      row.Common([](const Difference& one) { return KindOf(one.second); }),
                      sum.compared > 0 ? absl::StrCat(sum.differing, " of ", sum.compared) : "-",
                      NumberOf(sum.largest), NumberOf(sum.mean)});
    }
    if (rows.size() > 1) PrintTable(rows, out_);
    Rows metadata = {{"PART", "METADATA", "A", "B"}};
    for (const MetadataDifference& one : comparison.metadata) {
      // A long value, such as a LoRA's config, is shown from just before where it differs.
      constexpr size_t kBefore = 30;
      const size_t same = one.first && one.second
                              ? absl::FindLongestCommonPrefix(*one.first, *one.second).size()
                              : 0;
      const size_t start = same > kBefore ? same - kBefore : 0;
      metadata.push_back(
          {PartOf(one.part), TextOf(one.key), TextOf(one.first, start), TextOf(one.second, start)});
    }
    if (metadata.size() > 1) {
      PrintTable(metadata, out_);
      out_ << "metadata: " << comparison.metadata.size() << " different\n";
    }
    out_ << "tensors: " << comparison.differences.size() << " different, " << comparison.same
         << " the same\n";
  }

  // As it is, for a script.
  void Path(const Info& info) override { out_ << info.path << '\n'; }

  void Done(const std::string& deed, const std::string& checkpoint) override {
    out_ << deed << ' ' << Printable(checkpoint) << '\n' << std::flush;
  }

  void Failed(const absl::Status& /*status*/) override {}

 private:
  void Section(const Rows& rows) {
    if (rows.size() == 1) return;
    out_ << '\n';
    PrintTable(rows, out_);
  }

  std::ostream& out_;
  const Selection selection_;
};

}  // namespace

std::unique_ptr<Report> MakeTextReport(std::ostream& out, Selection selection) {
  return std::make_unique<TextReport>(out, std::move(selection));
}

}  // namespace tiepoint

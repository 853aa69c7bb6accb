#ifndef TIEPOINT_CLI_REPORT_H_
#define TIEPOINT_CLI_REPORT_H_

#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cli/selection.h"
#include "convert/convert.h"
#include "stats/history.h"
#include "stats/stats.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// A line of a listing. The run is set when a listing spans a daemon's runs.
struct ListedRow {
  std::optional<std::string> run;
  Info info;
};

// What the commands print: tables for people, or JSON for scripts.
class Report {
 public:
  virtual ~Report() = default;
  virtual void List(const std::vector<ListedRow>& listings) = 0;
  virtual void Show(const Checkpoint& checkpoint) = 0;
  virtual void Saves(const std::vector<v1::SaveProgress>& saves) = 0;
  virtual void Runs(const std::vector<v1::RunSummary>& runs) = 0;
  virtual void Stats(const std::vector<TensorStats>& tensors) = 0;
  virtual void Changes(const History& history) = 0;
  virtual void Differences(const Comparison& comparison) = 0;
  virtual void Path(const Info& info) = 0;
  // `deed` is a word such as "verified".
  virtual void Done(const std::string& deed, const std::string& checkpoint) = 0;
  // Besides the message on stderr.
  virtual void Failed(const absl::Status& status) = 0;
};

std::unique_ptr<Report> MakeTextReport(std::ostream& out, Selection selection);
std::unique_ptr<Report> MakeJsonReport(std::ostream& out, Selection selection);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_REPORT_H_

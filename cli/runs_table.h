#ifndef TIEPOINT_CLI_RUNS_TABLE_H_
#define TIEPOINT_CLI_RUNS_TABLE_H_

#include <ostream>
#include <vector>

#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// A row for each run, and one for the totals.
void PrintRuns(const std::vector<v1::RunSummary>& runs, std::ostream& out);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_RUNS_TABLE_H_

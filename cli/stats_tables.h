#ifndef TIEPOINT_CLI_STATS_TABLES_H_
#define TIEPOINT_CLI_STATS_TABLES_H_

#include <ostream>
#include <vector>

#include "stats/history.h"
#include "stats/stats.h"

namespace tiepoint {

// With `brief`, these print only the first rows, which fit a terminal.
void PrintStats(const std::vector<TensorStats>& tensors, bool brief, std::ostream& out);
void PrintChanges(const History& history, bool brief, std::ostream& out);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_STATS_TABLES_H_

#ifndef TIEPOINT_WRAPPER_REPORTS_H_
#define TIEPOINT_WRAPPER_REPORTS_H_

#include <array>
#include <csignal>

#include "snapshot/keeper_socket.h"
#include "tiepoint/v1/keeper.pb.h"

namespace tiepoint {

// What a rank tells the `tiepoint run` that it runs under. Each report has a connection of its own,
// so a forked child inherits nothing. Without a wrapper, the reports do nothing.

// It holds the address of the wrapper's socket.
inline constexpr const char* kWrapperVariable = "TIEPOINT_WRAPPER";

// What schedulers send to warn a job.
inline constexpr std::array kSchedulerSignals = {SIGTERM, SIGUSR1};

bool HasWrapper();

// A Checkpointer has opened. `notice` is the signal that it takes for a notice, or 0 for none.
void ReportOpened(int notice);

// The rank takes snapshots between its saves, and has a keeper for them.
void ReportSnapshots();

// The job has come to the step at which it saves and stops.
void ReportStopping();

void ReportClosed(int notice, v1::End end);

// Lets the wrapper wait for this keeper in the rank's place. False if no wrapper has been reached.
bool ReportKeeper(const KeeperSocket& keeper);

}  // namespace tiepoint

#endif  // TIEPOINT_WRAPPER_REPORTS_H_

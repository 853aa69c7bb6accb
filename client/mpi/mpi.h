#ifndef TIEPOINT_CLIENT_MPI_MPI_H_
#define TIEPOINT_CLIENT_MPI_MPI_H_

#include <mpi.h>

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/client/options.h"

namespace tiepoint::mpi {

// Checkpointer::Join for the ranks of `communicator`, which supplies the rank, the world size and
// the broadcast. It is an MPI collective, and the only time that MPI is used: no later call needs
// it, so any threading level will do, and a dead rank cannot hang a save.
absl::StatusOr<std::unique_ptr<Checkpointer>> Join(MPI_Comm communicator, std::string_view target,
                                                   JobOptions options = {});

}  // namespace tiepoint::mpi

#endif  // TIEPOINT_CLIENT_MPI_MPI_H_

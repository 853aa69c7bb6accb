// Users of the tarball compile this file with their own MPI, so it needs only public headers.

#include "tiepoint/client/mpi/mpi.h"

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace tiepoint::mpi {
namespace {

absl::Status Failure(int code) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return absl::UnavailableError(absl::StrCat("MPI failed: ", text.data()));
}

absl::StatusOr<std::string> Broadcast(MPI_Comm communicator, std::string message) {
  int length = static_cast<int>(message.size());
  int code = MPI_Bcast(&length, 1, MPI_INT, 0, communicator);
  if (code != MPI_SUCCESS) return Failure(code);
  message.resize(length);
  code = MPI_Bcast(message.data(), length, MPI_BYTE, 0, communicator);
  if (code != MPI_SUCCESS) return Failure(code);
  return message;
}

int CountRanksOnThisHost(MPI_Comm communicator, int* ranks) {
  MPI_Comm host = MPI_COMM_NULL;
  int code = MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  if (code != MPI_SUCCESS) return code;
  code = MPI_Comm_size(host, ranks);
  MPI_Comm_free(&host);
  return code;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpointer>> Join(MPI_Comm communicator, std::string_view target,
                                                   JobOptions options) {
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized == 0) return absl::FailedPreconditionError("call MPI_Init first");
  int neighbours = 0;
  int code = MPI_Comm_rank(communicator, &options.rank);
  if (code == MPI_SUCCESS) code = MPI_Comm_size(communicator, &options.world_size);
  if (code == MPI_SUCCESS) code = CountRanksOnThisHost(communicator, &neighbours);
  if (code != MPI_SUCCESS) return Failure(code);
  options.single_host = neighbours == options.world_size;
  options.broadcast = [communicator](const std::string& message) {
    return Broadcast(communicator, message);
  };
  return Checkpointer::Join(target, options);
}

}  // namespace tiepoint::mpi

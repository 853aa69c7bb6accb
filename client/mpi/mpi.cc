#include "client/mpi/mpi.h"

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace tiepoint::mpi {
namespace {

absl::Status Check(int code) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return absl::UnavailableError(absl::StrCat("MPI failed: ", text.data()));
}

absl::StatusOr<std::string> Broadcast(MPI_Comm communicator, std::string message) {
  int length = static_cast<int>(message.size());
  TP_RETURN_IF_ERROR(Check(MPI_Bcast(&length, 1, MPI_INT, 0, communicator)));
  message.resize(length);
  TP_RETURN_IF_ERROR(Check(MPI_Bcast(message.data(), length, MPI_BYTE, 0, communicator)));
  return message;
}

absl::StatusOr<int> RanksOnThisHost(MPI_Comm communicator) {
  MPI_Comm host = MPI_COMM_NULL;
  TP_RETURN_IF_ERROR(
      Check(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host)));
  int ranks = 0;
  const absl::Status status = Check(MPI_Comm_size(host, &ranks));
  MPI_Comm_free(&host);
  TP_RETURN_IF_ERROR(status);
  return ranks;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpointer>> Join(MPI_Comm communicator, std::string_view target,
                                                   JobOptions options) {
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized == 0) return absl::FailedPreconditionError("call MPI_Init first");
  TP_RETURN_IF_ERROR(Check(MPI_Comm_rank(communicator, &options.rank)));
  TP_RETURN_IF_ERROR(Check(MPI_Comm_size(communicator, &options.world_size)));
  TP_ASSIGN_OR_RETURN(const int neighbours, RanksOnThisHost(communicator));
  options.single_host = neighbours == options.world_size;
  options.broadcast = [communicator](const std::string& message) {
    return Broadcast(communicator, message);
  };
  return Checkpointer::Join(target, options);
}

}  // namespace tiepoint::mpi

#ifndef TIEPOINT_CLIENT_MEMORY_KEEPER_CALLS_H_
#define TIEPOINT_CLIENT_MEMORY_KEEPER_CALLS_H_

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "rpc/connection.h"
#include "rpc/status.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Connects with the keeper's full token if `keeper` has that, and otherwise with the read-only one.
inline absl::StatusOr<Connection> ConnectToKeeper(const v1::Keeper& keeper) {
  TP_ASSIGN_OR_RETURN(const Address address, Address::Parse(keeper.address()));
  // On this host, the same loopback port would belong to some other process.
  if (address.IsLoopback() && keeper.host() != HostId())
    return absl::UnavailableError("a keeper on another host listens on its loopback alone");
  const std::vector<int> ranks(keeper.ranks().begin(), keeper.ranks().end());
  return Connection::To(address, absl::StrCat("the keeper of ", FormatRanks(ranks)),
                        keeper.token().empty() ? keeper.read_only_token() : keeper.token());
}

template <typename Stub, typename Request, typename Response>
using KeeperMethod = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> CallKeeper(const Connection& keeper, grpc::ClientContext& context,
                                    KeeperMethod<Stub, Request, Response> method,
                                    const Request& request, absl::Duration limit) {
  keeper.Prepare(context, limit);
  Stub stub(keeper.channel());
  Response response;
  TP_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response), keeper.peer()));
  return response;
}

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_MEMORY_KEEPER_CALLS_H_

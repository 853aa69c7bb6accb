#ifndef TIEPOINT_SERVER_SERVICES_SERVICES_H_
#define TIEPOINT_SERVER_SERVICES_SERVICES_H_

#include <memory>

#include "server/coordinator/coordinator.h"
#include "server/options.h"
#include "server/services/run_watchers.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace tiepoint {

// The services that answer each call by itself. Their arguments must outlive them.
std::unique_ptr<grpc::Service> MakeAdminService(const ServerOptions& options, RunCache& runs,
                                                const Coordinator& coordinator);
std::unique_ptr<grpc::Service> MakeReaderService(const ServerOptions& options, RunCache& runs,
                                                 RunWatchers& watchers);

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SERVICES_SERVICES_H_

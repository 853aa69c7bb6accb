#include "wrapper/reports.h"

#include <array>
#include <cstdlib>
#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "snapshot/keeper_socket.h"
#include "tiepoint/v1/keeper.pb.h"

namespace tiepoint {
namespace {

// A launcher may have carried the variable to another host, where nobody listens.
bool Send(const v1::KeeperMessage& message, std::span<const int> descriptors = {}) {
  const char* address = std::getenv(kWrapperVariable);
  if (address == nullptr) return false;
  const absl::StatusOr<KeeperSocket> wrapper = KeeperSocket::Connect(address);
  if (!wrapper.ok() || !wrapper->Send(message, descriptors).ok()) return false;
  // The wrapper hangs up once it has ended the launcher, which must not see this rank exit.
  if (message.has_closed()) wrapper->Receive(absl::Seconds(10)).IgnoreError();
  return true;
}

}  // namespace

bool HasWrapper() { return std::getenv(kWrapperVariable) != nullptr; }

void ReportOpened(int notice) {
  v1::KeeperMessage message;
  message.mutable_opened()->set_notice(notice);
  Send(message);
}

void ReportSnapshots() {
  v1::KeeperMessage message;
  message.mutable_snapshots();
  Send(message);
}

void ReportStopping() {
  v1::KeeperMessage message;
  message.mutable_stopping();
  Send(message);
}

void ReportClosed(int notice, v1::End end) {
  v1::KeeperMessage message;
  message.mutable_closed()->set_notice(notice);
  message.mutable_closed()->set_end(end);
  Send(message);
}

bool ReportKeeper(const KeeperSocket& keeper) {
  v1::KeeperMessage message;
  message.mutable_keeper();
  return Send(message, std::array{keeper.descriptor()});
}

}  // namespace tiepoint

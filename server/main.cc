// tiepointd: the daemon.

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <pthread.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <string>
#include <utility>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "server/server.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/folder_storage.h"

namespace tiepoint {
namespace {

struct Flags {
  std::string root;
  std::string listen = "127.0.0.1:7461";
  bool insecure = false;
  ServerOptions server{.log_saves = true};
};

absl::Status Serve(Flags flags) {
  ServerOptions& options = flags.server;
  TP_ASSIGN_OR_RETURN(options.listen, Address::Parse(flags.listen));
  TP_ASSIGN_OR_RETURN(options.token, ChooseToken(""));
  if (!options.listen.IsLoopback() && options.token.empty() && !flags.insecure) {
    return absl::InvalidArgumentError(
        absl::StrCat("anyone who reaches ", flags.listen,
                     " could read and delete checkpoints; set TIEPOINT_TOKEN, or pass --insecure"));
  }
  if (flags.root.find("://") != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrCat("the root ", Quote(flags.root), " must be a folder"));
  }
  TP_ASSIGN_OR_RETURN(options.storage, OpenFolderStorage(flags.root));
  TP_RETURN_IF_ERROR(options.storage->MakeDirectories(""));

  // Each rank has two connections, and the usual soft limit is 1024.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // Blocked before any thread starts, so that they come to sigwait.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // A closed log pipe or a limit on file sizes is an error of one call, not the daemon's end.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  TP_ASSIGN_OR_RETURN(const auto server, Server::Start(std::move(options)));
  std::cout << "listening on " << server->address().ToString() << '\n' << std::flush;
  int received = 0;
  sigwait(&stop_signals, &received);
  return absl::OkStatus();
}

}  // namespace
}  // namespace tiepoint

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws only for a wrongly defined option.
int main(int argc, char** argv) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);

  tiepoint::Flags flags;
  CLI::App app("Merges the shards that training ranks send into atomic, unified checkpoints.",
               "tiepointd");
  app.footer("If TIEPOINT_TOKEN is set, clients need the same token.");
  app.add_option("--root", flags.root, "The folder that holds the runs")
      ->required()
      ->type_name("DIR");
  app.add_option("--listen", flags.listen, "Port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option("--memory", flags.server.memory, "The budget for the buffers of all saves")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE")
      ->default_str("256MiB");
  app.add_option("--keep-last", flags.server.keep_last,
                 "After a save, keep only the last N checkpoints of its run and the pinned ones")
      ->check(CLI::Range(1, 1 << 30).description(""))
      ->type_name("N");
  app.add_flag("--insecure", flags.insecure, "Listen beyond loopback without a token");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  const absl::Status status = tiepoint::Serve(std::move(flags));
  if (status.ok()) return 0;
  std::cerr << "tiepointd: " << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

// tiepointd: the daemon.

#include <malloc.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/version.h"
#include "daemon/monitor.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "keeper/keeper.h"
#include "rpc/process_setup.h"
#include "rpc/status.h"
#include "rpc/wire.h"
#include "server/access.h"
#include "server/options.h"
#include "server/server.h"
#include "store/catalogue/commit.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

struct Flags {
  std::string root;
  std::string keeper;
  std::string listen = "127.0.0.1:7461";
  std::string metrics;
  std::string writer_of;
  bool coordinate_only = false;
  int64_t memory = ServerOptions().memory;
  std::string advertise;
  int keep_last = 0;
  int keep_best = 0;
  std::string best_metric;
  std::string best_mode = "min";
  int64_t keep_every = 0;
  int keep_state = 0;
  std::string token_file;
  std::string read_only_token_file;
  TlsOptions tls_files;
  bool insecure = false;
  double drain_seconds = 60;
};

void Define(CLI::App& app, Flags& flags) {
  const auto positive = CLI::Range(1, 1 << 30).description("");
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return app.add_option(name, value, help)->type_name(type);
  };
  auto* root =
      add("--root", flags.root, "DIR", "The folder that holds the runs, or s3://BUCKET/PREFIX");
  auto* keeper =
      add("--keeper", flags.keeper, "ADDRESS",
          "Only keep snapshots, for ranks that have this @NAME or path as TIEPOINT_KEEPER")
          ->excludes(root);
  app.callback([root, keeper] {
    if (root->empty() && keeper->empty()) throw CLI::RequiredError("--root");
  });
  app.set_version_flag("--version", absl::StrCat("tiepointd ", kVersion));
  add("--listen", flags.listen, "HOST:PORT", "Port 0 picks a free one")
      ->take_last()
      ->capture_default_str();
  add("--memory", flags.memory, "SIZE", "The budget for the buffers of all saves")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->default_str("256MiB");
  add("--metrics", flags.metrics, "HOST:PORT", "Serve Prometheus metrics here, without a token");
  add("--drain", flags.drain_seconds, "SECONDS",
      "How long SIGTERM waits for saves under way, or for a keeper's jobs")
      ->check(CLI::Range(0.0, 1e6).description(""))
      ->capture_default_str();

  app.option_defaults()->group("Retention, for jobs that give no rule");
  add("--keep-last", flags.keep_last, "N", "Keep a run's last N checkpoints")->check(positive);
  auto* metric = add("--best-metric", flags.best_metric, "NAME", "What --keep-best goes by");
  metric->needs(
      add("--keep-best", flags.keep_best, "N", "Keep its best N")->check(positive)->needs(metric));
  add("--best-mode", flags.best_mode, "min|max", "Which values are best")
      ->check(CLI::IsMember({"min", "max"}).description(""))
      ->capture_default_str();
  add("--keep-every", flags.keep_every, "N", "Keep those whose step is a multiple of N")
      ->check(positive);
  add("--keep-state", flags.keep_state, "N", "Strip the training state of all but its last N")
      ->check(positive);

  app.option_defaults()->group("Access");
  add("--token-file", flags.token_file, "FILE", "The token; by default TIEPOINT_TOKEN");
  add("--read-only-token-file", flags.read_only_token_file, "FILE",
      "A token that can list and load");
  auto* key = add("--tls-key", flags.tls_files.key, "FILE", "The certificate's private key");
  key->needs(add("--tls-cert", flags.tls_files.certificate, "FILE", "Serve TLS")->needs(key));
  add("--tls-client-ca", flags.tls_files.client_ca, "FILE",
      "Demand client certificates signed by this")
      ->needs(key);
  app.add_flag("--insecure", flags.insecure,
               "Without a token, admit anyone and not only this user");

  app.option_defaults()->group("Several writers");
  auto* writer_of =
      add("--writer-of", flags.writer_of, "HOST:PORT", "Only write, for this coordinator");
  add("--advertise", flags.advertise, "HOST", "The name by which ranks reach this writer")
      ->needs(writer_of);
  app.add_flag("--coordinate-only", flags.coordinate_only, "Leave all writing to others")
      ->excludes(writer_of);
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  TP_ASSIGN_OR_RETURN(std::string token, ReadCredentials(path));
  if (token.empty())
    return absl::InvalidArgumentError(absl::StrCat(Quote(path), " holds no token"));
  return ChooseToken(std::move(token));
}

absl::Status SetAccess(const Flags& flags, ServerOptions& options) {
  TP_ASSIGN_OR_RETURN(options.token,
                      flags.token_file.empty() ? ChooseToken("") : ReadToken(flags.token_file));
  if (!flags.read_only_token_file.empty()) {
    TP_ASSIGN_OR_RETURN(options.read_only_token, ReadToken(flags.read_only_token_file));
    if (options.read_only_token == options.token) {
      return absl::InvalidArgumentError("the read-only token is the same as the other");
    }
  }
  for (const auto field : {&TlsOptions::certificate, &TlsOptions::key, &TlsOptions::client_ca}) {
    if ((flags.tls_files.*field).empty()) continue;
    if (!options.tls) options.tls.emplace();
    TP_ASSIGN_OR_RETURN(*options.tls.*field, ReadCredentials(flags.tls_files.*field));
    // An empty authority would otherwise let every client in.
    if ((*options.tls.*field).empty())
      return absl::InvalidArgumentError(absl::StrCat(Quote(flags.tls_files.*field), " is empty"));
  }
  options.insecure = flags.insecure;
  // The server would refuse too, but only after the root has been made.
  const absl::Status safe = CheckListenAddress(options);
  if (safe.ok()) return safe;
  return absl::InvalidArgumentError(absl::StrCat(
      safe.message(), ", demand client certificates with --tls-client-ca, or pass --insecure"));
}

absl::StatusOr<ServerOptions> OptionsOf(const Flags& flags) {
  ServerOptions options{.advertised_host = Address::HostOf(flags.advertise),
                        .writes = !flags.coordinate_only,
                        .memory = flags.memory};
  TP_ASSIGN_OR_RETURN(options.listen, Address::Parse(flags.listen));
  TP_RETURN_IF_ERROR(SetAccess(flags, options));
  options.retention.set_keep_last(flags.keep_last);
  options.retention.set_keep_best(flags.keep_best);
  options.retention.set_best_metric(flags.best_metric);
  options.retention.set_best_is_highest(flags.best_mode == "max");
  options.retention.set_keep_every(flags.keep_every);
  options.retention.set_keep_state(flags.keep_state);
  if (std::string_view address = flags.writer_of; !address.empty()) {
    const bool says_tls = absl::ConsumePrefix(&address, "grpcs://");
    absl::ConsumePrefix(&address, "grpc://");
    TP_ASSIGN_OR_RETURN(options.writer_of, Address::Parse(address));
    // Ranks reach a writer as they do its coordinator.
    options.writer_of->tls = options.tls.has_value();
    if (says_tls && !options.tls)
      return absl::InvalidArgumentError(
          "the writer of a coordinator with TLS needs --tls-cert too");
  }
  TP_ASSIGN_OR_RETURN(options.storage, OpenStorage(flags.root, Links::kRefuse));
  if (!options.writer_of) TP_RETURN_IF_ERROR(options.storage->MakeDirectories(""));
  // So that wrong credentials or a missing bucket show now, and not at the first save.
  TP_RETURN_IF_ERROR(options.storage->List("").status());
  if (!options.writer_of) options.unfit = CheckFit(Catalogue(options.storage, ""));
  LOG_IF(WARNING, !options.unfit.ok()) << "saves will fail: " << options.unfit.message();
  return options;
}

// Returns the signals that stop the daemon, which are blocked in all threads started from now on.
sigset_t PrepareProcess() {
  // gRPC allocates every payload afresh, on any of its threads. One heap that keeps what is freed
  // spares the page faults, and holds less than a heap for each thread.
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  // Each rank has two connections, and the usual soft limit is 1024.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // A closed log pipe or a limit on file sizes is an error of one call, not the daemon's end.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // A scheduler sends its warning to every process of the job.
  std::signal(SIGUSR1, SIG_IGN);
  std::signal(SIGUSR2, SIG_IGN);
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  return stop_signals;
}

bool Signalled(const sigset_t& signals, bool wait) {
  const timespec limit{.tv_nsec = wait ? 50'000'000 : 0};
  return sigtimedwait(&signals, nullptr, &limit) > 0;
}

absl::Status Keep(const Flags& flags) {
  const sigset_t stop_signals = PrepareProcess();
  // The rescue goes on when the job's terminal closes.
  std::signal(SIGHUP, SIG_IGN);
  TP_ASSIGN_OR_RETURN(const Descriptor listener, OpenKeeper(flags.keeper));
  std::cout << "keeping snapshots at " << flags.keeper << '\n' << std::flush;
  RunKeeper(listener, flags.keeper == "-", absl::Seconds(flags.drain_seconds),
            [&] { return Signalled(stop_signals, /*wait=*/false); });
  return absl::OkStatus();
}

absl::Status Serve(const Flags& flags) {
  if (!flags.keeper.empty()) return Keep(flags);
  const sigset_t stop_signals = PrepareProcess();
  TP_ASSIGN_OR_RETURN(ServerOptions options, OptionsOf(flags));
  const auto monitor = std::make_shared<Monitor>();
  options.on_save = [monitor](const SaveRecord& record) { monitor->Record(record); };
  InitializeGrpc();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  TP_ASSIGN_OR_RETURN(const auto server, Server::Start(options));

  std::unique_ptr<prometheus::Exposer> exposer;
  std::jthread surveyor;
  if (!flags.metrics.empty()) {
    TP_ASSIGN_OR_RETURN(Address address, Address::Parse(flags.metrics));
    TP_ASSIGN_OR_RETURN(exposer, monitor->Expose(address, *server));
    address.port = exposer->GetListeningPorts().front();
    LOG(INFO) << "metrics on " << address.ToString();
    if (!options.writer_of) surveyor = std::jthread([&] { monitor->Survey(options.storage); });
  }

  for (bool announced = false; !Signalled(stop_signals, /*wait=*/announced || options.writer_of);) {
    const absl::Status enlisted = server->Registered();
    if (IsConnectionLost(enlisted)) {
      LOG_EVERY_N_SEC(INFO, 10) << "waiting for the coordinator: " << enlisted.message();
      continue;
    }
    TP_RETURN_IF_ERROR(enlisted);
    if (!std::exchange(announced, true)) {
      std::cout << "listening on " << server->address().ToString() << '\n' << std::flush;
    }
  }
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(flags.drain_seconds);
  // A second signal ends the wait.
  server->Drain([&] {
    return std::chrono::steady_clock::now() > deadline || Signalled(stop_signals, /*wait=*/false);
  });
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
  tiepoint::Define(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = tiepoint::Serve(flags);
  if (status.ok()) return 0;
  std::cerr << "tiepointd: " << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

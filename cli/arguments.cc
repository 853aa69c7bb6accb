#include "cli/arguments.h"

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/target.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInside = "tiepoint-checkpoint";

absl::Status NamesARun(const std::string& argument) {
  return absl::InvalidArgumentError(
      absl::StrCat(Quote(argument), " is a run, not a checkpoint; name one in it, such as ",
                   Quote(absl::StrCat(absl::StripSuffix(argument, "/"), "/", kLatest))));
}

}  // namespace

bool IsRun(const std::string& text, const ConnectOptions& connect) {
  std::error_code ignored;
  if (!absl::StrContains(text, "://")) {
    const fs::path folder = ExpandHome(text);
    if (fs::exists(folder / kManifestFile, ignored)) return false;
    if (fs::exists(folder / kPrivateFolder, ignored)) return true;
  }
  return HasCheckpoints(text, connect);
}

bool HasCheckpoints(const std::string& text, ConnectOptions connect) {
  connect.on_warning = [](const std::string&) {};
  const absl::StatusOr<RunClient> run = RunClient::Connect(text, connect);
  return run.ok() && !run->List().value_or(std::vector<Info>()).empty();
}

bool HasBeenSavedTo(const std::string& text, const ConnectOptions& connect) {
  if (absl::StrContains(text, "://")) return IsRun(text, connect);
  std::error_code ignored;
  return fs::exists(fs::path(ExpandHome(text)) / kPrivateFolder, ignored);
}

absl::StatusOr<Named> Locate(const std::string& argument, const ConnectOptions& connect) {
  std::string text = argument;
  while (text.size() > 1 && text.ends_with('/')) text.pop_back();
  if (const fs::path last = fs::path(text).filename();
      !absl::StrContains(text, "://") && (last == "." || last == "..")) {
    std::error_code ignored;
    text = fs::canonical(text, ignored);
  }
  // An integration has saved to this very path, as in Python's checkpoint_path.py.
  if (std::error_code ignored; fs::exists(fs::path(ExpandHome(text)) / kInside, ignored))
    absl::StrAppend(&text, "/", kInside);
  const size_t slash = text.rfind('/');
  const std::string target = slash == std::string::npos ? "." : text.substr(0, slash + 1);
  const absl::StatusOr<Target> parsed = Target::Parse(target);
  if (target.ends_with("://") || (parsed.ok() && parsed->run.empty())) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(argument),
        " names no checkpoint; write grpc://HOST:PORT/RUN/NAME, where NAME may be `latest`"));
  }
  TP_ASSIGN_OR_RETURN(RunClient run, RunClient::Connect(target, connect));
  return Named{std::move(run), text.substr(slash + 1), target};
}

absl::Status CheckIsRun(const std::string& folder) {
  std::error_code ignored;
  if (std::error_code error; !fs::exists(folder, error)) {
    if (error) return StorageError(error.value(), "look at", folder);
    return absl::NotFoundError(absl::StrCat("there is no folder ", Quote(folder)));
  }
  if (fs::exists(fs::path(folder) / kManifestFile, ignored) &&
      !fs::exists(fs::path(folder) / kClaimFolder, ignored)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(folder), " is a checkpoint, not a run; use `show`, or list the folder above it"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Checkpoint> Open(const std::string& argument, const ConnectOptions& connect) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(argument, connect));
  absl::StatusOr<Checkpoint> checkpoint = named.run.Open(named.name);
  if (absl::IsNotFound(checkpoint.status()) && IsRun(argument, connect)) return NamesARun(argument);
  return checkpoint;
}

absl::StatusOr<Operand> OpenOperand(const std::string& argument, const ConnectOptions& connect) {
  const std::string path = ExpandHome(argument);
  std::error_code ignored;
  const auto has = [&](std::string_view file) {
    return fs::exists(fs::path(path) / file, ignored);
  };
  if (fs::exists(path, ignored) && !has(kManifestFile) && !has(kTableFile)) {
    if (has(kPrivateFolder) && !ModelFolder::Open(path).ok()) return NamesARun(argument);
    return ModelFolder::Open(path);
  }
  return Open(argument, connect);
}

}  // namespace tiepoint

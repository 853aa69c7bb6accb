#include "tests/support/scenarios.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "copy/copy.h"
#include "server/server.h"
#include "store/catalogue/amend.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/rollback.h"
#include "store/catalogue/strip.h"
#include "store/folder/folder_storage.h"
#include "store/format/stored_checkpoint.h"
#include "store/names.h"
#include "tests/support/testing.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint::testing {
namespace {

using Store = std::shared_ptr<Storage>;

constexpr int64_t kBytes = 6000;

std::string BytesOf(int64_t step) {
  std::string bytes(kBytes, static_cast<char>('0' + step));
  return bytes;
}

absl::Status Check(const Store& storage, const Listed& listed) {
  TP_RETURN_IF_ERROR(FromProto(listed.summary.damage()));
  TP_ASSIGN_OR_RETURN(const StoredCheckpoint checkpoint,
                      StoredCheckpoint::Open(OpenerFor(storage, listed.folder), "it"));
  for (const v1::StoredFile& file : checkpoint.manifest().files()) {
    TP_ASSIGN_OR_RETURN(const std::string bytes, checkpoint.ReadFile(file.path()));
    if (file.path().ends_with(".safetensors") &&
        !bytes.ends_with(BytesOf(checkpoint.manifest().step()))) {
      return absl::DataLossError("it has another step's bytes");
    }
  }
  return absl::OkStatus();
}

auto Saving(const std::string& name, int keep_last) {
  return [=](const Store& storage, const auto& answered) {
    return SaveStep(storage, name, 2, keep_last, answered);
  };
}

std::unique_ptr<Server> Serve(const Store& storage) {
  return Must(Server::Start({.storage = storage,
                             .block_size = 4096,
                             .window_size = 8192,
                             .windows_per_save = 1,
                             .prune_wait = absl::Minutes(1)}));
}

absl::Status CopyIn(const Store& storage,
                    const std::function<void(const absl::Status&)>& answered) {
  const TempFolder folder;
  EXPECT_OK(SaveStep(Must(OpenFolderStorage(folder.path())), "b", 2));
  const Checkpoint source = Must(Must(RunClient::Connect(folder / "run")).Open("b"));
  const auto server = Serve(storage);
  const absl::Status status = Copy(source, "grpc://" + server->address().ToString() + "/run", "b",
                                   {.on_warning = [](const std::string&) {}}, /*overwrite=*/false,
                                   [](int64_t, int64_t) { return absl::OkStatus(); })
                                  .status();
  answered(status);
  return status;
}

template <typename Change>
auto Changing(Change change) {
  return [=](const Store& storage, const auto& answered) {
    const absl::Status status = change(Catalogue(storage, "run"));
    answered(status);
    return status;
  };
}

}  // namespace

std::vector<std::string> Scenario::Allowed() const {
  std::vector<std::string> states = after;
  states.push_back(before);
  states.insert(states.end(), between.begin(), between.end());
  return states;
}

std::vector<std::string> Scenario::Allowed(const absl::Status& answer) const {
  if (answer.ok()) return after;
  if (!is_save || KindOf(answer) == ErrorKind::kOutcomeUnknown) return Allowed();
  std::vector<std::string> states = between;
  states.push_back(before);
  return states;
}

std::vector<Scenario> Scenarios(bool with_overwrite) {
  const auto one = [](const Store& storage) { ASSERT_OK(SaveStep(storage, "a", 1)); };
  const auto pinned = [=](const Store& storage) {
    one(storage);
    ASSERT_OK(SetPinned({storage, "run"}, ReferenceTo("a"), true));
  };
  const std::string notes = "run/a/state/notes.txt";
  const auto annotated = [=](const Store& storage) {
    one(storage);
    ASSERT_OK(WriteFile(*storage, notes, "precious"));
  };
  std::vector<Scenario> scenarios = {
      {"FirstSave", [](const Store&) {}, Saving("b", 0), "", {"b=2"}, true},
      {"Copy", one, CopyIn, "a=1", {"b=2? a=1"}, true},
      {"Prune", one, Saving("b", 1), "a=1", {"a=1 b=2", "b=2"}, true},
      {"PruneAroundAForeignFile",
       annotated,
       Saving("b", 1),
       "a=1",
       {"a=1 b=2", "b=2"},
       true,
       notes},
      {"Delete",
       one,
       Changing([](const Catalogue& run) { return Delete(run, ReferenceTo("a")); }),
       "a=1",
       {""}},
      {"Pin",
       one,
       Changing([](const Catalogue& run) { return SetPinned(run, ReferenceTo("a"), true); }),
       "a=1",
       {"a=1*"}},
      {"Unpin",
       pinned,
       Changing([](const Catalogue& run) { return SetPinned(run, ReferenceTo("a"), false); }),
       "a=1*",
       {"a=1"}},
  };
  const auto two = [=](const Store& storage) {
    one(storage);
    ASSERT_OK(SaveStep(storage, "b", 3));
  };
  const auto rolled_back = [=](const Store& storage) {
    two(storage);
    ASSERT_OK(SetPinned({storage, "run"}, ReferenceTo("b"), true));
    ASSERT_OK(RollBack({storage, "run"}, ReferenceTo("a")));
  };
  scenarios.push_back(
      {"Rollback",
       two,
       Changing([](const Catalogue& run) { return RollBack(run, ReferenceTo("a")).status(); }),
       "a=1 b=3",
       {"a=1 b=3-"},
       true});
  scenarios.push_back({.name = "SaveOverAbandoned",
                       .prepare = rolled_back,
                       .act = Saving("b", 0),
                       .before = "a=1 b=3*-",
                       .after = {"a=1 b-commit-2=3*- b=2"},
                       .is_save = true,
                       .between = {"a=1 b-commit-2=3*-"}});
  const auto trained = [](const Store& storage) {
    ASSERT_OK(SaveTrained(storage, "a", 1));
    ASSERT_OK(SaveTrained(storage, "b", 2));
  };
  scenarios.push_back({.name = "Strip",
                       .prepare = trained,
                       .act = Changing([](const Catalogue& run) {
                         return Strip(run, ReferenceTo("a"), IgnoreProgress).status();
                       }),
                       .before = "a=1 b=2",
                       .after = {"a=1~ b=2"}});
  if (with_overwrite) {
    scenarios.push_back(
        {.name = "KeepState",
         .prepare = [](const Store& storage) { ASSERT_OK(SaveTrained(storage, "a", 1)); },
         .act =
             [](const Store& storage, const auto& answered) {
               return SaveTrained(storage, "b", 2, /*keep_state=*/1, answered);
             },
         .before = "a=1",
         .after = {"a=1 b=2", "a=1~ b=2"},
         .is_save = true});
    const std::map<std::string, std::string> files = {
        {"run/a/eval/results.json", "precious"},
        {"run/a/state/notes.txt", "dear"},
        {"run/a/model.safetensors.index.json", "in the way"}};
    const auto furnished = [=](const Store& storage) {
      one(storage);
      ASSERT_OK(storage->MakeDirectory("run/a/eval"));
      for (const auto& [path, bytes] : files) ASSERT_OK(WriteFile(*storage, path, bytes));
    };
    const auto edited = [=](const Store& storage) {
      ASSERT_OK(SaveStep(storage, "a", 1, 0, nullptr, {{"config.json", "old"}}));
      ASSERT_OK(SetPinned({storage, "run"}, ReferenceTo("a"), true));
      ASSERT_OK(storage->Remove("run/a/config.json"));
      ASSERT_OK(WriteFile(*storage, "run/a/config.json", "edited"));
      ASSERT_OK(WriteFile(*storage, notes, "dear"));
    };
    for (const char* name : {"Amend", "AmendWithoutExchange"}) {
      scenarios.push_back({name,
                           edited,
                           Changing([](const Catalogue& run) { return Amend(run, "a").status(); }),
                           "a=edited*",
                           {"a=1*"},
                           true,
                           "",
                           {{notes, "dear"}, {"run/a/config.json", "edited"}}});
    }
    for (const char* name : {"Overwrite", "OverwriteWithoutExchange"}) {
      scenarios.push_back({name, one, Saving("a", 0), "a=1", {"a=2"}, true});
      scenarios.push_back({absl::StrCat("AroundForeignFiles", name),
                           furnished,
                           Saving("a", 0),
                           "a=1",
                           {"a=2"},
                           true,
                           "",
                           files});
    }
  }
  return scenarios;
}

absl::Status SaveStep(const Store& storage, const std::string& name, int step, int keep_last,
                      const std::function<void(const absl::Status&)>& answered,
                      const std::map<std::string, std::string>& files) {
  const auto server = Serve(storage);
  const auto checkpointer = Must(Checkpointer::Join(
      "grpc://" + server->address().ToString() + "/run",
      {.connect = {.on_warning = [](const std::string&) {}}, .keep_last = keep_last}));
  const std::string bytes = BytesOf(step);
  State state{.files = files};
  state.model.Add("w", Tensor::Whole(DType::kU8, {kBytes}, bytes.data()));
  const absl::Status status =
      checkpointer->Save(name, state, {.step = step, .overwrite = true}).status();
  if (answered) answered(status);
  return status;
}

absl::Status SaveTrained(const Store& storage, const std::string& name, int step, int keep_state,
                         const std::function<void(const absl::Status&)>& answered) {
  const auto server = Serve(storage);
  const auto checkpointer = Must(Checkpointer::Join(
      "grpc://" + server->address().ToString() + "/run",
      {.connect = {.on_warning = [](const std::string&) {}}, .keep_state = keep_state}));
  const std::string bytes = BytesOf(step);
  State state{.values = Value::Dict({{"epoch", Value::Int(step)}})};
  const Tensor tensor = Tensor::Whole(DType::kU8, {kBytes}, bytes.data());
  state.model.Add("w", tensor);
  for (const char* one : {"optimizer/#model/w/moment", "model/#model/v"})
    state.tensors.Add(one, tensor);
  const absl::Status status =
      checkpointer->Save(name, state, {.step = step, .overwrite = true}).status();
  if (answered) answered(status);
  return status;
}

std::string StateOf(const Store& storage) {
  std::vector<std::string> words;
  for (const Listed& listed : Must(Catalogue(storage, "run").List()).checkpoints) {
    const absl::Status whole = Check(storage, listed);
    const std::string fault =
        absl::StrContains(whole.message(), "amend") ? "edited" : whole.ToString();
    words.push_back(absl::StrCat(
        listed.summary.name(), "=",
        whole.ok() ? absl::StrCat(listed.summary.manifest().step()) : fault,
        listed.summary.pinned() ? "*" : "", listed.summary.copied() ? "?" : "",
        listed.summary.abandoned() ? "-" : "", listed.manifest().has_stripped() ? "~" : ""));
  }
  return absl::StrJoin(words, " ");
}

std::vector<std::string> LeftAfterClearing(const Store& storage) {
  const Catalogue run(storage, "run");
  EXPECT_OK(ClearDeadAttempts(run));
  std::vector<std::string> left;
  for (const auto folder : {kStagingFolder, kTrashFolder, kLeaseFolder, kReplacedFolder,
                            kLeavingFolder, kNameFolder, kRetiringFolder, kOverwriteFolder}) {
    for (const std::string& name : Must(storage->List(run.Path(folder))))
      left.push_back(JoinPath(folder, name));
  }
  return left;
}

}  // namespace tiepoint::testing

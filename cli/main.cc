// tiepoint: looks at checkpoints and looks after them.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/log/initialize.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "base/version.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/report.h"
#include "cli/suggestion.h"
#include "wrapper/wrapper.h"

namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

struct Command {
  const char* name;
  const char* argument;  // null if the command adds its own
  const char* summary;
  absl::Status (*run)(const tiepoint::Invocation&);
  const char* second = nullptr;
};

constexpr auto kCommands = std::to_array<Command>({
    {"ls", "TARGET", "List a run's checkpoints, or the runs of a folder or a daemon",
     tiepoint::ListCommand},
    {"runs", "TARGET", "Show the size, last commit and live job of each run, at any depth",
     tiepoint::RunsCommand},
    {"show", "CHECKPOINT", "Show tensors, tie groups and files", tiepoint::ShowCommand},
    {"verify", "CHECKPOINT", "Read every byte, and name what is damaged", tiepoint::VerifyCommand},
    {"rm", "CHECKPOINT", "Delete a checkpoint", tiepoint::RemoveCommand},
    {"rollback", "CHECKPOINT", "Make it the latest, and abandon the commits after it",
     tiepoint::RollbackCommand},
    {"pin", "CHECKPOINT", "Keep it from being pruned, deleted or overwritten",
     tiepoint::PinCommand},
    {"unpin", "CHECKPOINT", "Undo pin", tiepoint::UnpinCommand},
    {"path", "CHECKPOINT", "Print its folder, for a script", tiepoint::PathCommand},
    {"cp", "CHECKPOINT", "Copy it with all its state, or with --follow each commit of a run",
     tiepoint::CopyCommand, "TARGET"},
    {"amend", "CHECKPOINT", "Accept edits to its attached files, such as config.json",
     tiepoint::AmendCommand},
    {"status", "TARGET", "Show the saves under way, and the ranks that they wait for",
     tiepoint::StatusCommand},
    {"diff", "A", "Show which tensors differ, and by how much", tiepoint::DiffCommand, "B"},
    {"import", "SOURCE", "Make a checkpoint of a model's folder or a safetensors file",
     tiepoint::ImportCommand, "CHECKPOINT"},
    {"export", "CHECKPOINT", "Write its models and files to a plain folder",
     tiepoint::ExportCommand, "DIR"},
    {"average", nullptr, "Save the mean of some checkpoints' models", tiepoint::AverageCommand},
    {"strip", nullptr, "Remove some checkpoints' optimizer state and extra, and keep their models",
     tiepoint::StripCommand},
    {"stats", "CHECKPOINT", "Show the size of each tensor's values, or for a run, which moved most",
     tiepoint::StatsCommand},
    {"ui", "TARGET", "Serve a read-only web page of runs and their checkpoints",
     tiepoint::PageCommand},
});

// An option whose value is one of a few words.
template <typename Value, typename Target>
void AddChoice(CLI::App& command, const std::string& name, Target& target,
               const std::map<std::string, Value>& choices, const std::string& summary) {
  const auto set = [&target, choices](const std::string& word) { target = choices.at(word); };
  command.add_option_function<std::string>(name, set, summary)
      ->transform(CLI::IsMember(choices, CLI::ignore_case))
      ->type_name("");
}

void AddConversionOptions(CLI::App& app, tiepoint::Invocation& call) {
  using enum tiepoint::DType;
  using enum tiepoint::FolderFormat;
  CLI::App& in = *app.get_subcommand("import");
  CLI::App& out = *app.get_subcommand("export");
  in.add_option("--step", call.save.step, "The step to record");
  in.add_flag("--overwrite", call.save.overwrite, "Replace a checkpoint of that name");
  AddChoice<tiepoint::DType>(out, "--dtype", call.exported.dtype,
                             {{"bf16", kBF16},
                              {"f16", kF16},
                              {"f32", kF32},
                              {"f64", kF64},
                              {"bfloat16", kBF16},
                              {"float16", kF16},
                              {"float32", kF32},
                              {"fp16", kF16},
                              {"fp32", kF32}},
                             "Cast the weights, except scales and what must stay in float32");
  out.add_option("--keep-float32", call.selection.patterns,
                 "More tensors that must stay in float32, as in '*.gate.*', or `none`")
      ->allow_extra_args(false)
      ->type_name("PATTERN")
      ->needs("--dtype");
  out.add_flag("--model-only", call.exported.model_only,
               "Leave out the Trainer's state and arguments");
  AddChoice<bool>(out, "--aliases", call.exported.copy_aliases, {{"auto", false}, {"copy", true}},
                  "copy writes a tied tensor under each of its names");
  for (CLI::App* command : {&in, &out}) {
    AddChoice<tiepoint::FolderFormat>(*command, "--format", call.format,
                                      {{"hf", kHuggingFace}, {"paddle", kPaddle}},
                                      "The folder's layout: Hugging Face's or PaddleNLP's");
    command
        ->add_option("--max-file-size", call.save.max_file_size, "Tensor bytes in one file [5GB]")
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::Range(int64_t{1}, int64_t{1} << 56).description(""))
        ->type_name("SIZE");
  }
}

void AddCopyOptions(CLI::App& command, tiepoint::Invocation& call) {
  using tiepoint::v1::Retention;
  auto* follow =
      command.add_flag("--follow", call.follow, "Take a run, and copy each commit as it comes");
  command.add_flag("--overwrite", call.save.overwrite, "Replace a checkpoint of that name")
      ->excludes(follow);
  const auto add = [&](const char* name, auto set, const char* summary) {
    command
        .add_option_function<int>(
            name, [&call, set](int n) { (call.retention.*set)(n); }, summary)
        ->check(CLI::Range(1, 1 << 30).description(""))
        ->type_name("N")
        ->needs(follow);
  };
  add("--keep-last", &Retention::set_keep_last, "Keep the last N copies");
  add("--keep-best", &Retention::set_keep_best, "Keep the best N");
  add("--keep-every", &Retention::set_keep_every, "Keep those whose step is a multiple of N");
  add("--keep-state", &Retention::set_keep_state, "Strip the training state of all but the last N");
  command
      .add_option("--best-metric", *call.retention.mutable_best_metric(),
                  "What --keep-best goes by")
      ->type_name("NAME")
      ->needs(follow);
  command
      .add_option_function<std::string>(
          "--best-mode",
          [&call](const std::string& mode) { call.retention.set_best_is_highest(mode == "max"); },
          "Which values are best [min]")
      ->check(CLI::IsMember({"min", "max"}).description(""))
      ->type_name("min|max")
      ->needs(follow);
}

void AddAfterTrainingOptions(CLI::App& app, tiepoint::Invocation& call) {
  CLI::App& average = *app.get_subcommand("average");
  average.add_option("CHECKPOINT", call.sources, "The checkpoints, or one run with --last")
      ->required()
      ->type_name("");
  average.add_option("--to", call.second, "Where to save it")->required()->type_name("TARGET/NAME");
  average.add_flag("--overwrite", call.save.overwrite, "Replace an average of that name");
  app.get_subcommand("strip")->add_option("CHECKPOINT", call.sources)->required()->type_name("");
  for (CLI::App* command : {&average, app.get_subcommand("stats")}) {
    command->add_option("--last", call.last, "Take a run's last N checkpoints")
        ->check(CLI::Range(1, 1 << 30).description(""))
        ->type_name("N");
  }
  app.get_subcommand("ui")
      ->add_option("--listen", call.page.listen, "Where to serve it; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
}

constexpr const char* kRunSummary = "Run a training job under a scheduler, until it has saved";

// It has a parser of its own, since the words of its command may look like our options.
int RunCommand(int count, char** words) {
  CLI::App app(kRunSummary, "tiepoint run");
  app.usage("tiepoint run [OPTIONS] COMMAND...")->prefix_command();
  app.footer(
      "SIGTERM and SIGUSR1 become a notice for the ranks. The status is 75 if they have saved "
      "and stopped, 127 if COMMAND cannot be started, and otherwise COMMAND's.");
  std::optional<double> seconds;
  app.add_option("--rescue-after", seconds,
                 "Commit the last snapshot if no save has begun this long after SIGTERM")
      ->type_name("SECONDS")
      ->check(CLI::Number.description(""))
      ->check(CLI::Range(0.0, 1e6).description(""));
  char** command = nullptr;
  try {
    app.parse(count, words);
    command = words + count - app.remaining().size();
    if (*command != nullptr && std::string_view(*command) == "--") ++command;
    if (*command == nullptr) throw CLI::RequiredError("COMMAND");
    if (**command == '-')
      throw CLI::ValidationError("there is no option " + tiepoint::Quote(*command));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  return tiepoint::RunWrapped(command,
                              seconds ? absl::Seconds(*seconds) : absl::InfiniteDuration());
}

// False if the command line has no word in the place of a command.
bool ReportUnknownCommand(const CLI::App& app) {
  const std::vector<std::string> words = app.remaining();
  if (!app.get_subcommands().empty() || words.empty() || words[0].starts_with('-')) return false;
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands(nullptr)) names.push_back(command->get_name());
  const std::string meant = tiepoint::SuggestCommand(words[0], names);
  std::cerr << "tiepoint: there is no command " << tiepoint::Quote(words[0]) << "; "
            << (meant.empty() ? "--help lists them" : absl::StrCat("did you mean `", meant, "`?"))
            << '\n';
  return true;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws only for a wrongly defined option.
int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "run") return RunCommand(argc - 1, argv + 1);
  absl::InitializeLog();
  // A file-size limit then fails the write, and the command can clear up after itself.
  std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Looks at Tiepoint checkpoints and looks after them.", "tiepoint");
  app.footer(
      "A TARGET is a folder, s3://BUCKET/PREFIX or DAEMON/RUN. A DAEMON is grpc[s]://HOST:PORT.\n"
      "A CHECKPOINT is TARGET/NAME, where NAME may be `latest`.\n"
      "TIEPOINT_TOKEN carries the access token.");
  app.require_subcommand(1)->fallthrough();
  double timeout = 60;
  tiepoint::Invocation call;
  app.add_flag("--json", call.json, "Print JSON instead of tables");
  app.add_option("--timeout", timeout, "How long to wait for a daemon")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""))
      ->capture_default_str();
  for (const Command& command : kCommands) {
    CLI::App& parser = *app.add_subcommand(command.name, command.summary);
    if (command.argument != nullptr)
      parser.add_option(command.argument, call.argument)->required()->type_name("");
    if (command.second != nullptr)
      parser.add_option(command.second, call.second)->required()->type_name("");
  }
  app.add_subcommand("run", kRunSummary)->prefix_command()->callback([] {
    throw CLI::ValidationError("`run` must be the first word");
  });
  app.set_version_flag("--version", absl::StrCat("tiepoint ", tiepoint::kVersion));
  AddConversionOptions(app, call);
  AddCopyOptions(*app.get_subcommand("cp"), call);
  AddAfterTrainingOptions(app, call);
  bool all = false;
  for (const char* name : {"show", "diff", "stats"}) {
    CLI::App* command = app.get_subcommand(name);
    command->add_option("--only", call.selection.patterns, "Just these tensors, as in '*.mlp.*'")
        ->allow_extra_args(false)
        ->type_name("PATTERN");
    command->add_flag("--all", all, "On a terminal too, give each tensor a row of its own");
  }
  // Only the Python package can act on these.
  std::optional<std::string> model_key;
  bool drop_objects = false;
  CLI::App& import_command = *app.get_subcommand("import");
  import_command
      .add_option("--model-key", model_key, "Where the model is in PyTorch's or Orbax's dicts")
      ->type_name("KEY");
  import_command.add_flag("--drop-objects", drop_objects,
                          "Leave out a PyTorch file's objects that are no plain values");
  // The package also works out with transformers how to publish a model, and hands that on.
  CLI::App& export_command = *app.get_subcommand("export");
  export_command
      .add_option_function<std::string>("--assemblies",
                                        [&](const std::string& path) {
                                          std::ifstream file(path, std::ios::binary);
                                          call.exported.assemblies.assign(
                                              std::istreambuf_iterator<char>(file), {});
                                        })
      ->check(CLI::ExistingFile)
      ->group("");
  // And which tensors need float32: a JSON object of lists of names, by part.
  export_command
      .add_option_function<std::string>(
          "--float32-names",
          [&](const std::string& path) {
            try {
              nlohmann::json::parse(std::ifstream(path)).get_to(call.exported.float32);
            } catch (const nlohmann::json::exception& error) {
              throw CLI::ValidationError("--float32-names", error.what());
            }
          })
      ->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0 && ReportUnknownCommand(app)) return kWrongUsage;
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }

  // The Python package asks this way what the command line of an import or an export means.
  const bool converts = import_command.parsed() || export_command.parsed();
  if (std::getenv("TIEPOINT_PRINT_CONVERSION") != nullptr) {
    if (!converts) return kWrongUsage;
    const auto print = [](const char* name, const auto& value) {
      std::cout << name << '=' << value << '\0';
    };
    print("command", app.get_subcommands().front()->get_name());
    print("source", call.argument);
    print("destination", call.second);
    print("json", call.json);
    print("timeout", timeout);
    print("overwrite", call.save.overwrite);
    print("max_file_size", call.save.max_file_size);
    print("drop_objects", drop_objects);
    if (call.save.step) print("step", *call.save.step);
    if (call.exported.dtype) print("dtype", tiepoint::DTypeName(*call.exported.dtype));
    if (call.format) print("format", "given");
    if (model_key) print("model_key", *model_key);
    return 0;
  }
  if (model_key || drop_objects) {
    std::cerr
        << "tiepoint: --model-key and --drop-objects are for PyTorch's and Orbax's formats, which "
           "the Python package's tiepoint command imports\n";
    return kWrongUsage;
  }

  call.selection.folds = !all && call.selection.patterns.empty() && isatty(STDOUT_FILENO) == 1;
  const auto report = call.json ? tiepoint::MakeJsonReport(std::cout, call.selection)
                                : tiepoint::MakeTextReport(std::cout, call.selection);
  call.report = report.get();
  // A mirror is left alone for days, and must outlast what a job would.
  call.connect.timeout = call.follow && app.count("--timeout") == 0
                             ? tiepoint::ConnectOptions().timeout
                             : absl::Seconds(timeout);
  call.connect.on_warning = [](const std::string& message) {
    std::cerr << "tiepoint: " + message + "\n";
  };
  // Other commands end quietly when their reader does, as in `tiepoint ls | head`.
  for (const char* name : {"import", "export", "cp", "average", "strip", "ui"}) {
    if (app.got_subcommand(name)) std::signal(SIGPIPE, SIG_IGN);
  }
  absl::Status status = converts ? tiepoint::CheckOutputIsOpen() : absl::OkStatus();
  for (const Command& command : kCommands) {
    if (status.ok() && app.got_subcommand(command.name)) status = command.run(call);
  }
  if (!std::cout.flush() || (converts && !std::cerr)) {
    status.Update(absl::UnavailableError(converts
                                             ? "cannot write the output, though the result is whole"
                                             : "cannot write the output"));
  }
  if (status.ok()) return 0;
  if (status.message().empty()) return kFailure;
  report->Failed(status);
  std::cerr << "tiepoint: " << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? kWrongUsage : kFailure;
}

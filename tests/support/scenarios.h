#ifndef TIEPOINT_TESTS_SUPPORT_SCENARIOS_H_
#define TIEPOINT_TESTS_SUPPORT_SCENARIOS_H_

#include <functional>
#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "store/storage.h"

namespace tiepoint::testing {

// One way to change the run "run", for tests that interrupt it at every point.
//
// The states of a run are written as in "a=1* b=2": the checkpoint a is of step 1 and pinned.
// A copy has a "?", an abandoned one a "-", a stripped one a "~", and "a=edited" wants amending.
struct Scenario {
  std::string name;
  std::function<void(const std::shared_ptr<Storage>&)> prepare;
  // Calls `answered` as soon as a user would have the answer, and returns once all is quiet.
  std::function<absl::Status(const std::shared_ptr<Storage>&,
                             const std::function<void(const absl::Status&)>& answered)>
      act;
  std::string before;
  // What an answer of success allows.
  std::vector<std::string> after;
  // Whether a failure promises that nothing has changed.
  bool is_save = false;
  // Somebody else's, which must outlast it.
  std::string foreign_file;
  // More of them, with their contents. One that is in a save's way may be renamed.
  std::map<std::string, std::string> foreign_files;
  // What a failure may leave besides `before`.
  std::vector<std::string> between;

  // What may be found if the scenario was cut short, or has ended with `answer`.
  std::vector<std::string> Allowed() const;
  std::vector<std::string> Allowed(const absl::Status& answer) const;

  friend void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }
};

std::vector<Scenario> Scenarios(bool with_overwrite);

// Saves through a server of its own. The bytes follow from the step.
absl::Status SaveStep(const std::shared_ptr<Storage>& storage, const std::string& name, int step,
                      int keep_last = 0,
                      const std::function<void(const absl::Status&)>& answered = nullptr,
                      const std::map<std::string, std::string>& files = {});

// The same with training state, and with a tensor of the model's that lies among it.
absl::Status SaveTrained(const std::shared_ptr<Storage>& storage, const std::string& name, int step,
                         int keep_state = 0,
                         const std::function<void(const absl::Status&)>& answered = nullptr);

// Reads every byte. What is wrong with a checkpoint takes the place of its step.
std::string StateOf(const std::shared_ptr<Storage>& storage);

// Clears up as the next save would, and returns what is left in the run's private folders.
std::vector<std::string> LeftAfterClearing(const std::shared_ptr<Storage>& storage);

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_SCENARIOS_H_

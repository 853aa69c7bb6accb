#include "base/warnings.h"

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/synchronization/mutex.h"

namespace tiepoint {
namespace {

class Topics {
 public:
  bool IsNew(std::string_view topic) {
    // A job may run for months. It is better to repeat a warning than to grow without end.
    constexpr size_t kMostTopics = 4096;
    const absl::MutexLock lock(mutex_);
    if (seen_.size() >= kMostTopics) seen_.clear();
    return seen_.emplace(topic).second;
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_set<std::string> seen_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

WarningSink OncePerTopic(std::function<void(const std::string&)> show) {
  return [show = std::move(show), topics = std::make_shared<Topics>()](std::string_view topic,
                                                                       const std::string& message) {
    if (!topics->IsNew(topic)) return;
    if (show) return show(message);
    LOG(WARNING) << message;
  };
}

}  // namespace tiepoint

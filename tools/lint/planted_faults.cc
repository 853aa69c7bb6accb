// Nothing builds this. tidy.sh fails unless clang-tidy reports each check that is named here, so
// that no change to its settings blinds it.

#include <memory>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

// Only the standard library instantiates its method.
template <typename T>
struct Counter {
  virtual ~Counter() = default;
  virtual void Add() { ++count; }  // expect: clang-diagnostic-thread-safety-analysis

  absl::Mutex mutex;
  T count ABSL_GUARDED_BY(mutex) = 0;
};

void Count() { std::make_shared<Counter<int>>()->Add(); }

std::string Twice(std::string Text) {  // expect: readability-identifier-naming
  const std::string first = std::move(Text);
  return first + Text;  // expect: bugprone-use-after-move
}

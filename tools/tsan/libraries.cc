// ThreadSanitizer cannot see into Abseil and gRPC, which were built without it. These definitions
// take the place of Abseil's locking functions, for gRPC too, and of gRPC's way from an operation
// to its callback. They tell it what each one orders.

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace {

using absl::synchronization_internal::KernelTimeout;

// The library's own definition of the function that calls this.
template <typename Function>
[[gnu::noinline]] Function* Hidden() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// Other threads evaluate a waiter's condition, in the middle of their own unlocking.
struct Evaluation {
  bool operator()() const {
    __tsan_acquire(mutex);
    const bool holds = condition.Eval();
    __tsan_release(mutex);
    return holds;
  }

  absl::Mutex* mutex;
  const absl::Condition& condition;
};

// Where its inline functions look: the flag that follows its mutex.
void* FlagOf(const absl::Notification* notification) {
  return reinterpret_cast<absl::Mutex*>(const_cast<absl::Notification*>(notification)) + 1;
}

}  // namespace

// What the libraries copy and free is ordered by atomics that nothing shows.
extern "C" const char* __tsan_default_options() {
  return "halt_on_error=1 ignore_interceptors_accesses=1";
}

// libstdc++ reads a shared_ptr's two counts at once, unless it detects the sanitizer. gRPC passes
// the string of a GOAWAY between its own threads, and the linker gives it our std::string for that.
extern "C" const char* __tsan_default_suppressions() {
  return "race_top:std::_Sp_counted_base*::_M_release\n"
         "race:GracefulGoaway::\n";
}

void absl::Mutex::lock() {
  static auto* const real = Hidden<void(Mutex*)>();
  real(this);
  __tsan_acquire(this);
}

bool absl::Mutex::try_lock() {
  static auto* const real = Hidden<bool(Mutex*)>();
  const bool locked = real(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void absl::Mutex::unlock() {
  static auto* const real = Hidden<void(Mutex*)>();
  __tsan_release(this);
  real(this);
}

bool absl::Mutex::LockWhenCommon(const Condition& cond, KernelTimeout t, bool write) {
  static auto* const real = Hidden<bool(Mutex*, const Condition&, KernelTimeout, bool)>();
  const Evaluation evaluation{this, cond};
  __tsan_release(this);
  const bool holds = real(this, Condition(&evaluation), t, write);
  __tsan_acquire(this);
  return holds;
}

bool absl::Mutex::AwaitCommon(const Condition& cond, KernelTimeout t) {
  static auto* const real = Hidden<bool(Mutex*, const Condition&, KernelTimeout)>();
  const Evaluation evaluation{this, cond};
  __tsan_release(this);
  const bool holds = real(this, Condition(&evaluation), t);
  __tsan_acquire(this);
  return holds;
}

bool absl::CondVar::WaitCommon(Mutex* mutex, KernelTimeout t) {
  static auto* const real = Hidden<bool(CondVar*, Mutex*, KernelTimeout)>();
  __tsan_release(mutex);
  const bool timed_out = real(this, mutex, t);
  __tsan_acquire(mutex);
  return timed_out;
}

void absl::Notification::Notify() {
  static auto* const real = Hidden<void(Notification*)>();
  __tsan_release(FlagOf(this));
  real(this);
}

void absl::Notification::WaitForNotification() const {
  static auto* const real = Hidden<void(const Notification*)>();
  real(this);
  __tsan_acquire(FlagOf(this));
}

bool absl::Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  static auto* const real = Hidden<bool(const Notification*, Duration)>();
  const bool notified = real(this, timeout);
  if (notified) __tsan_acquire(FlagOf(this));
  return notified;
}

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const real = Hidden<decltype(grpc_call_start_batch)>();
  __tsan_release(tag);
  return real(call, ops, nops, tag, reserved);
}

// Two private, inline functions of grpc::internal::CallbackWithSuccessTag: Run and StaticRun.
[[gnu::weak]] void RunTag(void* tag,
                          bool ok) asm("_ZN4grpc8internal22CallbackWithSuccessTag3RunEb");
void CompleteTag(void* tag, int ok) asm(
    "_ZN4grpc8internal22CallbackWithSuccessTag9StaticRunEP29grpc_completion_queue_functori");

void CompleteTag(void* tag, int ok) {
  __tsan_acquire(tag);
  RunTag(tag, ok != 0);
}

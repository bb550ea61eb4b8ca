// Running a job on XLA's threads without ever blocking one, so that no pool can deadlock.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace mvjax {

namespace ffi = xla::ffi;

// What `step` throws, as an error for XLA. No exception may leave a kernel.
template <typename Step>
ffi::Error Attempt(Step step) {
  try {
    step();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "A CPU kernel of mvjax ran out of memory."};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("A CPU kernel of mvjax failed: ") +
                                       error.what());
  }
}

// Calls job.Run(share) for each of job.shares(), and then job.Finish() on the thread that ends
// last.
template <typename Job, typename... Arguments>
void Launch(ffi::ThreadPool pool, ffi::Promise done, Arguments... arguments) {
  struct State {
    Job job;
    std::atomic<int64_t> running = job.shares();
    std::mutex mutex = {};
    ffi::Error error = {};
  };
  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  const std::shared_ptr<State> state(new State{Job(arguments..., threads)});
  auto run = [state, done](int64_t share) mutable {
    if (ffi::Error error = Attempt([&] { state->job.Run(share); }); error.failure()) {
      std::lock_guard lock(state->mutex);
      state->error = std::move(error);
    }
    if (--state->running > 0) return;
    if (state->error.success()) state->error = Attempt([&] { state->job.Finish(); });
    state->error.success() ? done.SetAvailable() : done.SetError(state->error);
  };
  for (int64_t share = 1; share < state->job.shares(); ++share) {
    auto schedule = [&] { pool.Schedule([run, share]() mutable { run(share); }); };
    if (Attempt(schedule).failure()) run(share);
  }
  run(0);
}

}  // namespace mvjax

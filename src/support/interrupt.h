// Lets Ctrl-C end a compile, whose threads never return to the code that would otherwise see the signal.
#pragma once

#include <exception>

namespace flyback {

// Not an Error, so that nothing takes it for a failure to work around.
struct Interrupted : std::exception {
  [[nodiscard]] const char* what() const noexcept override { return "the compile was interrupted"; }
};

// While it lives, SIGINT interrupts this thread and those of its parallel loops. The process's own handler still runs.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  // The calling thread's, or null.
  static const InterruptWatch*& current();

  [[nodiscard]] bool has_fired() const;

 private:
  const InterruptWatch* outer_;
  unsigned signals_before_;
};

bool is_interrupted();
void stop_if_interrupted();

}  // namespace flyback

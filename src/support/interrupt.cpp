#include "support/interrupt.h"

#include <atomic>
#include <csignal>
#include <mutex>
#include <utility>

namespace flyback {
namespace {

std::atomic<unsigned> signals{0};
struct sigaction usual{};
std::mutex mutex;
int watches = 0;

void count_signal(int number, siginfo_t* about, void* context) {
  (usual.sa_flags & SA_SIGINFO) != 0 ? usual.sa_sigaction(number, about, context) : usual.sa_handler(number);
  ++signals;
}

bool is_installed() {
  struct sigaction now{};
  return sigaction(SIGINT, nullptr, &now) == 0 && now.sa_sigaction == count_signal;
}

}  // namespace

InterruptWatch::InterruptWatch() : outer_(std::exchange(current(), this)), signals_before_(signals) {
  const std::scoped_lock lock(mutex);
  if (watches++ > 0 || is_installed() || sigaction(SIGINT, nullptr, &usual) != 0) return;
  if (usual.sa_handler == SIG_DFL || usual.sa_handler == SIG_IGN) return;
  struct sigaction ours = usual;
  ours.sa_sigaction = count_signal;
  ours.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &ours, nullptr);
}

InterruptWatch::~InterruptWatch() {
  current() = outer_;
  const std::scoped_lock lock(mutex);
  if (--watches == 0 && is_installed()) sigaction(SIGINT, &usual, nullptr);
}

const InterruptWatch*& InterruptWatch::current() {
  thread_local const InterruptWatch* watch = nullptr;
  return watch;
}

bool InterruptWatch::has_fired() const { return signals != signals_before_; }

bool is_interrupted() { return InterruptWatch::current() != nullptr && InterruptWatch::current()->has_fired(); }

void stop_if_interrupted() {
  if (is_interrupted()) throw Interrupted();
}

}  // namespace flyback

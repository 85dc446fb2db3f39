#include "support/log.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "support/text.h"

namespace flyback {
namespace {

std::mutex handler_mutex;

// Never destroyed: a handler may belong to an interpreter that is gone by then.
std::function<void(const std::string&)>& warning_handler() {
  static auto* const handler = new std::function<void(const std::string&)>;
  return *handler;
}

// One write for each message, so that threads do not interleave.
void print(std::string_view message) {
  const std::string line = concat("flyback: ", message, message.ends_with('\n') ? "" : "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

LogLevel read_level() {
  const char* variable = std::getenv("FLYBACK_LOG");
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return LogLevel::Off;
  unsigned level = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), level);
  if (error != std::errc() || end != text.data() + text.size()) {
    print(concat("ignoring FLYBACK_LOG=", text, ": use 1 (timings), 2 (decisions) or 3 (IR and source)"));
    return LogLevel::Off;
  }
  return static_cast<LogLevel>(std::min(level, static_cast<unsigned>(LogLevel::Source)));
}

}  // namespace

bool logging(LogLevel level) {
  static const LogLevel kLevel = read_level();
  return level != LogLevel::Off && level <= kLevel;
}

void log(LogLevel level, std::string_view message) {
  if (logging(level)) print(message);
}

void warn(const std::string& message) {
  std::unique_lock lock(handler_mutex);
  const auto handler = warning_handler();
  lock.unlock();  // The handler may wait for a lock of its own, or warn.
  if (handler) {
    handler(message);
  } else {
    print("warning: " + message);
  }
}

void set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(handler_mutex);
  std::swap(warning_handler(), handler);
}

}  // namespace flyback

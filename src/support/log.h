// One debug dial, FLYBACK_LOG, read once; and warnings, which the host may route elsewhere.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace flyback {

enum class LogLevel { Off = 0, Timings = 1, Decisions = 2, Source = 3 };

bool logging(LogLevel level);

// Writes one message to stderr if the level is on. Test logging() first where the text is costly.
void log(LogLevel level, std::string_view message);

// Reports a problem that flyback worked around. Goes to stderr unless a handler is set.
void warn(const std::string& message);
void set_warning_handler(std::function<void(const std::string&)> handler);

}  // namespace flyback

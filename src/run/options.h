// flyback-run's command line.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "support/error.h"

namespace flyback::run {

struct UsageError : InputError {
  using InputError::InputError;
};

struct Options {
  std::string model;
  std::string inputs;
  std::string outputs;
  std::string device;  // empty for the runtime's choice
  int repeat = 0;      // 0 runs once, and reports no times
  int threads = 0;     // 0 for the runtime's choice
  std::uint64_t seed = 0;
  bool verify = false;
  bool help = false;
};

// `arguments` leaves out the program's name.
Options parse_options(std::span<const std::string_view> arguments);

extern const char* const kUsage;
extern const char* const kHelp;

}  // namespace flyback::run

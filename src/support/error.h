// Errors say whose fault they are, all the way into Python.
#pragma once

#include <stdexcept>

#include "support/text.h"

namespace flyback {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The caller's mistake: a bad option, an input of the wrong type.
struct InputError : Error {
  using Error::Error;
};

// An index that was read from a tensor is out of range.
struct IndexError : InputError {
  using InputError::InputError;
};

// A compiler, driver or library is missing or failed. The message names the cause and the cure.
struct ToolchainError : Error {
  using Error::Error;
};

// A bug in flyback.
struct InternalError : Error {
  using Error::Error;
};

}  // namespace flyback

// The message is built only on failure.
#define FLYBACK_ASSERT(condition, ...)                                                                      \
  do {                                                                                                      \
    if (!(condition)) [[unlikely]]                                                                          \
      throw ::flyback::InternalError(::flyback::concat("flyback bug: ", __VA_ARGS__, " (" #condition ")")); \
  } while (false)

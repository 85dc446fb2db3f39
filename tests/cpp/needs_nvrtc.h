// A fixture for tests that build CUDA. They are skipped without NVRTC, unless its folder was named.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "support/error.h"
#include "toolchain/nvrtc_api.h"

namespace flyback {

class NeedsNvrtc : public testing::Test {
 protected:
  void SetUp() override {
    try {
      nvrtc_api();
    } catch (const ToolchainError& error) {
      const char* folders = std::getenv("FLYBACK_TEST_LIBRARY_PATH");
      if (folders != nullptr && *folders != '\0') throw;
      GTEST_SKIP() << error.what();
    }
  }
};

}  // namespace flyback

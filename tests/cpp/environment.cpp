// Set-up that every test program shares.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "support/files.h"
#include "support/libraries.h"

namespace flyback {
namespace {

class TestEnvironment : public testing::Environment {
 public:
  void SetUp() override {
    // Folders that hold NVRTC, separated by colons. In Python, the package finds them itself.
    if (const char* list = std::getenv("FLYBACK_TEST_LIBRARY_PATH")) {
      std::vector<std::filesystem::path> folders;
      std::istringstream stream(list);
      for (std::string folder; std::getline(stream, folder, ':');) folders.emplace_back(folder);
      set_library_folders(folders);
    }
    // Tests neither read nor fill the user's cache.
    setenv("FLYBACK_CACHE_DIR", cache_.emplace().path().c_str(), 1);
  }

  void TearDown() override { cache_.reset(); }

 private:
  std::optional<TemporaryFolder> cache_;
};

[[maybe_unused]] const testing::Environment* const kEnvironment =
    testing::AddGlobalTestEnvironment(new TestEnvironment);

}  // namespace
}  // namespace flyback

#include "toolchain/cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <string>

#include "scoped_variable.h"
#include "support/files.h"
#include "support/parallel.h"
#include "support/text.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

class Cache : public testing::Test {
 protected:
  [[nodiscard]] fs::path only_entry() const { return fs::directory_iterator(folder / "entries")->path(); }

  const TemporaryFolder parent;
  const fs::path folder = parent.path() / "cache";
  const DiskCache cache = DiskCache(folder);
};

TEST_F(Cache, FolderFollowsTheEnvironment) {
  const ScopedVariable home("HOME", "/home/me");
  const ScopedVariable no_base("XDG_CACHE_HOME", std::nullopt);
  const ScopedVariable no_folder("FLYBACK_CACHE_DIR", "");
  EXPECT_EQ(cache_folder(), "/home/me/.cache/flyback");
  const ScopedVariable base("XDG_CACHE_HOME", "/base");
  EXPECT_EQ(cache_folder(), "/base/flyback");
  const ScopedVariable chosen("FLYBACK_CACHE_DIR", "/chosen");
  EXPECT_EQ(cache_folder(), "/chosen");
}

TEST_F(Cache, ReturnsWhatWasStored) {
  const std::string value("one\n\0two", 8);
  EXPECT_FALSE(cache.load("key\n"));
  cache.store("key\n", value);
  EXPECT_EQ(DiskCache(folder).load("key\n"), value);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(cache.usage().entries, 1);
  EXPECT_EQ(cache.usage().bytes, fs::file_size(only_entry()));
}

TEST_F(Cache, AnyDamageIsAMiss) {
  cache.store("key", "value");
  const std::string whole = *read_file(only_entry());
  for (std::size_t position = 0; position < whole.size(); ++position) {
    std::string flipped = whole;
    flipped[position] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, position), whole + whole[position]}) {
      write_file(only_entry(), damaged);
      EXPECT_FALSE(cache.load("key")) << damaged;
    }
  }
  cache.store("key", "value");
  EXPECT_EQ(cache.load("key"), "value");
}

TEST_F(Cache, CollidingKeyIsAMiss) {
  cache.store("key and more", "value");
  const std::string other = *read_file(only_entry());
  cache.clear();
  cache.store("key", "value");
  write_file(only_entry(), other);
  EXPECT_FALSE(cache.load("key"));
}

TEST_F(Cache, StaysInBoundsAndKeepsWhatIsUsed) {
  constexpr std::uint64_t kLimit = 200'000;
  const std::string value(10'000, 'x');
  for (int index = 0; index < 100; ++index) {
    const DiskCache small(folder, kLimit);  // as if each store were a new process's
    small.store(concat(index), value);
    ASSERT_TRUE(small.load("0"));
    ASSERT_LE(small.usage().bytes, kLimit);
  }
  EXPECT_FALSE(cache.load("1"));
  for (int index = 90; index < 100; ++index) EXPECT_TRUE(cache.load(concat(index)));
}

TEST_F(Cache, ScansOnlyWhenTheTallyIsFullOrLost) {
  const DiskCache small(folder, 1000);
  small.store("first", "value");
  const fs::path uncounted = folder / "entries/0.flyback-entry";
  write_file(uncounted, std::string(2000, 'x'));
  small.store("second", "value");
  EXPECT_TRUE(fs::exists(uncounted));
  fs::remove(folder / "entries.tally");
  small.store("third", "value");
  EXPECT_FALSE(fs::exists(uncounted));
}

TEST_F(Cache, OversizedValueEvictsNothing) {
  const DiskCache small(folder, 1000);
  small.store("small", "value");
  small.store("large", std::string(2000, 'x'));
  EXPECT_TRUE(small.load("small"));
  EXPECT_FALSE(small.load("large"));
}

TEST_F(Cache, ClearLeavesOtherFiles) {
  cache.store("key", "value");
  write_file(folder / "entries/notes.txt", "mine");
  cache.clear();
  EXPECT_EQ(cache.usage().entries, 0);
  EXPECT_EQ(read_file(folder / "entries/notes.txt"), "mine");
}

TEST_F(Cache, StoreSweepsWhatAKilledProcessLeft) {
  cache.store("first", "value");
  const TemporaryFolder left(folder / "partial");
  write_file(left.path() / "entry", "half an ent");
  fs::last_write_time(left.path(), fs::file_time_type::clock::now() - std::chrono::days(2));
  cache.store("second", "value");
  EXPECT_TRUE(fs::is_empty(folder / "partial"));
}

TEST_F(Cache, FullDiskLeavesNoPartOfAnEntry) {
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight = {.rlim_cur = 100, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  EXPECT_THROW(cache.store("key", std::string(1000, 'x')), fs::filesystem_error);
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(cache.usage().entries, 0);
  EXPECT_TRUE(fs::is_empty(folder / "partial"));
}

TEST_F(Cache, RivalThreadsAndProcessesSeeOnlyWholeValues) {
  const DiskCache small(folder, 100'000);
  const auto churn = [&] {
    std::atomic<int> hits = 0;
    std::atomic<int> wrong = 0;
    parallel_for(300, 3, [&](std::size_t index) {
      const std::string key = concat(index % 20);
      const std::string value(8000, static_cast<char>(index % 20));
      small.store(key, value);
      if (const auto found = small.load(key)) ++(*found == value ? hits : wrong);
    });
    return hits > 0 && wrong == 0;
  };
  const pid_t child = fork();
  if (child == 0) _exit(churn() ? 0 : 1);
  EXPECT_TRUE(churn());
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace flyback

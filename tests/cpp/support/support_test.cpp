#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <latch>
#include <string>
#include <vector>

#include "scoped_variable.h"
#include "support/error.h"
#include "support/files.h"
#include "support/libraries.h"
#include "support/log.h"
#include "support/parallel.h"
#include "support/process.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Text, JoinsMixedParts) {
  EXPECT_EQ(concat("a", 'b', -3, std::string_view("c")), "ab-3c");
  EXPECT_EQ(join(std::vector{1, 2, 3}), "1, 2, 3");
  EXPECT_EQ(join(std::vector<int>{}), "");
}

TEST(Error, AssertionNamesTheConditionAndTheValues) {
  const int rank = 2;
  EXPECT_THAT([&] { FLYBACK_ASSERT(rank == 3, "rank ", rank); },
              ThrowsMessage<InternalError>(AllOf(HasSubstr("rank 2"), HasSubstr("rank == 3"))));
}

TEST(Log, WarningGoesToTheHandlerElseToStderr) {
  std::vector<std::string> seen;
  set_warning_handler([&](const std::string& message) { seen.push_back(message); });
  warn("first");
  set_warning_handler(nullptr);
  testing::internal::CaptureStderr();
  warn("second");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "flyback: warning: second\n");
  EXPECT_THAT(seen, ElementsAre("first"));
}

// The level is read once, so each case needs a new process.
void expect_log(const char* level, const char* expected) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const TemporaryFolder scratch;
  const ScopedVariable temporary("TMPDIR", scratch.path());
  const ScopedVariable variable("FLYBACK_LOG", level);
  const auto log_and_exit = [] {
    log(LogLevel::Timings, "one");
    log(LogLevel::Decisions, "two");
    log(LogLevel::Source, "three");
    std::_Exit(0);
  };
  EXPECT_EXIT(log_and_exit(), testing::ExitedWithCode(0), expected);
}

TEST(Log, LevelIncludesThoseBelow) { expect_log("2", "^flyback: one\nflyback: two\n$"); }
TEST(Log, UnknownLevelIsExplained) { expect_log("loud", "^flyback: ignoring FLYBACK_LOG=loud: use 1[^\n]*\n$"); }

TEST(Files, ReadsOnlyRegularFiles) {
  const TemporaryFolder folder;
  const std::string bytes("a\0b", 3);
  write_file(folder.path() / "file", bytes);
  EXPECT_EQ(read_file(folder.path() / "file"), bytes);
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_FALSE(read_file(folder.path() / "pipe"));
  EXPECT_FALSE(read_file(folder.path() / "absent"));
  EXPECT_FALSE(read_file(folder.path()));
}

TEST(Files, FoldersArePrivateAtEveryLevel) {
  const TemporaryFolder folder;
  make_private_folders(folder.path() / "a/b/");
  EXPECT_EQ(fs::status(folder.path() / "a").permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(folder.path() / "a/b").permissions(), fs::perms::owner_all);
}

TEST(Files, SweepTakesOnlyOldTemporaryFolders) {
  const TemporaryFolder parent;
  const TemporaryFolder in_use(parent.path());
  const TemporaryFolder abandoned(parent.path());
  write_file(parent.path() / "other", "");
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::days(2);
  fs::last_write_time(abandoned.path(), long_ago);
  fs::last_write_time(parent.path() / "other", long_ago);
  TemporaryFolder::sweep(parent.path());
  EXPECT_FALSE(fs::exists(abandoned.path()));
  EXPECT_TRUE(fs::exists(in_use.path()));
  EXPECT_TRUE(fs::exists(parent.path() / "other"));
}

TEST(Libraries, FindsSymbolsAndNamesMissingOnes) {
  const auto library = SharedLibrary::open({"libflyback-absent.so", "libm.so.6"}, "libm", "Get a newer one.");
  EXPECT_EQ(library.path().filename(), "libm.so.6");
  double (*function)(double) = nullptr;
  library.require("sqrt", function);
  EXPECT_EQ(function(9), 3);
  EXPECT_FALSE(library.find("absent", function));
  EXPECT_THAT([&] { library.require("absent", function); },
              ThrowsMessage<ToolchainError>(AllOf(HasSubstr("no absent"), HasSubstr("Get a newer one."))));
}

TEST(Libraries, SearchesTheGivenFolders) {
  const TemporaryFolder folder;
  const auto open = [] { return SharedLibrary::open({"libflyback-trial.so"}, "the trial", "Install it."); };
  set_library_folders({folder.path()});
  EXPECT_THAT(open, ThrowsMessage<ToolchainError>(
                        AllOf(HasSubstr("the trial"), HasSubstr(folder.path().string()), HasSubstr("Install it."))));
  fs::create_symlink(SharedLibrary::open({"libm.so.6"}, "libm", "").path(), folder.path() / "libflyback-trial.so");
  double (*function)(double) = nullptr;
  EXPECT_TRUE(open().find("sqrt", function));
  set_library_folders({});
}

TEST(Parallel, RunsEachIndexOnceOnSeveralThreads) {
  std::vector<std::atomic<int>> calls(100);
  std::latch together(3);
  parallel_for(calls.size(), 3, [&](std::size_t index) {
    if (index < 3) together.arrive_and_wait();
    ++calls[index];
  });
  for (const auto& count : calls) EXPECT_EQ(count, 1);
}

TEST(Parallel, RethrowsTheLowestFailure) {
  const auto work = [](std::size_t index) {
    if (index >= 5) throw InputError(concat("index ", index));
  };
  EXPECT_THAT([&] { parallel_for(50, 4, work); }, ThrowsMessage<InputError>(testing::StrEq("index 5")));
}

TEST(Parallel, FollowsTheAffinityMask) {
  cpu_set_t before;
  ASSERT_EQ(sched_getaffinity(0, sizeof(before), &before), 0);
  cpu_set_t one = {};
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  EXPECT_EQ(usable_processors(), 1);
  sched_setaffinity(0, sizeof(before), &before);
}

TEST(Process, PassesArgumentsAsTheyAre) {
  const TemporaryFolder scratch;
  const auto result = run_process({find_programs("echo").at(0), "a  'b' $(c) *"}, scratch.path());
  EXPECT_EQ(result.failure, "");
  EXPECT_EQ(result.output, "a  'b' $(c) *\n");
}

TEST(Process, SaysHowAProgramFailed) {
  const TemporaryFolder scratch;
  const auto result = run_process({"/bin/sh", "-c", "echo sorry >&2; exit 3"}, scratch.path());
  EXPECT_EQ(result.failure, "exit status 3");
  EXPECT_EQ(result.output, "sorry\n");
  EXPECT_EQ(run_process({"/bin/sh", "-c", "kill -9 $$"}, scratch.path()).failure, "killed by signal 9");
  EXPECT_THAT(run_process({scratch.path() / "absent"}, scratch.path()).failure, HasSubstr("No such file"));
}

}  // namespace
}  // namespace flyback

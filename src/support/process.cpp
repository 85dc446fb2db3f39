#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <system_error>
#include <thread>

#include "support/files.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> child_environment(const fs::path& scratch) {
  std::vector<std::string> variables = {"TMPDIR=" + scratch.string()};
  for (char* const* variable = environ; variable != nullptr && *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("TMPDIR=")) variables.emplace_back(*variable);
  }
  return variables;
}

std::string wait_for(pid_t child) {
  int status = 0;
  const int options = InterruptWatch::current() != nullptr ? WNOHANG : 0;
  for (pid_t ended = 0; (ended = waitpid(child, &status, options)) <= 0;) {
    // A host that ignores SIGCHLD loses the status. The child has ended all the same, and its files tell the rest.
    if (ended < 0 && errno != EINTR) return "";
    if (is_interrupted()) kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  stop_if_interrupted();
  if (WIFSIGNALED(status)) return concat("killed by signal ", WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : concat("exit status ", WEXITSTATUS(status));
}

}  // namespace

std::vector<fs::path> find_programs(std::string_view name) {
  std::vector<fs::path> candidates;
  if (name.find('/') != std::string_view::npos) {
    candidates.emplace_back(name);
  } else {
    const char* variable = std::getenv("PATH");
    std::istringstream folders(variable != nullptr ? variable : "/usr/local/bin:/usr/bin:/bin");
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (!folder.empty()) candidates.push_back(fs::path(folder) / name);
    }
  }
  std::erase_if(candidates, [](const fs::path& path) { return !is_program(path); });
  return candidates;
}

ProcessResult run_process(std::vector<std::string> command, const fs::path& scratch) {
  // A file, since a pipe would stay open in any process that the host forks meanwhile, and reading it would hang.
  const fs::path output = scratch / "output.txt";
  std::vector<std::string> environment = child_environment(scratch);
  const std::vector<char*> arguments = null_terminated(command);
  const std::vector<char*> variables = null_terminated(environment);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, command.at(0).c_str(), &actions, nullptr, arguments.data(), variables.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return {.failure = "cannot start it: " + std::generic_category().message(error), .output = ""};

  return {.failure = wait_for(child), .output = read_file(output).value_or("")};
}

}  // namespace flyback

// Runs other programs, never through a shell.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace flyback {

// Each executable file that `name` may mean, in the order of $PATH. A name with a slash means only itself.
std::vector<std::filesystem::path> find_programs(std::string_view name);

struct ProcessResult {
  std::string failure;  // empty on success, else such as "exit status 1"
  std::string output;   // stdout and stderr together
};

// Runs `command`, whose first word is a program's path, to its end. `scratch` holds its output and is its $TMPDIR.
ProcessResult run_process(std::vector<std::string> command, const std::filesystem::path& scratch);

}  // namespace flyback

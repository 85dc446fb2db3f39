#include "toolchain/nvrtc_process.h"

#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/files.h"
#include "support/log.h"
#include "support/process.h"
#include "toolchain/cuda_compiler.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

// The request is the source and then each header's name and text, with a null after each.
constexpr const char* kRequestFile = "request";
constexpr const char* kBinaryFile = "binary";

std::mutex program_mutex;
fs::path nvrtc_program;

fs::path current_program() {
  const std::scoped_lock lock(program_mutex);
  return nvrtc_program;
}

}  // namespace

void set_nvrtc_program(fs::path program) {
  const std::scoped_lock lock(program_mutex);
  nvrtc_program = std::move(program);
}

std::optional<std::string> build_in_own_process(const BuildRequest& request, const fs::path& library,
                                                int compute_capability) try {
  const fs::path program = current_program();
  if (program.empty()) return std::nullopt;
  const TemporaryFolder scratch;
  scratch.sweep_neighbours_once();
  std::string text = request.source + '\0';
  for (const Header& header : request.headers) text += concat(header.name, '\0', header.text, '\0');
  write_file(scratch.path() / kRequestFile, text);

  const ProcessResult result = run_process(
      {program, library, concat(compute_capability), request.as_ptx ? "ptx" : "cubin", scratch.path()}, scratch.path());
  if (result.failure.empty()) return read_file(scratch.path() / kBinaryFile);
  log(LogLevel::Decisions, concat(program.string(), " did not build ", request.name, ": ", result.failure));
  return std::nullopt;
} catch (const fs::filesystem_error&) {
  return std::nullopt;
}

void serve_build(std::span<char* const> arguments) {
  if (arguments.size() != 4) throw InputError("this program is for flyback's own use");
  const fs::path folder = arguments[3];
  std::istringstream text(read_file(folder / kRequestFile).value_or(""));
  std::vector<std::string> parts;
  for (std::string part; std::getline(text, part, '\0');) parts.push_back(part);
  if (parts.size() % 2 == 0) throw InputError(concat(folder.string(), " holds no request"));
  std::vector<Header> headers;
  for (std::size_t name = 1; name < parts.size(); name += 2) headers.push_back({parts[name], parts[name + 1]});

  const NvrtcApi api = NvrtcApi::open({arguments[0]});
  const BuildRequest request{Device::Cuda, "the kernel", parts[0], headers, std::string_view(arguments[2]) == "ptx"};
  // A parent that ignores SIGCHLD learns of success from this file alone, so it must not appear in part.
  const fs::path draft = folder / "draft";
  write_file(draft, CudaCompiler(api, std::stoi(arguments[1])).compile(request));
  fs::rename(draft, folder / kBinaryFile);
}

}  // namespace flyback

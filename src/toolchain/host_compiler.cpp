#include "toolchain/host_compiler.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <iomanip>
#include <optional>
#include <sstream>
#include <utility>

#include "support/error.h"
#include "support/files.h"
#include "support/process.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCure = "Install g++ or clang++, or set CXX to a C++ compiler's path.";

// Such as "glibc 2.36"; empty with another C library.
std::string libc_version() {
  std::array<char, 64> text = {};
  confstr(_CS_GNU_LIBC_VERSION, text.data(), text.size());
  return text.data();
}

std::string machine_name() {
  utsname system = {};
  uname(&system);
  return system.machine;
}

// $CXX as words. Double quotes keep a word together, and a path that exists needs none.
std::vector<std::string> split_command(const std::string& text) {
  if (!find_programs(text).empty()) return {text};
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; stream >> std::quoted(word);) words.push_back(word);
  return words;
}

std::vector<std::string> choose_command() {
  const char* variable = std::getenv("CXX");
  if (auto words = split_command(variable != nullptr ? variable : ""); !words.empty()) return words;
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (!find_programs(name).empty()) return {name};
  }
  throw ToolchainError(
      concat("CPU kernels need a C++ compiler, but CXX is not set and PATH has no c++, g++ or clang++. ", kCure));
}

std::vector<std::string> compile_flags(CpuIsa isa) {
  std::vector<std::string> flags = {"-std=c++17", "-O2", "-fPIC", "-shared", "-pipe", "-Wno-psabi"};
  // Arithmetic as in eager PyTorch, whatever $CXX asks for.
  flags.insert(flags.end(), {"-fno-fast-math", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"});
  flags.insert(flags.end(), {"-fno-math-errno", "-fno-trapping-math"});
  flags.insert(flags.end(), {"-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fvisibility=hidden"});
  if (isa != CpuIsa::Portable) flags.insert(flags.end(), {"-mavx2", "-mfma", "-mf16c", "-mbmi2"});
  if (isa == CpuIsa::Avx512) flags.insert(flags.end(), {"-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"});
  if (libmvec_level() != 0) flags.push_back(concat("-DFLYBACK_LIBMVEC=", libmvec_level()));
  return flags;
}

// Leaving out libstdc++ and the start files saves a quarter of a small kernel's build time.
std::vector<std::string> link_flags() {
  std::vector<std::string> flags = {"-nostdlib", "-Wl,--as-needed,-z,defs"};
  if (libmvec_level() != 0) flags.emplace_back("-lmvec");
  flags.insert(flags.end(), {"-lm", "-lc", "-lgcc"});
  return flags;
}

}  // namespace

int libmvec_level() {
  static const int kLevel = [] {
    std::istringstream text(libc_version());
    std::string name;
    int major = 0;
    char dot = 0;
    int minor = 0;
    if (machine_name() != "x86_64" || !(text >> name >> major >> dot >> minor)) return 0;
    const int release = (major * 100) + minor;
    if (release >= 235) return 235;
    return release >= 222 ? 222 : 0;
  }();
  return kLevel;
}

HostCompiler::HostCompiler(CpuIsa isa)
    : command_(choose_command()), flags_(compile_flags(isa)), has_gold_(!find_programs("ld.gold").empty()) {
  const std::vector<fs::path> found = find_programs(command_.front());
  if (found.empty()) {
    throw ToolchainError(concat("CXX names '", command_.front(), "', which is not a program that can be run. ", kCure));
  }
  // Stamps stand for the version, so that a cache hit starts no process. A wrapper such as ccache runs a later word,
  // or a later program of its own name, so those count too.
  for (const std::string& word : command_) {
    for (const fs::path& program : find_programs(word)) stamps_.push_back(file_stamp(program));
  }
  command_.front() = found.front().string();
}

std::string HostCompiler::identity() const {
  return concat(join(command_, "\n"), '\n', join(stamps_, "\n"), '\n', join(flags_, " "), ' ', join(link_flags(), " "),
                '\n', machine_name(), ' ', libc_version());
}

std::string HostCompiler::compile(const BuildRequest& request) const try {
  const TemporaryFolder scratch;
  scratch.sweep_neighbours_once();

  const fs::path source = scratch.path() / "kernel.cpp";
  const fs::path binary = scratch.path() / "kernel.so";
  const fs::path include = scratch.path() / "include";
  write_file(source, request.source);
  for (const Header& header : request.headers) {
    make_private_folders((include / header.name).parent_path());
    write_file(include / header.name, header.text);
  }

  std::vector<std::string> command = command_;
  command.insert(command.end(), flags_.begin(), flags_.end());
  command.insert(command.end(), {"-I", include.string(), source.string(), "-o", binary.string()});
  for (std::string& flag : link_flags()) command.push_back(std::move(flag));

  // gold saves a further tenth, but not every toolchain works with it. The default linker has the last word.
  if (has_gold_) {
    command.emplace_back("-fuse-ld=gold");
    if (run_process(command, scratch.path()).failure.empty()) {
      if (auto bytes = read_file(binary); bytes && !bytes->empty()) return std::move(*bytes);
    }
    command.pop_back();
  }
  const ProcessResult result = run_process(command, scratch.path());
  if (result.failure.empty()) {
    if (auto bytes = read_file(binary); bytes && !bytes->empty()) return std::move(*bytes);
  }
  throw ToolchainError(concat(join(command_, " "), " failed to build ", request.name, " (",
                              result.failure.empty() ? "it wrote no output" : result.failure,
                              "). CXX selects another compiler, and FLYBACK_LOG=3 prints the source.\n",
                              result.output));
} catch (const fs::filesystem_error& error) {
  throw ToolchainError(concat("cannot write the source of ", request.name, " to ", error.path1().string(), ": ",
                              error.code().message(), ". Set TMPDIR to a writable folder that has room."));
}

std::string HostCompiler::version() const {
  std::vector<std::string> command = command_;
  command.emplace_back("--version");
  const TemporaryFolder scratch;
  const ProcessResult result = run_process(command, scratch.path());
  if (!result.failure.empty()) {
    throw ToolchainError(concat(join(command, " "), " failed (", result.failure, "). ", kCure));
  }
  return result.output.substr(0, result.output.find('\n'));
}

}  // namespace flyback

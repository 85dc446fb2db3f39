// NVRTC, opened on first use. The few types needed are declared here, so that building needs no NVIDIA header.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace flyback {

struct NvrtcApi {
  using Result = int;  // nvrtcResult; 0 is success
  using Program = struct OpaqueProgram*;

  // Opens the first of `names` that SharedLibrary finds. Throws a ToolchainError if there is none.
  static NvrtcApi open(const std::vector<std::string>& names);

  const char* (*get_error_string)(Result) = nullptr;
  Result (*create_program)(Program*, const char* source, const char* name, int header_count, const char* const* headers,
                           const char* const* header_names) = nullptr;
  Result (*destroy_program)(Program*) = nullptr;
  Result (*compile_program)(Program, int option_count, const char* const* options) = nullptr;
  Result (*get_program_log_size)(Program, std::size_t*) = nullptr;
  Result (*get_program_log)(Program, char*) = nullptr;
  Result (*get_cubin_size)(Program, std::size_t*) = nullptr;
  Result (*get_cubin)(Program, char*) = nullptr;
  Result (*get_ptx_size)(Program, std::size_t*) = nullptr;
  Result (*get_ptx)(Program, char*) = nullptr;

  std::filesystem::path path;
  int major = 0;
  int minor = 0;
  std::vector<int> compute_capabilities;  // those that it builds for

  [[nodiscard]] std::string version() const;
  [[nodiscard]] bool at_least(int wanted_major, int wanted_minor) const;
  void check(Result result, const char* action) const;
};

// The process's copy. A failure to open it is not remembered.
const NvrtcApi& nvrtc_api();

}  // namespace flyback

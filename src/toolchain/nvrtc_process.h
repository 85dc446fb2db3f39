// Runs NVRTC in a process for each kernel. Its front end holds a lock, so threads keep only about six cores busy.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "toolchain/build.h"

namespace flyback {

// Where flyback-nvrtc is. Until that is set, nothing is built in a process.
void set_nvrtc_program(std::filesystem::path program);

// Nothing if it failed, for whatever reason: building in this process then succeeds, or says why.
std::optional<std::string> build_in_own_process(const BuildRequest& request, const std::filesystem::path& library,
                                                int compute_capability);

// What flyback-nvrtc does, given the arguments after its name.
void serve_build(std::span<char* const> arguments);

}  // namespace flyback

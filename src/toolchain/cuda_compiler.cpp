#include "toolchain/cuda_compiler.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "support/error.h"
#include "support/files.h"
#include "toolchain/nvrtc_process.h"

namespace flyback {
namespace {

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& string : strings) pointers.push_back(string.c_str());
  return pointers;
}

std::string program_log(const NvrtcApi& api, NvrtcApi::Program program) {
  std::size_t size = 0;
  api.check(api.get_program_log_size(program, &size), "measure its log");
  std::string log(size, '\0');
  api.check(api.get_program_log(program, log.data()), "give its log");
  return log.substr(0, log.find('\0'));
}

}  // namespace

CudaCompiler::CudaCompiler(const NvrtcApi& api, int compute_capability)
    : api_(api), compute_capability_(compute_capability) {
  if (std::ranges::count(api.compute_capabilities, compute_capability) == 0) {
    throw ToolchainError(concat("NVRTC ", api.version(), " (", api.path.string(), ") cannot build for sm_",
                                compute_capability, "; it knows sm_", join(api.compute_capabilities, ", sm_"),
                                ". Install a build of PyTorch whose CUDA release supports this GPU."));
  }
  // The suffix enables the instructions that only Hopper has.
  options_ = {concat("--gpu-architecture=sm_", compute_capability, compute_capability == 90 ? "a" : ""), "-std=c++17",
              "--fmad=false"};
  if (api.at_least(12, 4)) options_.emplace_back("--minimal");
  // NVRTC's own cache would repeat ours, and reaching it initialises the driver.
  if (api.at_least(12, 9)) options_.emplace_back("--no-cache");
}

// The stamp tells patch releases apart, which the version does not.
std::string CudaCompiler::identity() const {
  return concat("NVRTC ", api_.version(), '\n', file_stamp(api_.path), '\n', join(options_, " "));
}

std::string CudaCompiler::compile(const BuildRequest& request) const {
  std::vector<std::string> names;
  std::vector<std::string> texts;
  for (const Header& header : request.headers) {
    names.emplace_back(header.name);
    texts.emplace_back(header.text);
  }
  NvrtcApi::Program program = nullptr;
  api_.check(api_.create_program(&program, request.source.c_str(), "kernel.cu", static_cast<int>(names.size()),
                                 c_strings(texts).data(), c_strings(names).data()),
             "create a program");
  const std::unique_ptr<NvrtcApi::Program, decltype(api_.destroy_program)> owner(&program, api_.destroy_program);

  std::vector<std::string> options = options_;
  if (request.as_ptx) options.front() = concat("--gpu-architecture=compute_", compute_capability_);
  const auto result = api_.compile_program(program, static_cast<int>(options.size()), c_strings(options).data());
  if (result != 0) {
    throw ToolchainError(concat("NVRTC ", api_.version(), " failed to build ", request.name, " (",
                                api_.get_error_string(result), "). FLYBACK_LOG=3 prints the source.\n",
                                program_log(api_, program)));
  }
  std::size_t size = 0;
  api_.check((request.as_ptx ? api_.get_ptx_size : api_.get_cubin_size)(program, &size), "measure its output");
  std::string output(size, '\0');
  api_.check((request.as_ptx ? api_.get_ptx : api_.get_cubin)(program, output.data()), "give its output");
  return output;
}

std::string CudaCompiler::compile_among_many(const BuildRequest& request) const {
  std::optional<std::string> binary = build_in_own_process(request, api_.path, compute_capability_);
  return binary ? std::move(*binary) : compile(request);
}

}  // namespace flyback

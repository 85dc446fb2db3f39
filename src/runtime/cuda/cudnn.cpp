#include "runtime/cuda/cudnn.h"

#include <array>
#include <atomic>

#include "runtime/cuda/cublas_lt.h"
#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

constexpr const char* kCure = "Install a CUDA build of PyTorch, or NVIDIA's wheel nvidia-cudnn-cu13.";

// The parts of cuDNN that its backend API needs. The later ones link to the first.
constexpr std::array kParts{"libcudnn_graph.so.9", "libcudnn_engines_precompiled.so.9",
                            "libcudnn_engines_runtime_compiled.so.9", "libcudnn_heuristic.so.9"};

std::atomic<const Cudnn*> replacement;

Cudnn open_cudnn() {
  const SharedLibrary library = SharedLibrary::open({"libcudnn.so.9"}, "cuDNN 9", kCure);
  // cuDNN opens these by name, and may end the process if it finds none. A copy that is loaded already answers to its
  // name from any folder.
  for (const char* part : kParts) {
    SharedLibrary::open({(library.path().parent_path() / part).string(), part}, "a part of cuDNN 9", kCure);
  }
  cublas_lt();

  Cudnn dnn;
  library.require("cudnnGetErrorString", dnn.get_status_string);
  library.require("cudnnGetLastErrorString", dnn.get_last_error);
  library.require("cudnnCreate", dnn.create);
  library.require("cudnnSetStream", dnn.set_stream);
  library.require("cudnnBackendCreateDescriptor", dnn.create_descriptor);
  library.require("cudnnBackendDestroyDescriptor", dnn.destroy_descriptor);
  library.require("cudnnBackendSetAttribute", dnn.set);
  library.require("cudnnBackendGetAttribute", dnn.get);
  library.require("cudnnBackendFinalize", dnn.finalize);
  library.require("cudnnBackendExecute", dnn.execute);
  return dnn;
}

}  // namespace

void Cudnn::fail(Status status, std::string_view action) const {
  std::array<char, 512> detail{};
  get_last_error(detail.data(), detail.size() - 1);
  throw ToolchainError(concat("cuDNN cannot ", action, ": ", get_status_string(status), " (status ", status, ")",
                              detail[0] != 0 ? ": " : "", detail.data()));
}

const Cudnn& cudnn() {
  if (const Cudnn* replaced = replacement) return *replaced;
  static const Cudnn kLibrary = open_cudnn();
  return kLibrary;
}

void replace_cudnn(const Cudnn* library) { replacement = library; }

}  // namespace flyback

#include "runtime/cuda/cublas_lt.h"

#include <atomic>

#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

static_assert(sizeof(CublasLt::Heuristic) == 96);

std::atomic<const CublasLt*> replacement;

CublasLt open_system_library(int preferred_major) {
  std::vector<std::string> names{"libcublasLt.so.13", "libcublasLt.so.12"};
  if (preferred_major == 12) names[0].swap(names[1]);
  const SharedLibrary library = SharedLibrary::open(
      names, "cuBLASLt", "Install a CUDA build of PyTorch, which brings it, or NVIDIA's wheel nvidia-cublas.");
  CublasLt lt;
  library.require("cublasLtGetVersion", lt.get_version);
  library.require("cublasLtGetStatusString", lt.get_status_string);
  library.require("cublasLtCreate", lt.create);
  library.require("cublasLtMatmulDescCreate", lt.create_operation);
  library.require("cublasLtMatmulDescSetAttribute", lt.set_operation);
  library.require("cublasLtMatmulDescDestroy", lt.destroy_operation);
  library.require("cublasLtMatrixLayoutCreate", lt.create_matrix);
  library.require("cublasLtMatrixLayoutSetAttribute", lt.set_matrix);
  library.require("cublasLtMatrixLayoutDestroy", lt.destroy_matrix);
  library.require("cublasLtMatmulPreferenceCreate", lt.create_preference);
  library.require("cublasLtMatmulPreferenceSetAttribute", lt.set_preference);
  library.require("cublasLtMatmulPreferenceDestroy", lt.destroy_preference);
  library.require("cublasLtMatmulAlgoGetHeuristic", lt.get_heuristic);
  library.require("cublasLtMatmul", lt.matmul);
  return lt;
}

}  // namespace

void CublasLt::fail(Status status, std::string_view action) const {
  throw ToolchainError(concat("cuBLASLt cannot ", action, ": ", get_status_string(status), " (status ", status, ")"));
}

const CublasLt& cublas_lt(int preferred_major) {
  if (const CublasLt* replaced = replacement) return *replaced;
  static const CublasLt kLibrary = open_system_library(preferred_major);
  return kLibrary;
}

void replace_cublas_lt(const CublasLt* library) { replacement = library; }

}  // namespace flyback

// cuBLASLt's functions, with the few types and constants that they need. The values are those of cublasLt.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace flyback {

struct CublasLt {
  using Status = int;
  using Handle = struct OpaqueLtHandle*;
  using Operation = struct OpaqueLtOperation*;
  using Matrix = struct OpaqueLtMatrix*;
  using Preference = struct OpaqueLtPreference*;
  using Algorithm = std::array<std::uint64_t, 8>;

  struct Heuristic {
    Algorithm algorithm;
    std::size_t workspace_bytes;
    Status state;
    float waves;
    std::array<int, 4> reserved;
  };

  static constexpr Status kSuccess = 0;
  static constexpr Status kInvalidValue = 7;
  static constexpr Status kNotSupported = 15;

  enum DataType : int { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14 };
  enum ComputeType : int { kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77 };

  // Each attribute's value must have exactly the type that is noted.
  enum OperationAttribute : int {
    kTransposeA = 3,   // int32_t, 0 or 1
    kTransposeB = 4,   // int32_t
    kEpilogue = 7,     // uint32_t
    kBiasPointer = 8,  // a pointer
  };
  enum MatrixAttribute : int {
    kBatchCount = 5,   // int32_t
    kBatchStride = 6,  // int64_t
  };
  enum PreferenceAttribute : int {
    kMaxWorkspaceBytes = 1,  // uint64_t
    kReductionSchemes = 3,   // uint32_t, as are the rest
    kAlignmentA = 5,
    kAlignmentB = 6,
    kAlignmentC = 7,
    kAlignmentD = 8,
  };
  static constexpr std::uint32_t kEpilogueBias = 4;
  static constexpr std::uint32_t kReduceInComputeType = 2;

  std::size_t (*get_version)() = nullptr;
  const char* (*get_status_string)(Status status) = nullptr;
  Status (*create)(Handle* handle) = nullptr;
  Status (*create_operation)(Operation* operation, ComputeType compute, DataType scale) = nullptr;
  Status (*set_operation)(Operation operation, OperationAttribute name, const void* value, std::size_t bytes) = nullptr;
  Status (*destroy_operation)(Operation operation) = nullptr;
  Status (*create_matrix)(Matrix* matrix, DataType type, std::uint64_t rows, std::uint64_t columns,
                          std::int64_t leading) = nullptr;
  Status (*set_matrix)(Matrix matrix, MatrixAttribute name, const void* value, std::size_t bytes) = nullptr;
  Status (*destroy_matrix)(Matrix matrix) = nullptr;
  Status (*create_preference)(Preference* preference) = nullptr;
  Status (*set_preference)(Preference preference, PreferenceAttribute name, const void* value,
                           std::size_t bytes) = nullptr;
  Status (*destroy_preference)(Preference preference) = nullptr;
  Status (*get_heuristic)(Handle handle, Operation operation, Matrix a, Matrix b, Matrix c, Matrix d,
                          Preference preference, int wanted, Heuristic* results, int* found) = nullptr;
  Status (*matmul)(Handle handle, Operation operation, const void* alpha, const void* a, Matrix a_layout, const void* b,
                   Matrix b_layout, const void* beta, const void* c, Matrix c_layout, void* d, Matrix d_layout,
                   const Algorithm* algorithm, void* workspace, std::size_t workspace_bytes, void* stream) = nullptr;

  // Throws a ToolchainError.
  void check(Status status, std::string_view action) const {
    if (status != kSuccess) [[unlikely]]
      fail(status, action);
  }
  [[noreturn]] void fail(Status status, std::string_view action) const;
};

// The library, opened on first use. A missing one is a ToolchainError. If there is a choice, the first call takes the
// one from CUDA `preferred_major`.
const CublasLt& cublas_lt(int preferred_major = 13);

// For tests: makes cublas_lt() return `library`, or the system's again if it is null.
void replace_cublas_lt(const CublasLt* library);

}  // namespace flyback

// Matrix products on a GPU, through cuBLASLt.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <type_traits>
#include <vector>

#include "runtime/cuda/cublas_lt.h"
#include "runtime/cuda/gpu.h"
#include "runtime/host.h"

namespace flyback {

struct GpuMatrix {
  std::uintptr_t address;
  Dims sizes;
  Dims strides;
};

// A MatMul step's operands in one run. None is empty.
struct MatMulOperands {
  DType dtype;
  bool allow_tf32;
  GpuMatrix out;
  GpuMatrix a;
  GpuMatrix b;
  std::uintptr_t bias;  // 0 if there is none
};

// A matrix as cuBLASLt takes it: stored by columns.
struct StoredMatrix {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t leading = 0;
  std::int64_t batch_stride = 0;
  std::uint32_t alignment = 0;  // in bytes, of every matrix in the batch
  bool transposed = false;      // the product uses its transpose

  friend auto operator<=>(const StoredMatrix&, const StoredMatrix&) = default;
};

// All that the choice of an algorithm depends on. A tensor stored by rows is its transpose stored by columns, so the
// library is asked for out' = b' @ a': `left` is b and `right` is a.
struct MatMulProblem {
  StoredMatrix left;
  StoredMatrix right;
  StoredMatrix out;
  std::int64_t batch = 1;
  std::uint32_t bias_alignment = 0;  // 0 if there is no bias
  DType dtype = DType::Float32;
  bool allow_tf32 = false;

  friend auto operator<=>(const MatMulProblem&, const MatMulProblem&) = default;
};

// The library's descriptors and its choice of algorithm for one problem. The GPU's context must be current. It serves
// one thread at a time, since the address of the bias is kept in a descriptor.
class MatMulAlgorithm {
 public:
  MatMulAlgorithm(Gpu& gpu, const MatMulProblem& problem, std::uintptr_t bias);

  [[nodiscard]] const MatMulProblem& problem() const { return problem_; }
  [[nodiscard]] std::int64_t workspace_bytes() const { return static_cast<std::int64_t>(choice_.workspace_bytes); }

  void run(const MatMulOperands& operands, void* workspace, void* stream);

 private:
  enum class BiasRoute : std::uint8_t {
    None,
    Epilogue,
    Addend,  // as the matrix C, whose columns all lie in one place
  };

  template <class Pointer>
  using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, CublasLt::Status (*)(Pointer)>;

  [[nodiscard]] Owned<CublasLt::Matrix> make_matrix(const StoredMatrix& matrix) const;
  [[nodiscard]] Owned<CublasLt::Operation> make_operation() const;
  [[nodiscard]] Owned<CublasLt::Preference> make_preference() const;
  bool choose(BiasRoute route, std::uintptr_t bias);

  const CublasLt& lt_;
  MatMulProblem problem_;
  CublasLt::Handle handle_ = nullptr;
  BiasRoute route_ = BiasRoute::None;
  Owned<CublasLt::Operation> operation_{nullptr, nullptr};
  Owned<CublasLt::Matrix> left_;
  Owned<CublasLt::Matrix> right_;
  Owned<CublasLt::Matrix> out_;
  Owned<CublasLt::Matrix> addend_{nullptr, nullptr};
  CublasLt::Heuristic choice_{};
};

// The algorithms for a plan's products. It serves one run at a time.
class MatMulCache {
 public:
  explicit MatMulCache(std::size_t sites) : latest_(sites) {}

  // A site that has the problem that it had last time needs no search.
  MatMulAlgorithm& find(Gpu& gpu, std::size_t site, const MatMulOperands& operands);

 private:
  std::vector<std::shared_ptr<MatMulAlgorithm>> latest_;
  std::map<MatMulProblem, std::shared_ptr<MatMulAlgorithm>> known_;
};

}  // namespace flyback

#include "runtime/cuda/matmul.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/error.h"

namespace flyback {
namespace {

constexpr std::uint64_t kMaxWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper
constexpr std::uint32_t kFullAlignment = 256;           // the most that the library asks for
constexpr std::size_t kMostKnownProblems = 1024;

std::uint32_t alignment_of(std::uint64_t bytes) { return 1U << std::countr_zero(bytes | kFullAlignment); }

// Describes the transpose of `matrix`. The stride of a dim of size 1 can be anything, so it is never passed on.
StoredMatrix stored(const GpuMatrix& matrix, DType dtype, bool may_transpose) {
  const std::size_t rank = matrix.sizes.size();
  const std::int64_t rows = matrix.sizes[rank - 2];
  const std::int64_t columns = matrix.sizes[rank - 1];
  const std::int64_t row_stride = rows == 1 ? columns : matrix.strides[rank - 2];
  const std::int64_t column_stride = columns == 1 ? rows : matrix.strides[rank - 1];
  const bool by_rows = (columns == 1 || column_stride == 1) && row_stride >= columns;
  const bool by_columns = may_transpose && (rows == 1 || row_stride == 1) && column_stride >= rows;
  FLYBACK_ASSERT(by_rows || by_columns, "cuBLASLt cannot take a matrix of sizes [", join(matrix.sizes),
                 "] with strides [", join(matrix.strides), "]");

  const std::int64_t batch_stride = rank == 3 && matrix.sizes[0] > 1 ? matrix.strides[0] : 0;
  const std::uint32_t alignment = alignment_of(matrix.address | batch_stride * bytes_of(dtype));
  // A vector can be read either way. The fast kernels want it as one long run.
  if (by_rows && !(by_columns && rows > columns)) return {columns, rows, row_stride, batch_stride, alignment, false};
  return {rows, columns, column_stride, batch_stride, alignment, true};
}

MatMulProblem problem_of(const MatMulOperands& operands) {
  return {stored(operands.b, operands.dtype, true),
          stored(operands.a, operands.dtype, true),
          stored(operands.out, operands.dtype, false),
          operands.out.sizes.size() == 3 ? operands.out.sizes[0] : 1,
          operands.bias != 0 ? alignment_of(operands.bias) : 0,
          operands.dtype,
          operands.allow_tf32};
}

CublasLt::DataType data_type(DType dtype) {
  FLYBACK_ASSERT(is_float(dtype), "cuBLASLt cannot multiply ", dtype);
  switch (dtype) {
    case DType::Float16: return CublasLt::kFloat16;
    case DType::BFloat16: return CublasLt::kBFloat16;
    case DType::Float32: return CublasLt::kFloat32;
    default: return CublasLt::kFloat64;
  }
}

std::string describe(const MatMulProblem& problem) {
  const std::int64_t contracted = problem.left.transposed ? problem.left.rows : problem.left.columns;
  const std::string batch = problem.batch > 1 ? concat(problem.batch, ", ") : "";
  return concat(problem.dtype, "[", batch, problem.out.columns, ", ", contracted, "] by [", batch, contracted, ", ",
                problem.out.rows, "]");
}

// The library checks each value's size, so callers spell out its type.
template <class Value, class Setter, class Descriptor, class Name>
void set(const CublasLt& lt, Setter setter, const Descriptor& descriptor, Name name,
         std::type_identity_t<Value> value) {
  lt.check(setter(descriptor.get(), name, static_cast<const void*>(&value), sizeof(value)), "set an attribute");
}

void* pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

MatMulAlgorithm::MatMulAlgorithm(Gpu& gpu, const MatMulProblem& problem, std::uintptr_t bias)
    : lt_(cublas_lt()),
      problem_(problem),
      left_(make_matrix(problem.left)),
      right_(make_matrix(problem.right)),
      out_(make_matrix(problem.out)) {
  const SetUpScope set_up(gpu.driver());
  handle_ = gpu.cublas_handle();
  if (bias == 0 ? choose(BiasRoute::None, 0) : choose(BiasRoute::Epilogue, bias) || choose(BiasRoute::Addend, bias)) {
    return;
  }
  throw ToolchainError(concat("cuBLASLt has no algorithm to multiply ", describe(problem),
                              ". Smaller operands or a newer cuBLAS may help."));
}

void MatMulAlgorithm::run(const MatMulOperands& operands, void* workspace, void* stream) {
  static constexpr std::array<float, 2> kFloats{0, 1};
  static constexpr std::array<double, 2> kDoubles{0, 1};
  const auto scale = [&](bool one) -> const void* {
    if (problem_.dtype == DType::Float64) return &kDoubles[one];
    return &kFloats[one];
  };
  if (route_ == BiasRoute::Epilogue) {
    set<void*>(lt_, lt_.set_operation, operation_, CublasLt::kBiasPointer, pointer(operands.bias));
  }
  const bool adds = route_ == BiasRoute::Addend;
  void* out = pointer(operands.out.address);
  const CublasLt::Status status = lt_.matmul(
      handle_, operation_.get(), scale(true), pointer(operands.b.address), left_.get(), pointer(operands.a.address),
      right_.get(), scale(adds), adds ? pointer(operands.bias) : out, adds ? addend_.get() : out_.get(), out,
      out_.get(), &choice_.algorithm, workspace, choice_.workspace_bytes, stream);
  if (status != CublasLt::kSuccess) lt_.fail(status, "multiply " + describe(problem_));
}

MatMulAlgorithm::Owned<CublasLt::Matrix> MatMulAlgorithm::make_matrix(const StoredMatrix& matrix) const {
  CublasLt::Matrix made = nullptr;
  lt_.check(lt_.create_matrix(&made, data_type(problem_.dtype), matrix.rows, matrix.columns, matrix.leading),
            "describe a matrix");
  Owned<CublasLt::Matrix> owned(made, lt_.destroy_matrix);
  if (problem_.batch > 1) {
    if (!std::in_range<std::int32_t>(problem_.batch)) {
      throw InputError(concat("cannot multiply ", describe(problem_), ": cuBLASLt takes fewer than 2^31 matrices"));
    }
    set<std::int32_t>(lt_, lt_.set_matrix, owned, CublasLt::kBatchCount, static_cast<std::int32_t>(problem_.batch));
    set<std::int64_t>(lt_, lt_.set_matrix, owned, CublasLt::kBatchStride, matrix.batch_stride);
  }
  return owned;
}

MatMulAlgorithm::Owned<CublasLt::Operation> MatMulAlgorithm::make_operation() const {
  CublasLt::ComputeType compute = CublasLt::kCompute32;
  if (problem_.dtype == DType::Float64) compute = CublasLt::kCompute64;
  if (problem_.dtype == DType::Float32 && problem_.allow_tf32) compute = CublasLt::kComputeTf32;
  CublasLt::Operation made = nullptr;
  lt_.check(lt_.create_operation(&made, compute, data_type(compute_type(problem_.dtype))), "describe a product");
  Owned<CublasLt::Operation> owned(made, lt_.destroy_operation);
  set<std::int32_t>(lt_, lt_.set_operation, owned, CublasLt::kTransposeA, problem_.left.transposed);
  set<std::int32_t>(lt_, lt_.set_operation, owned, CublasLt::kTransposeB, problem_.right.transposed);
  return owned;
}

MatMulAlgorithm::Owned<CublasLt::Preference> MatMulAlgorithm::make_preference() const {
  CublasLt::Preference made = nullptr;
  lt_.check(lt_.create_preference(&made), "describe a search");
  Owned<CublasLt::Preference> owned(made, lt_.destroy_preference);
  set<std::uint64_t>(lt_, lt_.set_preference, owned, CublasLt::kMaxWorkspaceBytes, kMaxWorkspaceBytes);
  // The other ways to join a split sum round its parts to the output's type.
  set<std::uint32_t>(lt_, lt_.set_preference, owned, CublasLt::kReductionSchemes, CublasLt::kReduceInComputeType);
  // A kernel reads the bias with the width that it writes with.
  const std::uint32_t out_alignment = alignment_of(problem_.out.alignment | problem_.bias_alignment);
  set<std::uint32_t>(lt_, lt_.set_preference, owned, CublasLt::kAlignmentA, problem_.left.alignment);
  set<std::uint32_t>(lt_, lt_.set_preference, owned, CublasLt::kAlignmentB, problem_.right.alignment);
  set<std::uint32_t>(lt_, lt_.set_preference, owned, CublasLt::kAlignmentC, out_alignment);
  set<std::uint32_t>(lt_, lt_.set_preference, owned, CublasLt::kAlignmentD, out_alignment);
  return owned;
}

// False if the library has no algorithm that goes by this route.
bool MatMulAlgorithm::choose(BiasRoute route, std::uintptr_t bias) {
  route_ = route;
  operation_ = make_operation();
  if (route == BiasRoute::Epilogue) {
    set<std::uint32_t>(lt_, lt_.set_operation, operation_, CublasLt::kEpilogue, CublasLt::kEpilogueBias);
    set<void*>(lt_, lt_.set_operation, operation_, CublasLt::kBiasPointer, pointer(bias));  // for its alignment
  } else if (route == BiasRoute::Addend) {
    StoredMatrix addend = problem_.out;
    addend.leading = 0;
    addend_ = make_matrix(addend);
  }
  int found = 0;
  const CublasLt::Status status =
      lt_.get_heuristic(handle_, operation_.get(), left_.get(), right_.get(), addend_ ? addend_.get() : out_.get(),
                        out_.get(), make_preference().get(), 1, &choice_, &found);
  if (status == CublasLt::kNotSupported || status == CublasLt::kInvalidValue) return false;
  lt_.check(status, "choose how to multiply " + describe(problem_));
  return found > 0 && choice_.state == CublasLt::kSuccess;
}

MatMulAlgorithm& MatMulCache::find(Gpu& gpu, std::size_t site, const MatMulOperands& operands) {
  const MatMulProblem problem = problem_of(operands);
  std::shared_ptr<MatMulAlgorithm>& latest = latest_[site];
  if (latest && latest->problem() == problem) return *latest;
  auto found = known_.find(problem);
  if (found == known_.end()) {
    if (known_.size() >= kMostKnownProblems) known_.clear();
    found = known_.emplace(problem, std::make_shared<MatMulAlgorithm>(gpu, problem, operands.bias)).first;
  }
  latest = found->second;
  return *latest;
}

}  // namespace flyback

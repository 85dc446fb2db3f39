// A cuBLASLt that records its calls, holds them to the library's rules, and works out float32 and float64 products.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "fakes/recording_driver.h"
#include "runtime/cuda/cublas_lt.h"

namespace flyback {

using LtAttributes = std::map<int, std::uint64_t>;

struct LtMatrix {
  int type;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
  LtAttributes attributes;
};

struct LtOperation {
  int compute;
  int scale;
  LtAttributes attributes;
};

struct RecordedMatMul {
  LtOperation operation;
  LtMatrix a;
  LtMatrix b;
  LtMatrix c;
  LtMatrix d;
  void* workspace;
  std::size_t workspace_bytes;
  void* stream;
};

// It stands in for the system's library while it lives. It needs a RecordingDriver.
class RecordingCublasLt {
 public:
  bool has_algorithms = true;
  bool has_bias_epilogue = true;
  std::size_t workspace_bytes = 0;  // what each algorithm asks for
  bool dirties_workspace = false;

  std::vector<LtAttributes> searches;  // the preferences of each
  std::vector<RecordedMatMul> calls;
  int live_descriptors = 0;

  RecordingCublasLt() {
    self = this;
    table_.get_version = []() -> std::size_t { return 130100; };
    table_.get_status_string = [](int) { return "a fake failure"; };
    table_.create = [](CublasLt::Handle* handle) {
      *handle = reinterpret_cast<CublasLt::Handle>(self);
      return RecordingDriver::current_device >= 0 && RecordingDriver::allows_set_up() ? 0 : 1;
    };
    fill_descriptors();
    table_.get_heuristic = search;
    table_.matmul = matmul;
    replace_cublas_lt(&table_);
  }
  RecordingCublasLt(const RecordingCublasLt&) = delete;
  RecordingCublasLt& operator=(const RecordingCublasLt&) = delete;
  ~RecordingCublasLt() { replace_cublas_lt(nullptr); }

 private:
  using Lt = CublasLt;

  static LtMatrix& of(Lt::Matrix matrix) { return *reinterpret_cast<LtMatrix*>(matrix); }
  static LtOperation& of(Lt::Operation operation) { return *reinterpret_cast<LtOperation*>(operation); }
  static LtAttributes& of(Lt::Preference preference) { return *reinterpret_cast<LtAttributes*>(preference); }

  template <class Handle, class Descriptor>
  static Lt::Status create(Handle* handle, Descriptor descriptor) {
    ++self->live_descriptors;
    *handle = reinterpret_cast<Handle>(new Descriptor(std::move(descriptor)));
    return Lt::kSuccess;
  }

  template <class Handle>
  static Lt::Status destroy(Handle handle) {
    --self->live_descriptors;
    delete &of(handle);
    return Lt::kSuccess;
  }

  static Lt::Status set(LtAttributes& attributes, int name, bool is_wide, const void* value, std::size_t bytes) {
    if (bytes != (is_wide ? 8U : 4U)) return Lt::kInvalidValue;
    std::memcpy(&(attributes[name] = 0), value, bytes);
    return Lt::kSuccess;
  }

  void fill_descriptors() {
    table_.create_operation = [](Lt::Operation* operation, Lt::ComputeType compute, Lt::DataType scale) {
      return create(operation, LtOperation{compute, scale, {}});
    };
    table_.create_matrix = [](Lt::Matrix* matrix, Lt::DataType type, std::uint64_t rows, std::uint64_t columns,
                              std::int64_t leading) {
      return create(matrix, LtMatrix{type,
                                     static_cast<std::int64_t>(rows),
                                     static_cast<std::int64_t>(columns),
                                     leading,
                                     {{Lt::kBatchCount, 1}}});
    };
    table_.create_preference = [](Lt::Preference* preference) { return create(preference, LtAttributes()); };
    table_.set_operation = [](Lt::Operation operation, Lt::OperationAttribute name, const void* value,
                              std::size_t bytes) {
      return set(of(operation).attributes, name, name == Lt::kBiasPointer, value, bytes);
    };
    table_.set_matrix = [](Lt::Matrix matrix, Lt::MatrixAttribute name, const void* value, std::size_t bytes) {
      return set(of(matrix).attributes, name, name == Lt::kBatchStride, value, bytes);
    };
    table_.set_preference = [](Lt::Preference preference, Lt::PreferenceAttribute name, const void* value,
                               std::size_t bytes) {
      return set(of(preference), name, name == Lt::kMaxWorkspaceBytes, value, bytes);
    };
    table_.destroy_operation = destroy;
    table_.destroy_matrix = destroy;
    table_.destroy_preference = destroy;
  }

  static Lt::Status search(Lt::Handle, Lt::Operation operation, Lt::Matrix a, Lt::Matrix b, Lt::Matrix c, Lt::Matrix d,
                           Lt::Preference preference, int, Lt::Heuristic* result, int* found) {
    self->searches.push_back(of(preference));
    LtAttributes& attributes = of(operation).attributes;
    const auto sizes = [](const LtMatrix& matrix, bool transposed) {
      return transposed ? std::pair(matrix.columns, matrix.rows) : std::pair(matrix.rows, matrix.columns);
    };
    const auto [m, k] = sizes(of(a), attributes[Lt::kTransposeA] != 0);
    const auto [depth, n] = sizes(of(b), attributes[Lt::kTransposeB] != 0);
    const auto spans = [](Lt::Matrix matrix) { return of(matrix).leading >= of(matrix).rows; };
    if (k != depth || sizes(of(c), false) != std::pair(m, n) || sizes(of(d), false) != std::pair(m, n) || !spans(a) ||
        !spans(b) || !(spans(c) || of(c).leading == 0) || !spans(d)) {
      return Lt::kInvalidValue;
    }
    if (attributes[Lt::kEpilogue] == Lt::kEpilogueBias && !self->has_bias_epilogue) return Lt::kNotSupported;
    *result = {{}, self->workspace_bytes, Lt::kSuccess, 1, {}};
    *found = self->has_algorithms ? 1 : 0;
    return Lt::kSuccess;
  }

  static Lt::Status matmul(Lt::Handle, Lt::Operation operation, const void* alpha, const void* a, Lt::Matrix a_layout,
                           const void* b, Lt::Matrix b_layout, const void* beta, const void* c, Lt::Matrix c_layout,
                           void* d, Lt::Matrix d_layout, const Lt::Algorithm*, void* workspace, std::size_t bytes,
                           void* stream) {
    if (RecordingDriver::current_device < 0 || bytes < self->workspace_bytes) return Lt::kInvalidValue;
    const RecordedMatMul call{of(operation), of(a_layout), of(b_layout), of(c_layout),
                              of(d_layout),  workspace,    bytes,        stream};
    RecordingDriver::enqueue(stream, [=](void* launched_on) {
      self->calls.emplace_back(call).stream = launched_on;
      if (self->dirties_workspace) std::fill_n(static_cast<char*>(workspace), bytes, -1);
      if (call.d.type == Lt::kFloat32) multiply<float>(call, alpha, a, b, beta, c, d);
      if (call.d.type == Lt::kFloat64) multiply<double>(call, alpha, a, b, beta, c, d);
    });
    return Lt::kSuccess;
  }

  template <class T>
  static void multiply(RecordedMatMul call, const void* alpha, const void* a, const void* b, const void* beta,
                       const void* c, void* d) {
    LtAttributes& attributes = call.operation.attributes;
    const bool transpose_a = attributes[Lt::kTransposeA] != 0;
    const bool transpose_b = attributes[Lt::kTransposeB] != 0;
    const auto read = [](const void* data, std::uint64_t index = 0) { return static_cast<const T*>(data)[index]; };
    for (std::uint64_t batch = 0; batch < call.d.attributes[Lt::kBatchCount]; ++batch) {
      const auto at = [&](LtMatrix& matrix, std::int64_t row, std::int64_t column, bool transposed = false) {
        if (transposed) std::swap(row, column);
        return batch * matrix.attributes[Lt::kBatchStride] + row + column * matrix.leading;
      };
      for (std::int64_t row = 0; row < call.d.rows; ++row) {
        for (std::int64_t column = 0; column < call.d.columns; ++column) {
          T sum = 0;
          for (std::int64_t k = 0; k < (transpose_a ? call.a.rows : call.a.columns); ++k) {
            sum += read(a, at(call.a, row, k, transpose_a)) * read(b, at(call.b, k, column, transpose_b));
          }
          sum *= read(alpha);
          if (read(beta) != 0) sum += read(beta) * read(c, at(call.c, row, column));
          if (attributes[Lt::kEpilogue] == Lt::kEpilogueBias) {
            sum += read(reinterpret_cast<const void*>(attributes[Lt::kBiasPointer]), row);
          }
          static_cast<T*>(d)[at(call.d, row, column)] = sum;
        }
      }
    }
  }

  static inline RecordingCublasLt* self = nullptr;
  CublasLt table_;
};

}  // namespace flyback

// The host that a bundle's plans run in.
#pragma once

#include <flyback/flyback.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/cpu/libraries.h"
#include "runtime/host.h"
#include "standalone/fault_word.h"
#include "standalone/generator.h"
#include "standalone/memory.h"
#include "standalone/model.h"

namespace flyback {

// What a HostValue of a BundleHost points to: an integer, a tensor or bare memory.
struct BundleValue {
  TensorInfo tensor;
  std::optional<std::int64_t> integer;
  int references = 0;        // 0 for a weight, which every thread shares and none counts
  bool is_constant = false;  // it lies in a weight that never changes
  Memory memory;
  BundleValue* base = nullptr;     // for a view: the value that has the memory, unless that is a weight or the caller's
  std::vector<std::int64_t> dims;  // its sizes and then its strides
  BundleValue* next_idle = nullptr;

  [[nodiscard]] BundleValue& owner() { return base != nullptr ? *base : *this; }
  // Whether its memory is the host's, and nothing else refers to that.
  [[nodiscard]] bool is_unshared() {
    return references == 1 && owner().references == 1 && owner().memory.data() != nullptr;
  }

  static BundleValue& of(HostValue value) { return *reinterpret_cast<BundleValue*>(value); }
  HostValue handle() { return reinterpret_cast<HostValue>(this); }
};

// It serves one run at a time, and is kept for the next, so that a steady loop calls no malloc.
class BundleHost final : public Host {
 public:
  // `weights` has a value for each of the bundle's. `faults` may be null.
  BundleHost(const LoadedModel& model, std::span<BundleValue> weights, const FaultWord* faults, Generator& generator);

  // A run lies between these. The GPU's context must be current throughout.
  void begin(const flyback_run_options& options);
  void end() noexcept;

  // A contiguous tensor in memory that is not the host's.
  HostValue borrow(std::byte* data, DType dtype, Dims sizes);
  HostValue contiguous_copy(const TensorInfo& tensor);
  void copy_into(const TensorInfo& to, const TensorInfo& from);

  // Sets the last of a plan's `inputs` to its weights.
  void pass_weights(int plan, std::span<HostValue> inputs);

  // A result for the caller, which takes the value's memory if nothing else refers to that, and is a copy otherwise.
  DLManagedTensorVersioned* hand_over(HostValue value);

  bool read_tensor(HostValue value, TensorInfo& tensor) override;
  std::optional<std::int64_t> read_integer(HostValue value) override;
  std::string type_name(HostValue value) override;
  Allocation allocate(DType dtype, Device device, Dims sizes, Dims strides) override;
  Allocation allocate_bytes(Device device, std::int64_t bytes) override;
  HostValue view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) override;
  HostValue copy(HostValue tensor, Dims strides) override;
  HostValue make_integer(std::int64_t value) override;
  HostValue share(HostValue value) override;
  void release(HostValue value) noexcept override;
  void cpu_matmul(HostValue out, HostValue a, HostValue b, HostValue bias) override;
  void parallel_for(std::int64_t count, std::int64_t grain, RangeFunction* body, void* context) override;
  void* stream() override { return stream_; }
  void* fault_word() override { return faults_ != nullptr ? faults_->on_gpu() : nullptr; }

  // This and the private functions that take operands are in routines.cpp.
  void call(const HostCall& call, std::span<const HostValue> operands, std::span<HostValue> results) override;

 private:
  using Operands = std::span<const HostValue>;
  using Results = std::span<HostValue>;

  // Empty `strides` stand for contiguous ones.
  BundleValue& make_tensor(std::byte* data, DType dtype, Device device, Dims sizes, Dims strides);
  BundleValue& take_value(std::size_t rank = 0);
  [[nodiscard]] Memory take_memory(Device device, std::size_t bytes) const;
  void limit_threads();

  void perform(const Convolution& convolution, Operands operands, Results results);
  void perform(const Branch& branch, Operands operands, Results results);
  void perform(const Loop& loop, Operands operands, Results results);
  void perform(const ReadInteger& read, Operands operands, Results results);
  void perform(const Requirement& requirement, Operands operands, Results results);
  void perform(const ReserveRandom& reserve, Operands operands, Results results);
  void run_sub_plan(int plan, Operands operands, Results results);
  void detach(Results results);
  std::uint64_t read_element(const TensorInfo& tensor);
  bool is_true(HostValue value);

  const LoadedModel& model_;
  std::span<BundleValue> weights_;
  const FaultWord* faults_;
  Generator& generator_;
  std::deque<BundleValue> values_;
  BundleValue* idle_ = nullptr;

  void* stream_ = nullptr;
  flyback_allocator allocator_{};
  int threads_ = 0;
  std::optional<ThreadLimit> thread_limit_;  // set by the first work that could use threads
};

// Values that are released with it.
class HeldValues {
 public:
  explicit HeldValues(Host& host, std::size_t count = 0) : host_(host), values_(count) {}
  HeldValues(const HeldValues&) = delete;
  HeldValues& operator=(const HeldValues&) = delete;
  ~HeldValues() { release(); }

  HostValue& operator[](std::size_t index) { return values_[index]; }
  [[nodiscard]] std::span<HostValue> all() { return values_; }

  void release(std::size_t index) noexcept {
    if (values_[index] != nullptr) host_.release(std::exchange(values_[index], nullptr));
  }
  void release() noexcept {
    for (std::size_t index = 0; index < values_.size(); ++index) release(index);
  }

 private:
  Host& host_;
  std::vector<HostValue> values_;
};

}  // namespace flyback

// A Host on plain memory. Its "GPU" memory is ordinary memory too, so tests can read it.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/executor.h"
#include "runtime/host.h"
#include "support/error.h"

namespace flyback {

using Sizes = std::vector<std::int64_t>;

// A tensor, or else an integer.
struct TestValue {
  std::optional<std::int64_t> integer;
  std::shared_ptr<std::byte> storage;
  std::byte* data = nullptr;
  DType dtype = DType::Other;
  Device device = Device::Cpu;
  Sizes sizes;
  Sizes strides;
  int references = 1;

  // The offset of each element, in row-major order.
  [[nodiscard]] Sizes offsets() const {
    Sizes offsets{0};
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      Sizes longer;
      for (const std::int64_t offset : offsets) {
        for (std::int64_t at = 0; at < sizes[dim]; ++at) longer.push_back(offset + at * strides[dim]);
      }
      offsets = std::move(longer);
    }
    return offsets;
  }

  template <class T = float>
  [[nodiscard]] std::vector<T> elements() const {
    std::vector<T> elements;
    for (const std::int64_t offset : offsets()) elements.push_back(reinterpret_cast<const T*>(data)[offset]);
    return elements;
  }

  template <class T = float>
  void assign(const std::vector<T>& elements) {
    std::size_t next = 0;
    for (const std::int64_t offset : offsets()) reinterpret_cast<T*>(data)[offset] = elements.at(next++);
  }
};

inline TestValue& get(HostValue value) { return *reinterpret_cast<TestValue*>(value); }

class TestHost : public Host {
 public:
  using Callee = std::function<std::vector<HostValue>(std::span<const HostValue> operands)>;

  std::vector<Callee> callees;
  void* current_stream = nullptr;
  std::int64_t memory_limit = std::int64_t{1} << 32;  // of one allocation

  std::vector<std::string> events;  // "allocate 64", "free 64", "view", "copy", "call <op>", "matmul", "parallel_for"
  int live_values = 0;
  std::int64_t live_bytes = 0;
  std::int64_t peak_bytes = 0;
  // Freed memory is filled with NaN and goes to the next allocation of its size, as a caching allocator's would.
  bool recycles = false;

  // A tensor whose first element lies `offset` elements past an aligned address.
  HostValue tensor(DType dtype, Device device, Sizes sizes, Sizes strides, std::int64_t offset = 0) {
    std::int64_t span = offset + 1;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) span += (sizes[dim] - 1) * strides[dim];
    const std::int64_t bytes = std::ranges::count(sizes, 0) != 0 ? 0 : span * bytes_of(dtype);
    if (bytes > memory_limit) throw std::bad_alloc();
    events.push_back(concat("allocate ", bytes));
    void* memory = nullptr;
    if (const auto idle = idle_memory_.lower_bound({bytes, nullptr});
        idle != idle_memory_.end() && idle->first == bytes) {
      memory = idle_memory_.extract(idle).value().second;
    } else if (bytes > 0 && posix_memalign(&memory, 256, bytes) != 0) {
      throw std::bad_alloc();
    }
    peak_bytes = std::max(peak_bytes, live_bytes += bytes);
    const std::shared_ptr<std::byte> storage(static_cast<std::byte*>(memory), [this, bytes](std::byte* data) {
      events.push_back(concat("free ", bytes));
      live_bytes -= bytes;
      if (!recycles || bytes == 0) return std::free(data);
      idle_memory_.emplace(bytes, std::memset(data, -1, bytes));
    });
    std::byte* data = bytes > 0 ? storage.get() + offset * bytes_of(dtype) : nullptr;
    return own({std::nullopt, storage, data, dtype, device, std::move(sizes), std::move(strides)});
  }

  // A float32 tensor with `elements` in row-major order.
  HostValue floats(Sizes sizes, Sizes strides, const std::vector<float>& elements, Device device = Device::Cpu,
                   std::int64_t offset = 0) {
    HostValue value = tensor(DType::Float32, device, std::move(sizes), std::move(strides), offset);
    get(value).assign(elements);
    return value;
  }

  // Runs a plan whose guards should hold. The outputs are kept until release_outputs(), or until the host dies.
  std::vector<HostValue> run(const Executor& executor, std::vector<HostValue> inputs) {
    std::vector<HostValue> outputs(executor.plan().outputs.size());
    if (!executor.run(*this, inputs, outputs)) {
      for (HostValue input : inputs) release(input);
      throw Error("a guard failed");
    }
    std::ranges::copy_if(outputs, std::back_inserter(outputs_), [](HostValue value) { return value != nullptr; });
    return outputs;
  }

  void release_outputs() {
    for (HostValue output : std::exchange(outputs_, {})) TestHost::release(output);
  }

  ~TestHost() override {
    release_outputs();
    for (const auto& [bytes, memory] : idle_memory_) std::free(memory);
  }

  bool read_tensor(HostValue value, TensorInfo& tensor) override {
    const TestValue& held = get(value);
    tensor = {held.data, held.dtype, held.device, held.sizes, held.strides};
    return !held.integer;
  }
  std::optional<std::int64_t> read_integer(HostValue value) override { return get(value).integer; }
  std::string type_name(HostValue value) override { return get(value).integer ? "an integer" : "a tensor"; }

  Allocation allocate(DType dtype, Device device, Dims sizes, Dims strides) override {
    HostValue value = tensor(dtype, device, to_sizes(sizes), to_sizes(strides));
    return {value, get(value).data};
  }
  Allocation allocate_bytes(Device device, std::int64_t bytes) override {
    return allocate(DType::UInt8, device, Sizes{bytes}, Sizes{1});
  }

  HostValue view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) override {
    events.emplace_back("view");
    const TestValue& from = get(base);
    return own({std::nullopt, from.storage, from.data + offset * bytes_of(from.dtype), from.dtype, from.device,
                to_sizes(sizes), to_sizes(strides)});
  }

  HostValue copy(HostValue source, Dims strides) override {
    events.emplace_back("copy");
    const TestValue& from = get(source);
    HostValue value = tensor(from.dtype, from.device, from.sizes, to_sizes(strides));
    const Sizes reads = from.offsets();
    const Sizes writes = get(value).offsets();
    const int bytes = bytes_of(from.dtype);
    for (std::size_t at = 0; at < reads.size(); ++at) {
      std::memcpy(get(value).data + writes[at] * bytes, from.data + reads[at] * bytes, bytes);
    }
    return value;
  }

  HostValue make_integer(std::int64_t integer) override {
    TestValue value;
    value.integer = integer;
    return own(value);
  }

  HostValue share(HostValue value) override {
    ++get(value).references;
    return value;
  }

  void release(HostValue value) noexcept override {
    if (--get(value).references > 0) return;
    --live_values;
    delete &get(value);
  }

  void call(const HostCall& call, std::span<const HostValue> operands, std::span<HostValue> results) override {
    events.push_back("call " + call.op);
    const std::vector<HostValue> made = callees.at(call.callee)(operands);
    FLYBACK_ASSERT(made.size() == results.size(), call.op, " returned ", made.size(), " values");
    std::ranges::copy(made, results.begin());
  }

  void cpu_matmul(HostValue out, HostValue a, HostValue b, HostValue bias) override {
    events.emplace_back("matmul");
    if (get(out).dtype == DType::Float64) return multiply<double>(out, a, b, bias);
    FLYBACK_ASSERT(get(out).dtype == DType::Float32, "the test host cannot multiply ", get(out).dtype);
    multiply<float>(out, a, b, bias);
  }

  // Two threads take half each.
  void parallel_for(std::int64_t count, std::int64_t /*grain*/, RangeFunction* body, void* context) override {
    events.emplace_back("parallel_for");
    const std::jthread other(body, count / 2, count, context);
    body(0, count / 2, context);
  }

  void* stream() override { return current_stream; }

 private:
  static Sizes to_sizes(Dims dims) { return {dims.begin(), dims.end()}; }

  HostValue own(const TestValue& value) {
    ++live_values;
    return reinterpret_cast<HostValue>(new TestValue(value));
  }

  template <class T>
  static void multiply(HostValue out, HostValue a, HostValue b, HostValue bias) {
    const std::vector<T> left = get(a).elements<T>();
    const std::vector<T> right = get(b).elements<T>();
    const std::size_t rows = get(a).sizes.rbegin()[1];
    const std::size_t depth = get(a).sizes.back();
    const std::size_t columns = get(b).sizes.back();
    const std::vector<T> addend = bias != nullptr ? get(bias).elements<T>() : std::vector<T>(columns);
    std::vector<T> product;
    for (std::size_t row = 0; row < left.size() / depth; ++row) {
      for (std::size_t column = 0; column < columns; ++column) {
        T& sum = product.emplace_back(addend[column]);
        for (std::size_t at = 0; at < depth; ++at) {
          sum += left[row * depth + at] * right[(row / rows * depth + at) * columns + column];
        }
      }
    }
    get(out).assign(product);
  }

  std::vector<HostValue> outputs_;
  std::set<std::pair<std::int64_t, void*>> idle_memory_;  // by size
};

}  // namespace flyback

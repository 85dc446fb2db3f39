// Writes small bundles by hand. Their kernels call back into the test, so they run on the recording driver too.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <flyback/flyback.hpp>
#include <optional>
#include <string>
#include <vector>

#include "bundle/file.h"
#include "fakes/recording_driver.h"
#include "runtime/plan_builder.h"
#include "support/files.h"
#include "toolchain/build.h"

namespace flyback {

using Floats = std::vector<float>;
using Sizes = std::vector<std::int64_t>;

inline constexpr DLDevice kCpu{kDLCPU, 0};
inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};

inline auto fails(flyback_status status, const std::string& text) {
  return testing::Throws<RuntimeError>(
      testing::AllOf(testing::Property(&RuntimeError::status, status),
                     testing::Property(&RuntimeError::what, testing::HasSubstr(text))));
}

// `sizes` must outlive it.
inline DLTensor tensor_at(void* data, Sizes& sizes, DLDataType dtype = kFloat32, DLDevice device = kCpu) {
  return {data, device, static_cast<std::int32_t>(sizes.size()), dtype, sizes.data(), nullptr, 0};
}

inline DLTensor integer_at(std::int64_t& value) { return {&value, kCpu, 0, {kDLInt, 64, 1}, nullptr, nullptr, 0}; }

inline Floats floats_of(const Tensor& tensor) {
  const Tensor copy = copy_to(tensor.view(), kCpu);
  std::int64_t count = 1;
  for (const std::int64_t size : copy.shape()) count *= size;
  return {copy.data<float>(), copy.data<float>() + count};
}

class BundleFixture : public testing::Test {
 protected:
  explicit BundleFixture(Device device) : device_(device) {
    bundle.variants.emplace_back();
    if (device == Device::Cpu) return;
    variant().target.compute_capability = 90;
    variant().strided_copy = {"strided_copy", Device::Cuda, {}, 256, "a copying cubin"};
    driver.emplace().on_launch = [](const RecordedLaunch& launch, void** arguments) {
      if (launch.kernel == "strided_copy") return copy_strided(arguments[0]);
      // As a GPU kernel does, it reports a bad index through its last argument.
      if (argument<CpuEntry*>(arguments, 0)(arguments + 1, 0, launch.blocks, nullptr) != 0) {
        *argument<std::int32_t*>(arguments, 5) = 1;
      }
    };
  }

  Variant& variant() { return bundle.variants.back(); }
  [[nodiscard]] DLDevice dl_device() const { return {device_ == Device::Cuda ? kDLCUDA : kDLCPU, 0}; }
  [[nodiscard]] PlanBuilder builder() const { return {{}, device_}; }

  // out = a + b * scale, for `count` elements. A negative element of `b` stands for a bad index.
  void add(PlanBuilder& plan, const TensorRef& out, const TensorRef& a, const TensorRef& b, const Expr& count,
           const Expr& scale = 1, Assumptions of_scale = {}) const {
    CpuEntry* kernel = [](void* const* arguments, std::int64_t begin, std::int64_t end, void*) {
      for (std::int64_t at = begin; at < end; ++at) {
        const float addend = argument<float*>(arguments, 2)[at];
        if (addend < 0) return static_cast<int>(CpuStatus::IndexOutOfRange);
        argument<float*>(arguments, 0)[at] =
            argument<float*>(arguments, 1)[at] + addend * static_cast<float>(argument<std::int64_t>(arguments, 3));
      }
      return 0;
    };
    std::vector arguments{size_of(reinterpret_cast<std::intptr_t>(kernel)), pointer_to(out, {}, true), pointer_to(a),
                          pointer_to(b), size_of(scale, of_scale)};
    if (device_ == Device::Cuda) arguments.push_back(size_of(0, {}, Parameter::Kind::Faults));
    plan.launch(arguments, count, device_ == Device::Cuda ? "a cubin" : cpu_binary()).grain = 64;
  }

  int add_weight(const Floats& values, bool is_state = false) {
    contents_.push_back(values);
    const int index = static_cast<int>(bundle.storages.size());
    bundle.storages.push_back({4 * std::ssize(values), is_state});
    bundle.weights.push_back({"weight", DType::Float32, {std::ssize(values)}, {1}, index, 0});
    return index;
  }

  int add_plan(PlanBuilder& plan, std::vector<Operand> outputs, std::vector<int> weights = {}) {
    variant().plans.push_back({*plan.finish(std::move(outputs)), std::move(weights)});
    return static_cast<int>(variant().plans.size()) - 1;
  }

  void add_entry(PlanBuilder& plan, const std::vector<std::string>& inputs, const std::vector<Operand>& outputs,
                 std::vector<int> weights = {}) {
    bundle.inputs = plan.plan.input_names = inputs;
    bundle.outputs.clear();
    while (bundle.outputs.size() < outputs.size()) bundle.outputs.push_back(concat("output", bundle.outputs.size()));
    variant().entries.push_back(add_plan(plan, outputs, std::move(weights)));
  }

  // x + 2 * x for x of [rows, 2], by way of an intermediate.
  void add_tripling_entry() {
    PlanBuilder b = builder();
    const Expr rows = Expr::symbol(b.plan.symbol_count++, {0, 1 << 20}, 4);
    const TensorRef x = b.input({rows, 2});
    const TensorRef twice = b.allocate({rows, 2});
    add(b, twice, x, x, rows * 2);
    const TensorRef out = b.allocate({rows, 2});
    add(b, out, twice, x, rows * 2);
    b.release(twice);
    add_entry(b, {"x"}, {out});
  }

  // Adds x of [2] to a total that starts as {10, 20}, once a Requirement has found `allowed` to be at least 0.
  void add_totalling_entry() {
    PlanBuilder b = builder();
    const TensorRef x = b.input({2});
    const Expr allowed = Expr::symbol(b.plan.symbol_count++, {}, 1);
    b.plan.inputs.push_back({Binding::Kind::Integer, -1, allowed});
    const TensorRef total = b.input({2});
    b.call(0, {allowed, allowed}, {}).routine = Requirement{"expected no debt, but got {}"};
    add(b, total, total, x, 2);
    add_entry(b, {"x", "allowed"}, {total}, {add_weight({10, 20}, true)});
  }

  Model load(const char* device = nullptr) {
    std::vector<Bytes> contents;
    for (const Floats& values : contents_) contents.push_back(std::as_bytes(std::span(values)));
    write_bundle(path(), bundle, contents);
    return Model(path(), {0, device, 1});
  }

  [[nodiscard]] std::string path() const { return folder_.path() / "model.flyback"; }

  // On the model's device.
  [[nodiscard]] Tensor tensor(Sizes sizes, Floats values) const {
    return copy_to(tensor_at(values.data(), sizes), dl_device());
  }

  std::optional<RecordingDriver> driver;
  Bundle bundle;

 private:
  template <class T>
  static T argument(void* const* arguments, int index) {
    T value;
    std::memcpy(static_cast<void*>(&value), arguments[index], sizeof(std::int64_t));
    return value;
  }

  static const std::string& cpu_binary() {
    constexpr const char* kSource = R"(
using Entry = int(void* const*, long, long, void*);
extern "C" __attribute__((visibility("default"))) int k(void* const* arguments, long begin, long end, void* scratch) {
  return (*static_cast<Entry**>(arguments[0]))(arguments + 1, begin, end, scratch);
})";
    static const std::string kBinary = build_kernels({{Device::Cpu, "k", kSource, {}}}, Target()).at(0).binary;
    return kBinary;
  }

  // What strided_copy.cuh does.
  static void copy_strided(const void* argument) {
    struct {
      char* to;
      const char* from;
      std::int64_t elements, sizes[16], to_strides[16], from_strides[16];
      std::int32_t rank, element_bytes;
    } copy;
    std::memcpy(&copy, argument, sizeof(copy));
    for (std::int64_t at = 0; at < copy.elements; ++at) {
      std::int64_t to = 0;
      std::int64_t from = 0;
      for (std::int64_t rest = at, dim = copy.rank - 1; dim >= 0; rest /= copy.sizes[dim--]) {
        to += rest % copy.sizes[dim] * copy.to_strides[dim];
        from += rest % copy.sizes[dim] * copy.from_strides[dim];
      }
      std::memcpy(copy.to + to * copy.element_bytes, copy.from + from * copy.element_bytes, copy.element_bytes);
    }
  }

  Device device_;
  TemporaryFolder folder_;
  std::vector<Floats> contents_;
};

}  // namespace flyback

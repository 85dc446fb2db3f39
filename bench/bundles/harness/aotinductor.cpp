// An AOTInductor package, through its C++ loader.

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "runner.h"

namespace flyback::bench {
namespace {

at::ScalarType scalar_type(const std::string& name) {
  if (name == "int64") return at::kLong;
  return name == "bfloat16" ? at::kBFloat16 : at::kFloat;
}

class PackageRunner : public Runner {
 public:
  PackageRunner(const std::string& path, bool is_gpu)
      : device_(is_gpu ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU)), loader_(path) {}

  void bind(std::span<Input> inputs) override {
    inputs_.clear();
    for (const Input& input : inputs) {
      const auto options = at::TensorOptions(scalar_type(input.dtype)).device(device_);
      inputs_.push_back(at::for_blob(input.data, input.sizes).options(options).target_device(device_).make_tensor());
    }
  }

  void run() override {
    outputs_.clear();
    outputs_ = loader_.run(inputs_);
  }

  std::span<const std::byte> output() override {
    at::Tensor& tensor = outputs_.at(0);
    tensor = tensor.contiguous();
    return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
  }

 private:
  c10::InferenceMode inference_;
  at::Device device_;
  torch::inductor::AOTIModelPackageLoader loader_;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> outputs_;
};

}  // namespace

std::unique_ptr<Runner> load(const std::string& path, Device& device) {
  return std::make_unique<PackageRunner>(path, device.is_gpu());
}

}  // namespace flyback::bench

// A bundle, through the C API.

#include <flyback/flyback.h>

#include <algorithm>

#include "runner.h"

namespace flyback::bench {
namespace {

void check(flyback_status status) {
  if (status != FLYBACK_OK) throw std::runtime_error(flyback_last_error());
}

DLDataType dlpack_type(const std::string& name) {
  if (name == "int64") return {kDLInt, 64, 1};
  return name == "bfloat16" ? DLDataType{kDLBfloat, 16, 1} : DLDataType{kDLFloat, 32, 1};
}

struct Usage {
  std::size_t held = 0;
  std::size_t most = 0;
};

void* allocate_counted(void* context, std::size_t bytes, void* /*stream*/) {
  auto& usage = *static_cast<Usage*>(context);
  usage.held += bytes;
  usage.most = std::max(usage.most, usage.held);
  return Device::aligned(bytes);
}

void release_counted(void* context, void* memory, std::size_t bytes, void* /*stream*/) {
  static_cast<Usage*>(context)->held -= bytes;
  std::free(memory);
}

class BundleRunner : public Runner {
 public:
  BundleRunner(const std::string& path, bool is_gpu) {
    const flyback_load_options options{sizeof options, is_gpu ? "cuda" : "cpu", 0};
    check(flyback_load(path.c_str(), &options, &model_));
    check(flyback_instance_create(model_, &instance_));
  }

  ~BundleRunner() override {
    free_output();
    flyback_instance_free(instance_);
    flyback_model_free(model_);
  }

  void bind(std::span<Input> inputs) override {
    inputs_.clear();
    for (Input& input : inputs) {
      inputs_.push_back({input.data, flyback_model_device(model_), static_cast<std::int32_t>(input.sizes.size()),
                         dlpack_type(input.dtype), input.sizes.data(), nullptr, 0});
    }
  }

  void run() override { run_with(nullptr); }

  std::span<const std::byte> output() override {
    const DLTensor& tensor = output_->dl_tensor;
    std::size_t bytes = tensor.dtype.bits / 8;
    for (const std::int64_t size : std::span(tensor.shape, tensor.ndim)) bytes *= size;
    return {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset, bytes};
  }

  // On the CPU only.
  std::size_t planned_bytes() override {
    const flyback_allocator allocator{&usage_, allocate_counted, release_counted};
    const flyback_run_options options{sizeof options, nullptr, &allocator, 0};
    run_with(&options);
    free_output();
    return usage_.most;
  }

 private:
  void run_with(const flyback_run_options* options) {
    free_output();
    check(flyback_run(instance_, inputs_.data(), inputs_.size(), &output_, 1, options));
  }

  void free_output() {
    if (output_) output_->deleter(output_);
    output_ = nullptr;
  }

  flyback_model* model_ = nullptr;
  flyback_instance* instance_ = nullptr;
  std::vector<DLTensor> inputs_;
  DLManagedTensorVersioned* output_ = nullptr;
  Usage usage_;
};

}  // namespace

std::unique_ptr<Runner> load(const std::string& path, Device& device) {
  return std::make_unique<BundleRunner>(path, device.is_gpu());
}

}  // namespace flyback::bench

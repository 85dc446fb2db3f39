// relu(x + y) on float32 vectors with nothing around it: no checks, and an output that is allocated once.

#include <algorithm>

#include "runner.h"

namespace flyback::bench {
namespace {

constexpr unsigned kBlockThreads = 256;
constexpr const char* kPtx = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry add_relu(.param .u64 x_data, .param .u64 y_data, .param .u64 out_data, .param .u32 length) {
  .reg .pred past;
  .reg .u32 block, width, index, count;
  .reg .u64 offset, x, y, out;
  .reg .f32 a, b;
  mov.u32 block, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 index, %tid.x;
  mad.lo.u32 index, block, width, index;
  ld.param.u32 count, [length];
  setp.ge.u32 past, index, count;
  @past ret;
  ld.param.u64 x, [x_data];
  ld.param.u64 y, [y_data];
  ld.param.u64 out, [out_data];
  mul.wide.u32 offset, index, 4;
  add.u64 x, x, offset;
  add.u64 y, y, offset;
  add.u64 out, out, offset;
  ld.f32 a, [x];
  ld.f32 b, [y];
  add.f32 a, a, b;
  max.f32 a, a, 0f00000000;
  st.f32 [out], a;
  ret;
}
)";

[[gnu::noinline]] void add_relu(const float* x, const float* y, float* __restrict out, unsigned count) {
  for (unsigned i = 0; i < count; ++i) out[i] = std::max(x[i] + y[i], 0.0F);
}

class BareRunner : public Runner {
 public:
  explicit BareRunner(Device& device) : device_(device) {
    if (!device.is_gpu()) return;
    void* module = nullptr;
    DriverCall<void**, const void*>("cuModuleLoadData")(&module, kPtx);
    DriverCall<void**, void*, const char*>("cuModuleGetFunction")(&kernel_, module, "add_relu");
  }

  void bind(std::span<Input> inputs) override {
    x_ = static_cast<const float*>(inputs[0].data);
    y_ = static_cast<const float*>(inputs[1].data);
    count_ = inputs[0].sizes.at(0);
    out_ = static_cast<float*>(device_.allocate(count_ * sizeof(float)));
  }

  void run() override {
    if (!kernel_) return add_relu(x_, y_, out_, count_);
    using U = unsigned;
    static const DriverCall<void*, U, U, U, U, U, U, U, void*, void**, void**> launch("cuLaunchKernel");
    void* arguments[] = {static_cast<void*>(&x_), static_cast<void*>(&y_), static_cast<void*>(&out_), &count_};
    launch(kernel_, (count_ + kBlockThreads - 1) / kBlockThreads, 1, 1, kBlockThreads, 1, 1, 0, nullptr, arguments,
           nullptr);
  }

  std::span<const std::byte> output() override { return std::as_bytes(std::span(out_, count_)); }

 private:
  Device& device_;
  void* kernel_ = nullptr;
  const float* x_ = nullptr;
  const float* y_ = nullptr;
  float* out_ = nullptr;
  unsigned count_ = 0;
};

}  // namespace

std::unique_ptr<Runner> load(const std::string& /*path*/, Device& device) {
  return std::make_unique<BareRunner>(device);
}

}  // namespace flyback::bench

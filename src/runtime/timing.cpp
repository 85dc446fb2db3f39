#include "runtime/timing.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <memory>
#include <mutex>
#include <new>

#include "plan/float_bits.h"
#include "runtime/cpu/launch.h"
#include "runtime/cpu/loader.h"
#include "runtime/cuda/gpu.h"
#include "support/error.h"

namespace flyback {
namespace {

using Samples = std::vector<std::vector<double>>;
using Memory = std::unique_ptr<void, std::function<void(void*)>>;

constexpr int kRounds = 9;
constexpr int kFewestRounds = 4;
constexpr double kLongContestSeconds = 1;

constexpr double kShortestCpuSampleSeconds = 5e-4;
constexpr int kLaunchesInGpuSample = 4;
// A copy of this much keeps a GPU busy while the host queues a sample, so the launches' own cost is not timed.
constexpr std::size_t kDelayBytes = 64 << 20;
constexpr int kDelayCopies = 2;
constexpr std::size_t kPatternBytes = 1 << 16;

std::uint64_t one_as(DType dtype) { return is_float(dtype) ? argument_bits(1, dtype) : 1; }

// Rounded up to whole patterns.
std::size_t bytes_for(const Buffer& buffer) {
  return (span_of(buffer.layout).constant() * bytes_of(buffer.dtype) / kPatternBytes + 1) * kPatternBytes;
}

std::vector<std::byte> pattern_of_ones(DType dtype) {
  std::vector<std::byte> pattern(kPatternBytes);
  const std::uint64_t one = one_as(dtype);
  for (std::size_t at = 0; at < kPatternBytes; at += bytes_of(dtype)) std::memcpy(&pattern[at], &one, bytes_of(dtype));
  return pattern;
}

class Arguments {
 public:
  Arguments(const Plan& trial, const Launch& launch, const std::vector<Memory>& buffers) {
    const Specialisation& parameters = trial.kernels[launch.kernel].parameters;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const Parameter& parameter = parameters[index];
      const std::int64_t value = launch.arguments[index].value.constant();
      if (parameter.passed_bytes() == 0) continue;
      if (parameter.kind == Parameter::Kind::Size) {
        words_.push_back(value);
      } else if (parameter.kind == Parameter::Kind::Scalar) {
        words_.push_back(one_as(parameter.dtype));
      } else if (parameter.kind == Parameter::Kind::Pointer) {
        const int buffer = launch.arguments[index].buffer;
        if (trial.buffers[buffer].dtype != parameter.dtype) throw Error("it reads a tensor as another type");
        words_.push_back(reinterpret_cast<std::uintptr_t>(buffers[buffer].get()) + value * bytes_of(parameter.dtype));
      } else {
        throw Error("only a run finds its arguments");
      }
    }
    for (std::uint64_t& word : words_) addresses_.push_back(&word);
  }
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  void** get() { return addresses_.data(); }

 private:
  std::vector<std::uint64_t> words_;
  std::vector<void*> addresses_;
};

// The launches take turns, so that a change in the machine's load or clock falls on all alike. A first round is not
// kept: it loads the code and touches the pages.
Samples take_samples(const Plan& trial, const std::function<double(const Launch&)>& sample) {
  Samples samples(trial.steps.size());
  for (const Step& step : trial.steps) sample(std::get<Launch>(step));
  double spent = 0;
  for (int round = 0; round < kRounds && (round < kFewestRounds || spent < kLongContestSeconds); ++round) {
    for (std::size_t turn = 0; turn < samples.size(); ++turn) {
      const std::size_t step = (turn + round) % samples.size();
      spent += samples[step].emplace_back(sample(std::get<Launch>(trial.steps[step])));
    }
  }
  return samples;
}

Samples time_on_cpu(const Plan& trial, Host& host) {
  // Linux would grant more than it has, and then kill the process.
  std::size_t room = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 4;
  std::vector<Memory> buffers;
  for (const Buffer& buffer : trial.buffers) {
    const std::size_t bytes = bytes_for(buffer);
    buffers.emplace_back(bytes <= room ? std::aligned_alloc(64, bytes) : nullptr, [](void* held) { std::free(held); });
    auto* memory = static_cast<std::byte*>(buffers.back().get());
    if (memory == nullptr) throw std::bad_alloc();
    room -= bytes;
    const std::vector<std::byte> pattern = pattern_of_ones(buffer.dtype);
    for (std::size_t at = 0; at < bytes; at += kPatternBytes) std::memcpy(memory + at, pattern.data(), kPatternBytes);
  }
  return take_samples(trial, [&](const Launch& launch) {
    CpuEntry* entry = load_cpu_kernel(trial.kernels[launch.kernel]);
    Arguments arguments(trial, launch, buffers);
    const CpuWork work{launch.work.constant(), launch.grain.constant(), launch.scratch_bytes.constant()};
    const auto start = std::chrono::steady_clock::now();
    for (int runs = 1;; ++runs) {
      launch_on_cpu(host, entry, arguments.get(), work);
      const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (seconds >= kShortestCpuSampleSeconds) return seconds / runs;
    }
  });
}

class GpuTrial {
 public:
  GpuTrial(const Plan& trial, Gpu& gpu, void* stream)
      : trial_(trial), gpu_(gpu), driver_(gpu.driver()), stream_(stream) {
    for (const KernelCode& code : trial.kernels) kernels_.push_back(gpu.load(code));
    for (const Buffer& buffer : trial.buffers) {
      buffers_.push_back(buffer.device == Device::Cuda ? allocate_ones(buffer) : nullptr);
    }
  }

  double sample(const Launch& launch) {
    Arguments arguments(trial_, launch, buffers_);
    const Grid grid{launch.work.constant(), launch.grid_y.constant(), launch.grid_z.constant()};
    if (std::ranges::min(grid) <= 0) throw Error("it has no work");
    const auto run = [&] { gpu_.launch(kernels_[launch.kernel], grid, arguments.get(), stream_); };
    for (int copy = 0; copy < kDelayCopies; ++copy) {
      check(driver_.copy_on_device(static_cast<std::byte*>(delay_.get()) + kDelayBytes, delay_.get(), kDelayBytes,
                                   stream_));
    }
    run();  // brings back into the cache what the copies pushed out
    check(driver_.record_timing_event(start_.get(), stream_));
    for (int count = 0; count < kLaunchesInGpuSample; ++count) run();
    check(driver_.record_timing_event(end_.get(), stream_));
    check(driver_.wait_for_stream(stream_));
    float milliseconds = 0;
    check(driver_.time_between_events(&milliseconds, start_.get(), end_.get()));
    return milliseconds * 1e-3 / kLaunchesInGpuSample;
  }

 private:
  void check(CudaDriver::Result result) const { driver_.check(result, "time a kernel"); }

  [[nodiscard]] Memory allocate(std::size_t bytes) const {
    void* memory = nullptr;
    if (driver_.allocate(&memory, bytes) != CudaDriver::kSuccess) throw std::bad_alloc();
    return {memory, [this](void* held) {
              driver_.wait_for_stream(stream_);
              driver_.free(held);
            }};
  }

  [[nodiscard]] Memory allocate_ones(const Buffer& buffer) const {
    const std::size_t bytes = bytes_for(buffer);
    Memory memory = allocate(bytes);
    const std::vector<std::byte> pattern = pattern_of_ones(buffer.dtype);
    check(driver_.copy_to_device(memory.get(), pattern.data(), kPatternBytes, stream_));
    for (std::size_t filled = kPatternBytes; filled < bytes; filled *= 2) {
      check(driver_.copy_on_device(static_cast<std::byte*>(memory.get()) + filled, memory.get(),
                                   std::min(filled, bytes - filled), stream_));
    }
    check(driver_.wait_for_stream(stream_));
    return memory;
  }

  [[nodiscard]] Memory make_event() const {
    void* event = nullptr;
    check(driver_.create_timing_event(&event, 0));
    return {event, [this](void* held) { driver_.destroy_timing_event(held); }};
  }

  const Plan& trial_;
  Gpu& gpu_;
  const CudaDriver& driver_;
  void* stream_;
  Memory start_ = make_event();
  Memory end_ = make_event();
  Memory delay_ = allocate(2 * kDelayBytes);
  std::vector<GpuKernel> kernels_;
  std::vector<Memory> buffers_;
};

Samples time_on_gpu(const Plan& trial, Host& host, int cuda_device) {
  void* stream = host.stream();
  const std::shared_ptr<Gpu> gpu = Gpu::open(cuda_device);
  const ContextScope context(*gpu);
  const SetUpScope set_up(gpu->driver());  // for the sake of other threads' captures
  int capturing = 0;
  if (gpu->driver().get_capture_status(stream, &capturing) != CudaDriver::kSuccess || capturing != 0) {
    throw Error("the stream is being captured");
  }
  GpuTrial on_gpu(trial, *gpu, stream);
  return take_samples(trial, [&](const Launch& launch) { return on_gpu.sample(launch); });
}

}  // namespace

Samples time_launches(const Plan& trial, Host& host, int cuda_device) {
  static std::mutex one_at_a_time;  // two trials would slow each other
  const std::scoped_lock lock(one_at_a_time);
  try {
    return trial.kernels.at(0).device == Device::Cuda ? time_on_gpu(trial, host, cuda_device)
                                                      : time_on_cpu(trial, host);
  } catch (const std::bad_alloc&) {
    throw Error("there is no memory to time it in");
  }
}

std::string device_name(Device device, int cuda_device) {
  if (device == Device::Cuda) {
    const std::shared_ptr<Gpu> gpu = Gpu::open(cuda_device);
    const CudaDriver& driver = gpu->driver();
    CudaDriver::DeviceId id = 0;
    std::array<char, 256> name{};
    driver.check(driver.get_device(&id, cuda_device), "find the GPU");
    driver.check(driver.get_device_name(name.data(), name.size() - 1, id), "name the GPU");
    return concat(name.data(), ", ", gpu->multiprocessors(), " multiprocessors");
  }
  std::ifstream processors("/proc/cpuinfo");
  std::string name = to_string(host_isa());
  for (std::string line; std::getline(processors, line) && !line.empty();) {
    if (line.starts_with("model") || line.starts_with("cpu family") || line.starts_with("CPU part")) name += line;
  }
  return name;
}

}  // namespace flyback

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
#include "runtime/cuda/gpu.h"
#include "runtime/gpu_steps.h"
#include "support/error.h"

namespace flyback {
namespace {

using Memory = std::unique_ptr<void, std::function<void(void*)>>;

constexpr int kRounds = 9;
constexpr int kFewestRounds = 4;
constexpr double kLongContestSeconds = 1;

constexpr double kShortestCpuSampleSeconds = 5e-4;
constexpr int kLaunchesInGpuSample = 4;
// A copy of this much keeps a GPU busy while the host queues a sample, so the launches' own cost is not timed.
constexpr std::size_t kDelayBytes = 64 << 20;
constexpr std::size_t kDelayCopiesForEachStep = 2;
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

Memory allocate_ones_on_cpu(const Buffer& buffer) {
  const std::size_t bytes = bytes_for(buffer);
  Memory memory(std::aligned_alloc(64, bytes), [](void* held) { std::free(held); });
  if (!memory) throw std::bad_alloc();
  const std::vector<std::byte> pattern = pattern_of_ones(buffer.dtype);
  for (std::size_t at = 0; at < bytes; at += kPatternBytes) {
    std::memcpy(static_cast<std::byte*>(memory.get()) + at, pattern.data(), kPatternBytes);
  }
  return memory;
}

// A trial made ready as a plan is, so that its steps run as they will there.
class Rivals {
 public:
  Rivals(const Trial& trial, int cuda_device, const std::function<Memory(const Buffer&)>& allocate)
      : program(as_plan(trial), cuda_device), values(program) {
    for (std::size_t k = 0; k < trial.buffers.size(); ++k) {
      values.buffers[k].data = static_cast<std::byte*>(memory_.emplace_back(allocate(trial.buffers[k])).get());
    }
    starts_.push_back(trial.buffers.size());
    for (const std::vector<Step>& rival : trial.rivals) starts_.push_back(starts_.back() + rival.size());
  }

  // `sample` times the steps from its first argument up to its second. The rivals take turns, so that a change in the
  // machine's load or clock falls on all alike. A first round is not kept: it loads the code and touches the pages.
  Samples take_samples(const std::function<double(std::size_t, std::size_t)>& sample) const {
    Samples samples(starts_.size() - 1);
    for (std::size_t rival = 0; rival < samples.size(); ++rival) sample(starts_[rival], starts_[rival + 1]);
    double spent = 0;
    for (int round = 0; round < kRounds && (round < kFewestRounds || spent < kLongContestSeconds); ++round) {
      for (std::size_t turn = 0; turn < samples.size(); ++turn) {
        const std::size_t rival = (turn + round) % samples.size();
        spent += samples[rival].emplace_back(sample(starts_[rival], starts_[rival + 1]));
      }
    }
    return samples;
  }

  PreparedPlan program;
  RunValues values;

 private:
  // Its allocations only declare the buffers, and never run.
  static std::shared_ptr<const Plan> as_plan(const Trial& trial) {
    auto plan = std::make_shared<Plan>();
    plan->buffers = trial.buffers;
    plan->kernels = trial.kernels;
    for (int buffer = 0; buffer < std::ssize(trial.buffers); ++buffer) plan->steps.emplace_back(Allocate{buffer});
    for (const std::vector<Step>& rival : trial.rivals)
      plan->steps.insert(plan->steps.end(), rival.begin(), rival.end());
    return plan;
  }

  std::vector<Memory> memory_;
  std::vector<std::size_t> starts_;  // by rival, and then the end
};

Samples time_on_cpu(const Trial& trial, Host& host) {
  // Linux would grant more than it has, and then kill the process.
  std::size_t room = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 4;
  Rivals rivals(trial, -1, [&](const Buffer& buffer) {
    if (bytes_for(buffer) > room) throw std::bad_alloc();
    room -= bytes_for(buffer);
    return allocate_ones_on_cpu(buffer);
  });
  const SizeValues& sizes = rivals.values.sizes;
  return rivals.take_samples([&](std::size_t begin, std::size_t end) {
    const auto start = std::chrono::steady_clock::now();
    for (int runs = 1;; ++runs) {
      for (std::size_t step = begin; step < end; ++step) {
        const auto& launch = std::get<CpuLaunch>(rivals.program.steps[step]);
        launch_on_cpu(host, launch.entry, rivals.values.pack(launch.arguments, host),
                      {sizes[launch.work], sizes[launch.grain], sizes[launch.scratch_bytes]});
      }
      const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (seconds >= kShortestCpuSampleSeconds) return seconds / runs;
    }
  });
}

class GpuTrial {
 public:
  GpuTrial(const Trial& trial, int cuda_device, const CudaDriver& driver, Host& host, void* stream)
      : driver_(driver),
        stream_(stream),
        rivals_(trial, cuda_device,
                [&](const Buffer& buffer) {
                  return buffer.device == Device::Cuda ? allocate_ones(buffer) : allocate_ones_on_cpu(buffer);
                }),
        steps_(rivals_.program, rivals_.values),
        queue_{host, stream, {static_cast<std::byte*>(delay_.get()), kDelayBytes}} {}

  Samples take_samples() {
    return rivals_.take_samples([&](std::size_t begin, std::size_t end) { return sample(begin, end); });
  }

 private:
  double sample(std::size_t begin, std::size_t end) {
    RunCounts uncounted;
    const auto run = [&] {
      for (std::size_t step = begin; step < end; ++step) steps_.issue(step, queue_, uncounted);
    };
    const auto delay = [&] {
      auto* memory = static_cast<std::byte*>(delay_.get());
      check(driver_.copy_on_device(memory + kDelayBytes, memory, kDelayBytes, stream_));
    };
    for (std::size_t copy = 0; copy < kDelayCopiesForEachStep * (end - begin); ++copy) delay();
    run();  // brings back into the cache what the copies pushed out
    check(driver_.record_timing_event(start_.get(), stream_));
    for (int count = 0; count < kLaunchesInGpuSample; ++count) run();
    check(driver_.record_timing_event(end_.get(), stream_));
    check(driver_.wait_for_stream(stream_));
    float milliseconds = 0;
    check(driver_.time_between_events(&milliseconds, start_.get(), end_.get()));
    return milliseconds * 1e-3 / kLaunchesInGpuSample;
  }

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

  const CudaDriver& driver_;
  void* stream_;
  Memory start_ = make_event();
  Memory end_ = make_event();
  Memory delay_ = allocate(2 * kDelayBytes);  // and the library's workspace
  Rivals rivals_;
  GpuSteps steps_;
  GpuQueue queue_;
};

Samples time_on_gpu(const Trial& trial, Host& host, int cuda_device) {
  void* stream = host.stream();
  const std::shared_ptr<Gpu> gpu = Gpu::open(cuda_device);
  const ContextScope context(*gpu);
  const SetUpScope set_up(gpu->driver());  // for the sake of other threads' captures
  int capturing = 0;
  if (gpu->driver().get_capture_status(stream, &capturing) != CudaDriver::kSuccess || capturing != 0) {
    throw Error("the stream is being captured");
  }
  return GpuTrial(trial, cuda_device, gpu->driver(), host, stream).take_samples();
}

}  // namespace

Samples time_rivals(const Trial& trial, Host& host, int cuda_device) {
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

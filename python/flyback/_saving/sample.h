// Runs a saved C++ or CUDA kernel on sample tensors, and times it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef __CUDACC__
#include <cuda.h>

// Kernels call this for a bad index. NVRTC declares it, and nvcc does not.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, std::size_t);
#endif

namespace sample {

enum class Type { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64, f8e4m3, f8e5m2 };

[[noreturn]] inline void fail(const char* reason) {
  std::fprintf(stderr, "The kernel failed on the samples: %s\n", reason);
  std::exit(1);
}

inline std::size_t bytes_of(Type type) {
  constexpr std::size_t kBytes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1};
  return kBytes[static_cast<int>(type)];
}

template <class To, class From>
To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

// A kernel reads as many of the low bytes as its parameter has.
using Argument = std::int64_t;

// A narrow float is truncated, and must be 0 or a positive normal number.
inline Argument scalar(Type type, double value) {
  const Argument single = bits_as<Argument>(static_cast<float>(value));
  switch (type) {
    case Type::f16: return value == 0 ? 0 : (single >> 13) - ((127 - 15) << 10);
    case Type::f8e4m3: return value == 0 ? 0 : (single >> 20) - ((127 - 7) << 3);
    case Type::f8e5m2: return scalar(Type::f16, value) >> 8;
    case Type::bf16: return single >> 16;
    case Type::f32: return single;
    case Type::f64: return bits_as<Argument>(value);
    default: return static_cast<Argument>(value);
  }
}

inline double value_of(Type type, Argument bits) {
  switch (type) {
    case Type::i8: return bits_as<std::int8_t>(bits);
    case Type::i16: return bits_as<std::int16_t>(bits);
    case Type::i32: return bits_as<std::int32_t>(bits);
    case Type::bf16: return bits_as<float>(bits << 16);
    case Type::f32: return bits_as<float>(bits);
    case Type::f64: return bits_as<double>(bits);
    case Type::f8e4m3: return value_of(Type::f16, (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
    case Type::f8e5m2: return value_of(Type::f16, bits << 8);
    case Type::f16: {
      const Argument single = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
      return (bits & 0x7c00) == 0x7c00 ? bits_as<float>(single | 0x7f800000) : bits_as<float>(single) * 0x1p112;
    }
    default: return static_cast<double>(bits);
  }
}

// Floats are positive, for logarithms and roots. Integers are 1, which is valid as an index and as a divisor.
inline Argument draw(Type type) {
  static std::minstd_rand engine;
  if (type == Type::boolean) return std::bernoulli_distribution()(engine);
  return type < Type::f16 ? 1 : scalar(type, std::uniform_real_distribution<float>(0.125F, 1)(engine));
}

#ifdef __CUDACC__
inline void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

inline char* allocate(std::size_t bytes) {
  char* memory = nullptr;
  check(cudaMalloc(&memory, bytes + 1));
  return memory;
}

inline void copy(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  check(cudaDeviceSynchronize());
}
#else
inline char* allocate(std::size_t bytes) {
  void* memory = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
  if (memory == nullptr) fail("out of memory");
  return static_cast<char*>(memory);
}

inline void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
#endif

// Its memory lasts as long as the process.
struct Tensor {
  Type type;
  std::size_t bytes;
  char* data;

  Argument at(std::int64_t element) const { return bits_as<Argument>(data + element * bytes_of(type)); }

  std::vector<char> contents() const {
    std::vector<char> host(bytes + 1);
    copy(host.data(), data, bytes);
    return host;
  }
};

// What a launch is on either device.
class Operands {
 public:
  std::vector<Argument> arguments;

  Tensor input(Type type, std::size_t elements) { return make(type, elements, true); }
  Tensor output(Type type, std::size_t elements) { return results_.emplace_back(make(type, elements, false)); }

  // It is put back before each launch, so that its values do not drift.
  Tensor updated(Type type, std::size_t elements) {
    const Tensor tensor = results_.emplace_back(make(type, elements, true));
    copy(originals_.emplace_back(Original{tensor, allocate(tensor.bytes)}).data, tensor.data, tensor.bytes);
    return tensor;
  }

 protected:
  struct Original {
    Tensor tensor;
    char* data;
  };

  static constexpr double kMicrosecondsOfTiming = 1e5;

  std::vector<void*> addresses() {
    std::vector<void*> all;
    for (Argument& argument : arguments) all.push_back(&argument);
    return all;
  }

  void print_mean() const {
    double sum = 0;
    double count = 0;
    for (const Tensor& result : results_) {
      const std::vector<char> host = result.contents();
      for (std::size_t byte = 0; byte < result.bytes; byte += bytes_of(result.type), ++count) {
        Argument bits = 0;
        std::memcpy(&bits, &host[byte], bytes_of(result.type));
        sum += value_of(result.type, bits);
      }
    }
    std::printf("mean of the results: %.6g\n", sum / count);
  }

  // The median of what `microseconds` returns, over a tenth of a second.
  template <class Function>
  static double median_of(const Function& microseconds) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<double> times;
    while (times.size() < 3 || since(start) < kMicrosecondsOfTiming) times.push_back(microseconds());
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  static double since(std::chrono::steady_clock::time_point start) {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  void print_time(double microseconds) const {
    std::printf("time: %.2f us, %.1f GB/s\n", microseconds, static_cast<double>(bytes_) / microseconds / 1e3);
  }

  std::vector<Original> originals_;

 private:
  Tensor make(Type type, std::size_t elements, bool is_drawn) {
    const Tensor tensor{type, elements * bytes_of(type), allocate(elements * bytes_of(type))};
    std::vector<char> host(tensor.bytes + 1);
    for (std::size_t byte = 0; is_drawn && byte < tensor.bytes; byte += bytes_of(type)) {
      const Argument bits = draw(type);
      std::memcpy(&host[byte], &bits, bytes_of(type));
    }
    copy(tensor.data, host.data(), tensor.bytes);
    bytes_ += tensor.bytes;
    return tensor;
  }

  std::vector<Tensor> results_;
  std::size_t bytes_ = 0;
};

#ifdef __CUDACC__
class Launch : public Operands {
 public:
  dim3 blocks;
  unsigned threads = 0;
  int shared_bytes = 0;  // dynamic
  dim3 cluster;
  bool starts_early = false;  // before the kernel ahead of it ends

  // A tensor map of four dims, outermost first. The argument is its address, and the launch passes what lies there.
  Argument map(const Tensor& tensor, std::int64_t offset, std::vector<cuuint64_t> sizes,
               std::vector<cuuint64_t> strides, std::vector<cuuint32_t> box) {
    decltype(&cuTensorMapEncodeTiled) encode = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000,
                                           cudaEnableDefault));
    const std::size_t bytes = bytes_of(tensor.type);
    const cuuint64_t inner_sizes[] = {sizes[3], sizes[2], sizes[1], sizes[0]};
    const cuuint64_t inner_strides[] = {strides[2] * bytes, strides[1] * bytes, strides[0] * bytes};
    const cuuint32_t inner_box[] = {box[3], box[2], box[1], box[0]};
    const cuuint32_t steps[] = {1, 1, 1, 1};
    const CUresult result = encode(
        &maps_.emplace_back(), bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
        tensor.data + offset * bytes, inner_sizes, inner_strides, inner_box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        box[3] * bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) fail("a tensor does not suit TMA");
    return bits_as<Argument>(&maps_.back());
  }

  template <class Kernel>
  void time(Kernel* kernel) {
    if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0) fail("it has no work at these sizes");
    kernel_ = reinterpret_cast<const void*>(kernel);
    check(cudaStreamCreate(&stream_));
    check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    if (cluster.x * cluster.y * cluster.z > 8) {
      check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
    launch();
    check(cudaDeviceSynchronize());
    print_mean();
    const double restoring = originals_.empty() ? 0 : replayed([&] { restore(); });
    const double both = replayed([&] {
      restore();
      launch();
    });
    print_time(both - restoring);
  }

 private:
  void launch() {
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {blocks, dim3(threads), static_cast<std::size_t>(shared_bytes), stream_, attributes, 0};
    if (cluster.x * cluster.y * cluster.z > 1) {
      cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
      attribute.id = cudaLaunchAttributeClusterDimension;
      attribute.val.clusterDim = {cluster.x, cluster.y, cluster.z};
    }
    // Only a kernel can be overtaken, and a copy may lie ahead of this one.
    if (starts_early && originals_.empty()) {
      cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
      attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attribute.val.programmaticStreamSerializationAllowed = 1;
    }
    std::vector<void*> passed = addresses();
    for (CUtensorMap& map : maps_) {
      passed[std::find(arguments.begin(), arguments.end(), bits_as<Argument>(&map)) - arguments.begin()] = &map;
    }
    check(cudaLaunchKernelExC(&config, kernel_, passed.data()));
  }

  void restore() {
    for (const auto& [tensor, data] : originals_) {
      check(cudaMemcpyAsync(tensor.data, data, tensor.bytes, cudaMemcpyDeviceToDevice, stream_));
    }
  }

  // The microseconds of one `enqueue`, among many in a CUDA graph, which leaves out the host's time.
  template <class Function>
  double replayed(const Function& enqueue) {
    constexpr int kRepeats = 50;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    cudaEvent_t start = nullptr;
    cudaEvent_t end = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < kRepeats; ++i) enqueue();
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    return median_of([&] {
      check(cudaGraphLaunch(replay, stream_));  // keeps the GPU busy while the host queues the timed one
      check(cudaEventRecord(start, stream_));
      check(cudaGraphLaunch(replay, stream_));
      check(cudaEventRecord(end, stream_));
      check(cudaEventSynchronize(end));
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start, end));
      return 1e3 * milliseconds / kRepeats;
    });
  }

  std::deque<CUtensorMap> maps_;
  const void* kernel_ = nullptr;
  cudaStream_t stream_ = nullptr;
};
#else
class Launch : public Operands {
 public:
  std::int64_t items = 0;
  std::int64_t grain = 1;         // the fewest items that are worth a thread
  std::size_t scratch_bytes = 0;  // for each thread

  template <class Kernel>
  void time(Kernel* kernel) {
    if (items == 0) fail("it has no work at these sizes");
    std::vector<char*> scratch(thread_count());
    for (char*& memory : scratch) memory = allocate(scratch_bytes);
    const std::vector<void*> pointers = addresses();
    const auto launch = [&] {
      for (const auto& [tensor, data] : originals_) copy(tensor.data, data, tensor.bytes);
      const auto start = std::chrono::steady_clock::now();
      check(run(kernel, pointers.data(), scratch));
      return since(start);
    };
    launch();
    print_mean();
    print_time(median_of(launch));
  }

 private:
  int thread_count() const {
#ifdef _OPENMP
    return static_cast<int>(
        std::min<std::int64_t>(omp_get_max_threads(), (items - 1) / std::max<std::int64_t>(grain, 1) + 1));
#else
    return 1;
#endif
  }

  template <class Kernel>
  int run(Kernel* kernel, void* const* pointers, const std::vector<char*>& scratch) const {
    const int threads = static_cast<int>(scratch.size());
    if (threads == 1) return kernel(pointers, 0, items, scratch[0]);
    int status = 0;
#pragma omp parallel for num_threads(threads) reduction(max : status)
    for (int t = 0; t < threads; ++t) {
      status = std::max(status, kernel(pointers, items * t / threads, items * (t + 1) / threads, scratch[t]));
    }
    return status;
  }

  static void check(int status) {
    if (status != 0) fail(status == 1 ? "an index is out of range" : "an integer is divided by zero");
  }
};
#endif

}  // namespace sample

// oneDNN's functions, with the few types and constants that they need. The values are those of dnnl.h in version 3.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace flyback {

struct OneDnn {
  using Status = int;
  using Engine = struct OpaqueDnnEngine*;
  using Stream = struct OpaqueDnnStream*;
  using Layout = struct OpaqueDnnLayout*;  // a memory descriptor
  using Memory = struct OpaqueDnnMemory*;
  using Attributes = struct OpaqueDnnAttributes*;
  using Choice = struct OpaqueDnnChoice*;  // a primitive descriptor
  using Primitive = struct OpaqueDnnPrimitive*;
  using Extents = std::array<std::int64_t, 12>;

  struct Version {
    int major;
    int minor;
    int patch;
    const char* hash;
    unsigned cpu_runtime;
    unsigned gpu_runtime;
  };

  enum Role : int { kSource = 1, kDestination = 17, kWeights = 33, kBias = 41, kScratchpad = 80 };
  struct Argument {
    Role role;
    Memory memory;
  };

  static constexpr Status kSuccess = 0;
  static constexpr Status kOutOfMemory = 1;
  static constexpr Status kInvalidArguments = 2;
  static constexpr Status kUnimplemented = 3;

  static constexpr unsigned kOpenMpRuntime = 2;
  static constexpr int kCpuEngine = 1;
  static constexpr unsigned kInOrderStream = 1;
  static constexpr int kFloat32 = 3;
  static constexpr int kAnyFormat = 1;
  static constexpr int kUserScratchpad = 1;
  static constexpr int kInference = 96;
  static constexpr int kDirectConvolution = 1;
  static constexpr int kDirectDeconvolution = 10;
  enum Query : int { kWeightsLayout = 131, kScratchpadLayout = 136 };

  using ChooseConvolution = Status(Choice* choice, Engine engine, int propagation, int algorithm, Layout source,
                                   Layout weights, Layout bias, Layout destination, const std::int64_t* strides,
                                   const std::int64_t* gaps, const std::int64_t* padding_before,
                                   const std::int64_t* padding_after, Attributes attributes);

  Status (*sgemm)(char transpose_a, char transpose_b, std::int64_t rows, std::int64_t columns, std::int64_t depth,
                  float alpha, const float* a, std::int64_t a_leading, const float* b, std::int64_t b_leading,
                  float beta, float* c, std::int64_t c_leading) = nullptr;
  Status (*create_stream)(Stream* stream, Engine engine, unsigned flags) = nullptr;
  Status (*destroy_stream)(Stream stream) = nullptr;
  Status (*create_strided_layout)(Layout* layout, int rank, const std::int64_t* sizes, int type,
                                  const std::int64_t* strides) = nullptr;
  Status (*create_tagged_layout)(Layout* layout, int rank, const std::int64_t* sizes, int type, int tag) = nullptr;
  Status (*clone_layout)(Layout* clone, Layout layout) = nullptr;
  int (*layouts_equal)(Layout left, Layout right) = nullptr;
  std::size_t (*layout_bytes)(Layout layout) = nullptr;
  Status (*destroy_layout)(Layout layout) = nullptr;
  Status (*create_memory)(Memory* memory, Layout layout, Engine engine, void* data) = nullptr;
  Status (*destroy_memory)(Memory memory) = nullptr;
  ChooseConvolution* choose_convolution = nullptr;
  ChooseConvolution* choose_deconvolution = nullptr;
  Status (*choose_reorder)(Choice* choice, Layout source, Engine source_engine, Layout destination,
                           Engine destination_engine, Attributes attributes) = nullptr;
  Layout (*query_layout)(Choice choice, Query what, int index) = nullptr;  // the choice owns it
  Status (*destroy_choice)(Choice choice) = nullptr;
  Status (*create_primitive)(Primitive* primitive, Choice choice) = nullptr;
  Status (*execute)(Primitive primitive, Stream stream, int count, const Argument* arguments) = nullptr;
  Status (*destroy_primitive)(Primitive primitive) = nullptr;

  // These last as long as the process.
  Engine engine = nullptr;
  Attributes user_scratchpad = nullptr;  // a primitive that is made with it can run on many threads at once

  // Throws std::bad_alloc or a ToolchainError.
  static void check(Status status, std::string_view action) {
    if (status != kSuccess) [[unlikely]]
      fail(status, action);
  }
  [[noreturn]] static void fail(Status status, std::string_view action);
};

// The library, opened on first use. A missing or unsuitable one is a ToolchainError.
const OneDnn& onednn();

}  // namespace flyback

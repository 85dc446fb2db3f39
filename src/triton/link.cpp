#include "triton/link.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "support/error.h"
#include "triton/cubin.h"

namespace flyback {
namespace {

using Kind = Parameter::Kind;

constexpr int kWarpThreads = 32;
constexpr int kTensorMemoryColumns = 512;
constexpr int kAllocationAlignment = 256;
constexpr int kReservedSharedBytes = 1024;

// The most that one block may ask for, from CUDA's table of compute capabilities.
int shared_memory_limit(int capability) {
  if (capability == 80 || capability == 87) return 163 * 1024;
  return (capability < 90 || capability >= 120 ? 99 : 227) * 1024;
}

class Linker {
 public:
  Linker(const TritonBinary& binary, const Target& target) : binary_(binary), target_(target) {}

  LinkedTriton link(const TritonCall& call, const std::function<int(Buffer)>& add_buffer) && {
    linked_.code = {binary_.name,  Device::Cuda, {},           kWarpThreads * binary_.warps,
                    binary_.cubin, binary_.ptx,  binary_.needs};
    auto form = binary_.descriptors.begin();
    for (const TritonArgument& argument : call.arguments) {
      linked_.first_arguments.push_back(static_cast<int>(linked_.launch.arguments.size()));
      if (argument.parameter.kind != Kind::Map) {
        add(argument.parameter, argument.value);
        continue;
      }
      FLYBACK_ASSERT(form != binary_.descriptors.end(), binary_.name, " has no form for ", argument.name);
      add_descriptor(argument, *form++);
    }
    add_scratch(set_grid(call.grid), add_buffer);
    check_against_cubin();
    return std::move(linked_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw InputError(concat("the Triton kernel ", binary_.name, " ", parts...));
  }

  void add(const Parameter& parameter, LaunchArgument value) {
    linked_.code.parameters.push_back(parameter);
    linked_.launch.arguments.push_back(std::move(value));
  }

  void add_integers(DType dtype, const std::vector<Expr>& values) {
    for (const Expr& value : values) add({Kind::Size, dtype, false, {}}, {-1, value});
  }

  void require(Expr margin, std::string text) {
    if (margin.range().high < 0) refuse("needs ", text, ", which cannot hold for this call");
    if (margin.range().low < 0) linked_.conditions.push_back({std::move(margin), std::move(text)});
  }

  void add_descriptor(const TritonArgument& argument, const DescriptorForm& form) {
    using Passing = DescriptorForm::Passing;
    const auto& [name, parameter, base, sizes, strides] = argument;
    if (sizes.empty() || sizes.size() > kMostTensorMapDims || strides.size() != sizes.size()) {
      refuse("needs from 1 to ", kMostTensorMapDims, " sizes, and as many strides, in its descriptor ", name);
    }
    if (strides.back() != 1) refuse("needs the last stride of its descriptor ", name, " to be 1");
    TensorMap map{sizes, {}, form.box, form.element_type, form.swizzle, form.fills_with_nan};
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      require(min(sizes[dim] - 1, std::numeric_limits<std::int32_t>::max() - sizes[dim]),
              concat("size ", dim, " of the descriptor ", name, " to be from 1 to 2^31 - 1"));
      if (dim + 1 == sizes.size()) break;
      map.byte_strides.push_back(strides[dim] * bytes_of(parameter.dtype));
      require(-mod(map.byte_strides.back(), 16),
              concat("stride ", dim, " of the descriptor ", name, " to be a multiple of 16 bytes"));
    }
    if (form.passing == Passing::Address) {
      add({Kind::Pointer, parameter.dtype, parameter.written, parameter.assumed}, base);
      add_integers(DType::Int64, sizes);
      add_integers(DType::Int64, strides);
      for (const bool flag : form.flags) add_integers(DType::Bool, {flag ? 1 : 0});
    } else {
      FLYBACK_ASSERT(form.box.size() == sizes.size(), binary_.name, " has a box of another rank for ", name);
      if (form.doubles_innermost_size) map.sizes.back() *= 2;
      add(parameter, base);
      linked_.launch.maps.push_back(std::move(map));
    }
    if (form.passing == Passing::MapAlone) return;
    add_integers(DType::Int32, sizes);
    add_integers(DType::Int64, strides);
  }

  // Returns the number of blocks.
  Expr set_grid(const std::array<Expr, 3>& programs) {
    const std::array<Expr*, 3> blocks{&linked_.launch.work, &linked_.launch.grid_y, &linked_.launch.grid_z};
    Expr all = 1;
    for (std::size_t axis = 0; axis < blocks.size(); ++axis) {
      *blocks[axis] = programs[axis] * binary_.needs.cluster[axis];
      require(kLargestGrid[axis] - *blocks[axis],
              concat("a grid of at most ", kLargestGrid[axis], " blocks along ", "xyz"[axis]));
      all *= max(*blocks[axis], 0);
    }
    return all;
  }

  void add_scratch(const Expr& blocks, const std::function<int(Buffer)>& add_buffer) {
    if (binary_.scratch_alignment > kAllocationAlignment) {
      refuse("needs scratch memory aligned to ", binary_.scratch_alignment, " bytes, and flyback's is aligned to ",
             kAllocationAlignment);
    }
    for (const std::int64_t bytes : binary_.scratch_bytes) {
      if (bytes == 0) {
        add_integers(DType::Int64, {0});  // a null pointer
        continue;
      }
      const int buffer = add_buffer({DType::UInt8, Device::Cuda, {{blocks * bytes}, {1}, 0}});
      linked_.scratch_buffers.push_back(buffer);
      add({Kind::Pointer, DType::UInt8, true, {}}, {buffer, 0});
    }
  }

  void check_against_cubin() const {
    const CubinKernel cubin = read_cubin(binary_.cubin, binary_.name);
    std::vector<int> passed;
    for (const Parameter& parameter : linked_.code.parameters) {
      if (parameter.passed_bytes() != 0) passed.push_back(parameter.passed_bytes());
    }
    if (passed != cubin.parameter_bytes) {
      throw ToolchainError(concat("the Triton kernel ", binary_.name, " was built with parameters of [",
                                  join(cubin.parameter_bytes), "] bytes, but its launch would pass [", join(passed),
                                  "]: flyback does not understand how this Triton passes arguments"));
    }
    const int shared = binary_.needs.shared_bytes + std::max(cubin.static_shared_bytes - kReservedSharedBytes, 0);
    if (const int limit = shared_memory_limit(target_.compute_capability); shared > limit) {
      refuse("needs ", shared, " bytes of shared memory, and sm_", target_.compute_capability, " has ", limit,
             ": use smaller blocks or fewer stages");
    }
    if (binary_.tensor_memory_columns > kTensorMemoryColumns) {
      refuse("needs ", binary_.tensor_memory_columns, " columns of tensor memory, and a GPU has ",
             kTensorMemoryColumns);
    }
  }

  const TritonBinary& binary_;
  const Target& target_;
  LinkedTriton linked_;
};

}  // namespace

LinkedTriton link_triton(const TritonBinary& binary, const TritonCall& call, const Target& target,
                         const std::function<int(Buffer)>& add_buffer) {
  return Linker(binary, target).link(call, add_buffer);
}

}  // namespace flyback

#include "codegen/user_launch.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace flyback {
namespace {

using Kind = Parameter::Kind;

// One config's arguments, with all that Triton's own launcher would assume of them and that a guard can hold.
class SpecialisedCall {
 public:
  SpecialisedCall(const UserKernel& kernel, const UserConfig& config, const HostCall& host,
                  const Specialiser& specialiser, const std::vector<Buffer>& buffers)
      : specialiser_(specialiser) {
    call.grid = config.grid;
    for (const UserArgument& argument : config.arguments) {
      if (argument.kind == Kind::Size) {
        add_integer(argument);
      } else if (argument.kind == Kind::Real) {
        call.arguments.push_back({argument.name, {Kind::Real, argument.dtype, false, {}}, {-1, argument.value}});
      } else {
        const auto& tensor = std::get<TensorRef>(host.operands.at(argument.tensor));
        add_tensor(argument, tensor, buffers[tensor.buffer].dtype, kernel.tensors[argument.tensor].result >= 0);
      }
    }
  }

  TritonCall call;
  std::vector<Expr> aligned_offsets;  // in bytes. A pointer's own guard is only on the start of its buffer

 private:
  void add_integer(const UserArgument& argument) {
    Parameter parameter{Kind::Size, argument.dtype, false, specialiser_.known_of(argument.value)};
    Assumptions& assumed = parameter.assumed;
    assumed.equal_to_1 &= argument.may_equal_1;
    assumed.multiple_of_16 &= argument.may_be_aligned;
    if (argument.dtype == DType::Other) {
      const auto [low, high] = argument.value.range();
      const bool always_fits = (Assumptions::of(low) & Assumptions::of(high)).fits_32_bits;
      parameter.dtype = always_fits && !assumed.fits_32_bits ? DType::Int32 : DType::Int64;
    } else {
      assumed.fits_32_bits = false;
    }
    call.arguments.push_back({argument.name, parameter, {-1, argument.value}});
  }

  void add_tensor(const UserArgument& argument, const TensorRef& tensor, DType dtype, bool is_written) {
    const Layout& layout = tensor.layout;
    const Expr offset = layout.offset * bytes_of(dtype);
    bool is_aligned = argument.may_be_aligned && specialiser_.is_aligned(tensor.buffer);
    if (is_aligned && !is_multiple(offset, 16)) {
      is_aligned = specialiser_.known_of(offset).multiple_of_16;
      if (is_aligned) aligned_offsets.push_back(offset);
    }
    TritonArgument& added = call.arguments.emplace_back();
    added.name = argument.name;
    added.parameter = {argument.kind, dtype, is_written, {.multiple_of_16 = is_aligned}};
    added.value = {tensor.buffer, layout.offset};
    if (argument.kind != Kind::Map) return;
    added.sizes = argument.sizes.empty() ? layout.sizes : argument.sizes;
    added.strides = argument.sizes.empty() ? layout.strides : contiguous_strides(argument.sizes);
  }

  const Specialiser& specialiser_;
};

LinkedTriton link_config(const SpecialisedCall& specialised, const UserConfig& config, const Target& target,
                         std::vector<Buffer>& buffers) {
  Specialisation parameters;
  for (const TritonArgument& argument : specialised.call.arguments) parameters.push_back(argument.parameter);
  // The runtime checks a grid and a tensor map as it launches, so the conditions need no step of their own.
  LinkedTriton linked = link_triton(config.build(parameters, target), specialised.call, target, [&](Buffer buffer) {
    buffers.push_back(std::move(buffer));
    return static_cast<int>(buffers.size()) - 1;
  });
  for (const Expr& offset : specialised.aligned_offsets) {
    linked.code.parameters.push_back({Kind::Reach, DType::Int64, false, {.multiple_of_16 = true}});
    linked.launch.arguments.push_back({-1, offset});
  }
  return linked;
}

}  // namespace

UserLaunch link_user_kernel(const UserKernel& kernel, const HostCall& call, const Specialiser& specialiser,
                            const Target& target, std::vector<Buffer>& buffers) {
  const std::size_t buffer_count = buffers.size();
  std::string first_fault;
  for (const UserConfig& config : kernel.configs()) {
    const auto note = [&](const std::exception& error) {
      if (first_fault.empty()) first_fault = error.what();
      buffers.resize(buffer_count);
    };
    try {
      const SpecialisedCall specialised(kernel, config, call, specialiser, buffers);
      return {link_config(specialised, config, target, buffers), config.description};
    } catch (const InputError& error) {
      note(error);
    } catch (const ToolchainError& error) {
      note(error);
    }
  }
  throw UnlaunchableKernel(call.callee, first_fault);
}

}  // namespace flyback

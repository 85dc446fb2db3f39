// The fields of a bundle's description, in their order, and its tags. The encoder and the decoder share this one walk.
//
// Files outlive releases: never change a tag or the order of fields. A new kind takes a new tag, and a new field is an
// extension. The structured bindings make a struct that gains a field fail to build here.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "bundle/file.h"

namespace flyback {

enum class ExprTag : std::uint8_t { Polynomial = 1, Symbol = 2, FloorDiv = 3, Mod = 4, Min = 5, Max = 6 };

inline constexpr std::pair<ExprTag, AtomKind> kOperatorTags[] = {{ExprTag::FloorDiv, AtomKind::FloorDiv},
                                                                 {ExprTag::Mod, AtomKind::Mod},
                                                                 {ExprTag::Min, AtomKind::Min},
                                                                 {ExprTag::Max, AtomKind::Max}};

[[noreturn]] void throw_unknown_tag(const char* what, std::uint64_t tag);

// `Codec` reads or writes the primitives: number, integer, text, expr, binary, the length of a list, and symbol_count.
template <class Codec>
class Schema {
  static constexpr bool kWrites = Codec::kWrites;
  template <class T>
  using Ref = std::conditional_t<kWrites, const T&, T&>;

 public:
  explicit Schema(Codec& codec) : codec_(codec) {}

  void field(Ref<Bundle> bundle) {
    auto& [producer, inputs, outputs, signature, storages, weights, variants] = bundle;
    fields(producer, inputs, outputs, signature, storages, weights, variants);
    extensions("bundle extension");
  }

 private:
  void field(Ref<Storage> storage) {
    auto& [bytes, is_state] = storage;
    one_of(is_state, "kind of storage", {{1, false}, {2, true}});
    field(bytes);
  }

  void field(Ref<Weight> weight) {
    auto& [name, dtype, sizes, strides, storage, offset] = weight;
    fields(name, dtype, sizes, strides, storage, offset);
  }

  void field(Ref<Variant> variant) {
    auto& [target, plans, entries, strided_copy, nvrtc_major] = variant;
    auto& [isa, compute_capability, multiprocessors] = target;
    one_of(isa, "instruction set", {{1, CpuIsa::Portable}, {2, CpuIsa::Avx2}, {3, CpuIsa::Avx512}});
    fields(compute_capability, multiprocessors, nvrtc_major, strided_copy, plans, entries);
    extensions("variant extension");
  }

  void field(Ref<BundledPlan> bundled) {
    auto& [plan, weights] = bundled;
    auto& [symbol_count, buffers, inputs, input_names, kernels, steps, outputs, multiprocessors_symbol, declared] =
        plan;
    codec_.symbol_count(symbol_count);
    fields(buffers, inputs, input_names, kernels, steps, outputs, weights);
    extensions("plan extension", extension(1, multiprocessors_symbol >= 0, multiprocessors_symbol),
               extension(2, declared.has_value(), declared));
  }

  void field(Ref<std::optional<Declared>> declared) {
    if constexpr (!kWrites) declared.emplace();
    auto& [variant, conditions] = declared.value();
    fields(variant, conditions);
  }

  void field(Ref<Condition> condition) {
    auto& [margin, text] = condition;
    fields(margin, text);
  }

  void field(Ref<Layout> layout) {
    auto& [sizes, strides, offset] = layout;
    fields(sizes, strides, offset);
  }

  void field(Ref<Buffer> buffer) {
    auto& [dtype, device, layout] = buffer;
    fields(dtype, device, layout);
  }

  void field(Ref<TensorRef> tensor) {
    auto& [buffer, layout] = tensor;
    fields(buffer, layout);
  }

  void field(Ref<Binding> binding) {
    using Kind = Binding::Kind;
    auto& [kind, buffer, integer] = binding;
    one_of(kind, "kind of binding", {{1, Kind::Ignored}, {2, Kind::Tensor}, {3, Kind::Integer}, {4, Kind::Real}});
    if (kind == Kind::Tensor) field(buffer);
    if (kind == Kind::Integer || kind == Kind::Real) field(integer);
  }

  void field(Ref<Operand> operand) {
    tagged(operand, "kind of operand", Case<std::monostate>{1}, Case<TensorRef>{2}, Case<Expr>{3});
  }

  void field(Ref<KernelCode> kernel) {
    auto& [name, device, parameters, block_threads, binary, ptx, needs] = kernel;
    fields(name, device, parameters, block_threads);
    codec_.binary(binary);
    codec_.binary(ptx);
    extensions("kernel extension", extension(1, needs != LaunchNeeds{}, needs));
  }

  void field(Ref<LaunchNeeds> needs) {
    auto& [shared_bytes, cluster, is_cooperative, starts_early, needs_exact_chip] = needs;
    flags("set of kernel flags", is_cooperative, starts_early, needs_exact_chip);
    fields(shared_bytes, cluster[0], cluster[1], cluster[2]);
  }

  void field(Ref<Parameter> parameter) {
    using Kind = Parameter::Kind;
    auto& [kind, dtype, written, assumed] = parameter;
    auto& [multiple_of_16, equal_to_1, fits_32_bits] = assumed;
    one_of(kind, "kind of parameter",
           {{1, Kind::Pointer},
            {2, Kind::Size},
            {3, Kind::Scalar},
            {4, Kind::Reach},
            {5, Kind::Faults},
            {6, Kind::Real},
            {7, Kind::Map}});
    field(dtype);
    flags("set of parameter flags", written, multiple_of_16, equal_to_1, fits_32_bits);
  }

  void field(Ref<Step> step) {
    tagged(step, "kind of step", Case<Allocate>{1}, Case<Reuse>{2}, Case<Release>{3}, Case<Launch>{4}, Case<MatMul>{5},
           Case<HostCall>{6});
  }

  void field(Ref<Allocate> step) {
    auto& [buffer] = step;
    field(buffer);
  }

  void field(Ref<Reuse> step) {
    auto& [buffer, from] = step;
    fields(buffer, from);
  }

  void field(Ref<Release> step) {
    auto& [buffer] = step;
    field(buffer);
  }

  void field(Ref<Launch> launch) {
    auto& [kernel, arguments, work, grain, scratch_bytes, grid_y, grid_z, maps] = launch;
    fields(kernel, arguments, work, grain, scratch_bytes);
    extensions("launch extension", extension(1, grid_y != 1, grid_y), extension(2, grid_z != 1, grid_z),
               extension(3, !maps.empty(), maps));
  }

  void field(Ref<TensorMap> map) {
    auto& [sizes, byte_strides, box, element_type, swizzle, fills_with_nan] = map;
    flags("set of tensor map flags", fills_with_nan);
    fields(sizes, byte_strides, box, element_type, swizzle);
  }

  void field(Ref<LaunchArgument> argument) {
    auto& [buffer, value] = argument;
    fields(buffer, value);
  }

  void field(Ref<MatMul> product) {
    auto& [out, a, b, bias, allow_tf32] = product;
    bool has_bias = bias.has_value();
    flags("set of matrix product flags", has_bias, allow_tf32);
    fields(out, a, b);
    if constexpr (!kWrites) {
      if (has_bias) bias.emplace();
    }
    if (has_bias) field(*bias);
  }

  void field(Ref<HostCall> call) {
    auto& [callee, op, is_library, operands, results, routine] = call;
    flags("set of call flags", is_library);
    fields(callee, op, operands, results);
    tagged(routine, "routine", Case<Convolution>{1}, Case<Branch>{2}, Case<Loop>{3}, Case<ReadInteger>{4},
           Case<Requirement>{5}, Case<ReserveRandom>{6});
  }

  void field(Ref<Convolution> convolution) {
    auto& [stride, padding, dilation, output_padding, groups, transposed, allow_tf32] = convolution;
    flags("set of convolution flags", transposed, allow_tf32);
    fields(stride, padding, dilation, output_padding, groups);
  }

  void field(Ref<Branch> branch) {
    auto& [if_true, if_false] = branch;
    fields(if_true, if_false);
  }

  void field(Ref<Loop> loop) {
    auto& [condition, body] = loop;
    fields(condition, body);
  }

  void field(Ref<Requirement> requirement) {
    auto& [message] = requirement;
    field(message);
  }

  void field(Ref<DType> dtype) {
    using enum DType;
    one_of(dtype, "dtype",
           {{0, Other},
            {1, Bool},
            {2, UInt8},
            {3, Int8},
            {4, Int16},
            {5, Int32},
            {6, Int64},
            {7, Float16},
            {8, BFloat16},
            {9, Float32},
            {10, Float64},
            {11, UInt16},
            {12, UInt32},
            {13, UInt64},
            {14, Float8E4M3},
            {15, Float8E5M2}});
  }

  void field(Ref<Device> device) {
    one_of(device, "device", {{0, Device::Other}, {1, Device::Cpu}, {2, Device::Cuda}});
  }

  void field(Ref<ReadInteger>) {}
  void field(Ref<ReserveRandom>) {}
  void field(Ref<std::monostate>) {}
  void field(Ref<int> value) { codec_.integer(value); }
  void field(Ref<std::int64_t> value) { codec_.integer(value); }
  void field(Ref<std::string> text) { codec_.text(text); }
  void field(Ref<Expr> expr) { codec_.expr(expr); }

  template <class List>
    requires std::same_as<std::remove_const_t<List>, std::vector<typename List::value_type>>
  void field(List& list) {
    std::uint64_t length = list.size();
    codec_.length(length, sizeof(typename List::value_type));
    if constexpr (!kWrites) list.resize(length);
    for (auto& item : list) field(item);
  }

  template <class... Fields>
  void fields(Fields&... each) {
    (field(each), ...);
  }

  // The first is bit 0.
  template <class... Bools>
  void flags(const char* what, Bools&... each) {
    std::uint64_t bits = 0;
    int next = 0;
    if constexpr (kWrites) ((bits |= std::uint64_t{each} << next++), ...);
    codec_.number(bits);
    if (bits >> sizeof...(each) != 0) throw_unknown_tag(what, bits);
    if constexpr (!kWrites) ((each = (bits >> next++ & 1) != 0), ...);
  }

  template <class T>
  struct Extension {
    std::uint64_t tag;
    bool is_set;  // a field that has its default is left out, so that older runtimes read the file
    T& value;
  };

  template <class T>
  static Extension<T> extension(std::uint64_t tag, bool is_set, T& value) {
    return {tag, is_set, value};
  }

  // Tagged fields in rising order, ended by the tag 0.
  template <class... Ts>
  void extensions(const char* what, Extension<Ts>... each) {
    std::uint64_t tag = 0;
    if constexpr (kWrites) ((each.is_set ? (codec_.number(each.tag), field(each.value)) : void()), ...);
    codec_.number(tag);
    if constexpr (!kWrites) ((tag == each.tag ? (field(each.value), codec_.number(tag)) : void()), ...);
    if (tag != 0) throw_unknown_tag(what, tag);
  }

  template <class T>
  void one_of(T& value, const char* what,
              std::initializer_list<std::pair<std::uint64_t, std::remove_const_t<T>>> tags) {
    if constexpr (kWrites) {
      for (const auto& [tag, meaning] : tags) {
        if (meaning == value) return codec_.number(tag);
      }
      throw_unwritable(what);
    } else {
      std::uint64_t read = 0;
      codec_.number(read);
      for (const auto& [tag, meaning] : tags) {
        if (tag != read) continue;
        value = meaning;
        return;
      }
      throw_unknown_tag(what, read);
    }
  }

  template <class T>
  struct Case {
    std::uint64_t tag;
  };

  template <class Choice, class... Ts>
  void tagged(Choice& choice, const char* what, Case<Ts>... cases) {
    if constexpr (kWrites) {
      if (!((std::holds_alternative<Ts>(choice) && (codec_.number(cases.tag), field(std::get<Ts>(choice)), true)) ||
            ...)) {
        throw_unwritable(what);
      }
    } else {
      std::uint64_t tag = 0;
      codec_.number(tag);
      const bool known = ((tag == cases.tag && (choice = Ts{}, field(std::get<Ts>(choice)), true)) || ...);
      if (!known) throw_unknown_tag(what, tag);
    }
  }

  [[noreturn]] static void throw_unwritable(const char* what) {
    throw BundleError(concat("a plan has a ", what, " that needs PyTorch"));
  }

  Codec& codec_;
};

}  // namespace flyback

#include "codegen/cuda/emit_attention.h"

#include <algorithm>
#include <utility>

#include "codegen/c_text.h"
#include "codegen/cuda/region.h"

namespace flyback {
namespace {

// As in flyback/attention.cuh, which the generated source asserts.
constexpr int kBlockThreads = 128;
constexpr int kBlockQueries = 64;

class AttentionWriter {
 public:
  AttentionWriter(const std::vector<ProgramBuffer>& buffers, const std::function<bool(int)>& is_aligned)
      : buffers_(buffers), is_aligned_(is_aligned) {}

  EmittedAttention write(const FusedAttention& x) && {
    const Shape& sizes = x.query.layout.sizes;
    const Shape& value_sizes = x.value.layout.sizes;
    const std::vector<std::string> lines = fields(x);
    emitted_.code.name = "fused_attention";
    emitted_.code.device = Device::Cuda;
    emitted_.code.block_threads = kBlockThreads;
    emitted_.launch.work = sizes[0] * sizes[1] * ceil_div(sizes[2], kBlockQueries);
    emitted_.schedule = concat("attention, ", kBlockQueries, " queries a block", x.is_causal ? ", causal" : "",
                               x.mask ? ", masked" : "");

    CodeWriter code;
    code.line("// ", emitted_.schedule);
    code.line("#include \"flyback/attention.cuh\"");
    code.line();
    code.line("using Attention = fb::Attention<", type_of(x.query), ", ", x.mask ? type_of(*x.mask) : "fb::NoMask",
              ", ", sizes[3], ", ", value_sizes[3], ", ", x.is_causal ? "true" : "false", ">;");
    code.line("static_assert(Attention::kThreads == ", kBlockThreads, " && Attention::kQueries == ", kBlockQueries,
              ");");
    code.line();
    code.line("extern \"C\" __global__ void __launch_bounds__(Attention::kThreads, Attention::kResidentBlocks)");
    code.open(emitted_.code.name, "(", join(declarations_), ")");
    code.line("Attention attention{};");
    for (const std::string& line : lines) code.line("attention.", line, ";");
    code.line("attention.run();");
    code.close();
    emitted_.source = code.text();
    return std::move(emitted_);
  }

 private:
  // Each operand that they name becomes a parameter.
  std::vector<std::string> fields(const FusedAttention& x) {
    std::vector<std::string> lines;
    const auto set = [&](const char* field, const std::string& value) { lines.push_back(concat(field, " = ", value)); };
    const auto set_rows = [&](const char* field, const TensorRef& rows) {
      set(field, tensor(field, rows, {.multiple_of_16 = is_aligned_(rows.buffer)}));
    };
    set_rows("query", x.query);
    set_rows("key", x.key);
    set_rows("value", x.value);
    if (x.mask) set("mask", tensor("mask", *x.mask, {}));
    set("result", tensor("result", {x.result, buffers_[x.result].layout}, {.multiple_of_16 = true}, true));
    set("heads", size(x.query.layout.sizes[1]));
    set("key_heads", size(x.key.layout.sizes[1]));
    set("queries", size(x.query.layout.sizes[2]));
    set("keys", size(x.key.layout.sizes[2]));
    set("scale", c_literal(convert(x.scale, DType::Float32), DType::Float32));
    return lines;
  }

  [[nodiscard]] std::string type_of(const TensorRef& ref) const {
    const DType dtype = buffers_[ref.buffer].dtype;
    return cuda::type_name(dtype == DType::Bool ? DType::UInt8 : dtype);
  }

  void add_parameter(const Parameter& parameter, LaunchArgument argument, std::string declaration) {
    emitted_.code.parameters.push_back(parameter);
    emitted_.launch.arguments.push_back(std::move(argument));
    declarations_.push_back(std::move(declaration));
  }

  std::string tensor(const char* name, const TensorRef& ref, Assumptions assumed, bool is_written = false) {
    add_parameter({Parameter::Kind::Pointer, buffers_[ref.buffer].dtype, is_written, assumed},
                  {ref.buffer, ref.layout.offset},
                  concat(is_written ? "" : "const ", type_of(ref), "* __restrict__ ", name));
    std::string text = concat("{", name);
    for (const Expr& stride : ref.layout.strides) text += ", " + size(stride);
    return concat(text, assumed.multiple_of_16 ? ", true}" : ", false}");
  }

  std::string size(const Expr& value) {
    if (value.is_constant()) return to_string(value);
    const std::vector<LaunchArgument>& arguments = emitted_.launch.arguments;
    const auto is_it = [&](const LaunchArgument& argument) { return argument.buffer < 0 && argument.value == value; };
    const auto position = std::ranges::find_if(arguments, is_it) - arguments.begin();
    const std::string name = concat("size", position);
    if (position == std::ssize(arguments)) {
      add_parameter({Parameter::Kind::Size, DType::Int64, false, {}}, {-1, value}, "fb::i64 " + name);
    }
    return name;
  }

  const std::vector<ProgramBuffer>& buffers_;
  const std::function<bool(int)>& is_aligned_;
  EmittedAttention emitted_;
  std::vector<std::string> declarations_;
};

}  // namespace

EmittedAttention emit_attention(const FusedAttention& attention, const std::vector<ProgramBuffer>& buffers,
                                const std::function<bool(int)>& is_aligned) {
  return AttentionWriter(buffers, is_aligned).write(attention);
}

}  // namespace flyback

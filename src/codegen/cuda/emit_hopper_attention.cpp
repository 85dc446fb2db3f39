#include "codegen/cuda/emit_hopper_attention.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "codegen/cuda/region.h"
#include "codegen/cuda/signature.h"

namespace flyback {
namespace cuda {
namespace {

constexpr int kBlockKeys = 128;
constexpr std::string_view kPoint = "int batch, int head, int query, int key";

int padded(const Expr& columns) { return columns.constant() <= 64 ? 64 : 128; }

// The text of what differs between one attention and another.
struct Variation {
  std::string keys_type;
  std::string keys = "{}";
  std::string score = {};  // these two are expressions, and empty where they would change nothing
  std::string keeps = {};
  std::string fault_word = "nullptr";
  double log_factor = 1;
  std::string words = {};
};

class AttentionWriter {
 public:
  // Taller tiles would see more of what a mask hides.
  AttentionWriter(const FusedAttention& x, const Program& program, const Target& target, bool may_be_taller)
      : x_(x),
        result_{x.result, program.buffers[x.result].layout},
        program_(program),
        target_(target),
        depth_(padded(x.query.layout.sizes[3])),
        width_(padded(x.value.layout.sizes[3])) {
    emitted_.code.needs.starts_early = true;
    // Narrow heads have more exponentials for each product, and a third warpgroup hides them better.
    if (may_be_taller && width_ == 64 && 0.88 * duration(3) < duration(2)) groups_ = 3;
  }

  [[nodiscard]] TemplateCall& call() { return call_; }
  [[nodiscard]] int rows() const { return 64 * groups_; }

  EmittedTemplate write(const std::string& name, const Variation& variation, const std::string& functions) && {
    const int stages = depth_ + width_ > 128 ? 2 : 4;
    const int shared_bytes = (rows() + stages * kBlockKeys) * (depth_ + width_) * 2 + (2 * stages + groups_ + 1) * 16;
    const int threads = 128 * (groups_ + 1);
    emitted_.schedule = concat("attention, wgmma, ", rows(), " queries a tile", variation.words);

    CodeWriter body;
    body.open();
    body.line("const auto score = [&](bool& faults, float scaled, ", kPoint, ") { return ",
              variation.score.empty() ? "scaled" : variation.score, "; };");
    body.line("const auto keeps = [&](bool& faults, ", kPoint, ") { return ",
              variation.keeps.empty() ? "true" : variation.keeps, "; };");
    body.line("using Rules = fb::Rules<", variation.score.empty() && x_.scale > 0 ? "false" : "true",
              ", decltype(score), decltype(keeps)>;");
    body.line("using Attention = fb::HopperAttention<", call_.type_of(x_.query), ", ", depth_, ", ", width_, ", ",
              groups_, ", ", stages, ", ", variation.keys_type, ", Rules>;");
    body.line("static_assert(Attention::kThreads == ", threads, " && Attention::kSharedBytes == ", shared_bytes, ");");
    body.open("const Attention attention");
    for (const std::string& field : fields(variation)) body.line(field, ",");
    body.close(";");
    body.line("attention.run();");
    body.close();

    emitted_.code.name = name;
    emitted_.code.device = Device::Cuda;
    emitted_.code.block_threads = threads;
    emitted_.code.needs.shared_bytes = shared_bytes;
    emitted_.code.needs.needs_exact_chip = true;
    emitted_.launch.work = min(tiles(groups_), target_.multiprocessors);
    emitted_.source = concat("// ", emitted_.schedule, "\n#include \"flyback/hopper_attention.cuh\"\n", functions,
                             "\nextern \"C\" __global__ void __launch_bounds__(", threads, ", 1) ", name, "(",
                             call_.declarations(), ") ", body.text());
    return std::move(emitted_);
  }

 private:
  [[nodiscard]] Expr tiles(int groups) const {
    const Shape& sizes = x_.query.layout.sizes;
    return sizes[0] * sizes[1] * ceil_div(sizes[2], 64 * groups);
  }

  // In the time of one warpgroup's tile.
  [[nodiscard]] double duration(int groups) const {
    return static_cast<double>(groups * ceil_div(tiles(groups).hint(), target_.multiprocessors).constant());
  }

  std::string heads(const char* name, const TensorRef& tensor, int box_rows, bool is_written = false) {
    constexpr int kAnyStride = 8;
    Shape sizes = tensor.layout.sizes;
    std::vector<Expr> strides(tensor.layout.strides.begin(), tensor.layout.strides.end() - 1);
    for (std::size_t dim = 0; dim < strides.size(); ++dim) {
      if (strides[dim] == 0) sizes[dim] = 1;
      if (sizes[dim] == 1) strides[dim] = kAnyStride;
    }
    return concat('{', call_.map(name, tensor, sizes, strides, box_rows, 64, is_written),
                  sizes[0] == 1 ? ", false" : ", true", sizes[1] == 1 ? ", false}" : ", true}");
  }

  std::string row_results(const char* name, int buffer, double factor) {
    if (buffer < 0) return "{}";
    return concat('{', call_.pointer(name, {buffer, program_.buffers[buffer].layout}, {}, true), ", ",
                  c_literal(convert(factor, DType::Float32), DType::Float32), '}');
  }

  std::vector<std::string> fields(const Variation& variation) {
    const Shape& query = x_.query.layout.sizes;
    const Shape& key = x_.key.layout.sizes;
    return {heads("queries", x_.query, rows()),
            heads("keys", x_.key, kBlockKeys),
            heads("values", x_.value, kBlockKeys),
            heads("result", result_, 64, true),
            concat('{', call_.extents({query[0], query[1], key[1], query[2], key[2]}), '}'),
            c_literal(convert(x_.scale, DType::Float32), DType::Float32),
            variation.keys,
            concat("{score, keeps, ", variation.fault_word, '}'),
            row_results("log_sums", x_.log_sums, variation.log_factor),
            row_results("maxima", x_.maxima, variation.log_factor)};
  }

  const FusedAttention& x_;
  TensorRef result_;
  const Program& program_;
  const Target& target_;
  int depth_;
  int width_;
  int groups_ = 2;
  EmittedTemplate emitted_;
  TemplateCall call_{emitted_, program_.buffers};
};

// Writes the function, and returns a call of it.
std::string write_function(CodeWriter& code, TemplateCall& call, const std::string& name, Kernel kernel,
                           bool takes_score, const Specialiser& known) {
  const Specialised function = known.keeping_axes(std::move(kernel));
  const int result = function.kernel.writes[0].value;
  std::vector<std::string> given{"batch", "head", "query", "key"};
  if (takes_score) given.insert(given.begin(), "scaled");
  std::vector<std::string> formals = declare(function.parameters, false);
  formals.insert(formals.begin(), concat("bool& faults, ", takes_score ? "float scaled, " : "", kPoint));
  code.line();
  code.open("FB_INLINE ", takes_score ? "float " : "bool ", name, "(", join(formals), ")");
  name_sizes(code, function.parameters);
  Specialisation with_faults = function.parameters;
  with_faults.push_back({Parameter::Kind::Faults, DType::Int32, false, {}});
  CudaSchedule schedule;
  schedule.kernel = function.kernel;
  Divisors divisors(false);
  RegionWriter writer(code, schedule, with_faults, divisors);
  writer.supply([&](int number) { return given.at(number); }, false);
  writer.write({}, {{result}, {}, {}});
  code.line("return ", writer.value(result), ";");
  code.close();
  std::vector<std::string> arguments = call.arguments_for(function);
  arguments.insert(arguments.begin(), concat("faults, ", join(given)));
  return concat(name, '(', join(arguments), ')');
}

std::string block_table(TemplateCall& call, const char* name, const std::optional<TensorRef>& table) {
  if (!table) return "{}";
  Layout layout = table->layout;
  layout.sizes.resize(4, 1);
  layout.strides.resize(4, 0);
  const std::string data = call.pointer(name, *table);
  const std::string sizes = call.extents(layout.sizes);
  return concat('{', data, ", ", sizes, ", ", join(layout.strides, ", ", [&](const Expr& x) { return call.size(x); }),
                '}');
}

}  // namespace
}  // namespace cuda

EmittedTemplate emit_hopper_attention(const FusedAttention& attention, const Program& program, const Target& target) {
  cuda::AttentionWriter writer(attention, program, target, !attention.mask && !attention.is_causal);
  cuda::TemplateCall& call = writer.call();
  cuda::Variation variation{
      concat("fb::DenseKeys<", writer.rows(), ", fb::Masked::", attention.is_causal ? "Later>" : "None>")};
  variation.words = concat(attention.is_causal ? ", causal" : "", attention.mask ? ", masked" : "");
  if (attention.is_causal) variation.keeps = "key <= query";
  if (const std::optional<TensorRef>& mask = attention.mask) {
    std::string element = call.pointer("mask", *mask) + "[";
    for (int dim = 0; const char* coordinate : {"batch", "head", "query", "key"}) {
      element += concat(dim > 0 ? " + " : "", "fb::i64{", coordinate, "} * ", call.size(mask->layout.strides[dim]));
      ++dim;
    }
    variation.score = concat("fb::add_mask(scaled, ", element, "])");
  }
  return std::move(writer).write("fused_attention", variation, "");
}

EmittedTemplate emit_hopper_attention(const FlexAttention& attention, const Program& program, const Specialiser& known,
                                      const Target& target, bool reports_faults) {
  cuda::AttentionWriter writer(attention.operands, program, target, false);
  cuda::TemplateCall& call = writer.call();
  cuda::Variation variation{concat("fb::DenseKeys<128, fb::Masked::", attention.mask_mod ? "Any>" : "None>")};
  variation.log_factor = std::numbers::log2e;
  if (const std::optional<ListedBlocks>& blocks = attention.blocks) {
    variation.keys_type = "fb::ListedKeys";
    const std::vector<std::string> tables{cuda::block_table(call, "partial_counts", blocks->partial_counts),
                                          cuda::block_table(call, "partial", blocks->partial),
                                          cuda::block_table(call, "full_counts", blocks->full_counts),
                                          cuda::block_table(call, "full", blocks->full)};
    variation.keys = concat('{', join(tables), ", ", blocks->rows, ", ", blocks->keys / cuda::kBlockKeys, '}');
  }
  CodeWriter functions;
  if (attention.score_mod)
    variation.score = cuda::write_function(functions, call, "score_mod", *attention.score_mod, true, known);
  if (attention.mask_mod)
    variation.keeps = cuda::write_function(functions, call, "mask_mod", *attention.mask_mod, false, known);
  if (reports_faults) variation.fault_word = call.fault_word();
  variation.words = concat(attention.score_mod ? ", score_mod" : "", attention.mask_mod ? ", mask_mod" : "",
                           attention.blocks ? ", listed blocks" : "");
  return std::move(writer).write("fused_flex_attention", variation, functions.text());
}

}  // namespace flyback

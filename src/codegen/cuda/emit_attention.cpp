#include "codegen/cuda/emit_attention.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "codegen/c_text.h"
#include "codegen/cuda/region.h"
#include "support/rounding.h"

namespace flyback {
namespace {

// As in the kernels' headers, which the generated source asserts.
constexpr int kStreamingWarps = 4;
constexpr int kStreamingRows = 64;
constexpr int kShortRows = 16;
constexpr int kWarpKeys = 16;

// The short kernel reads the keys and values again for every 16 rows, and L2 gives about this much in the 3 us by which
// the streaming kernel is slower to start and end.
constexpr std::int64_t kMostShortBytes = 16 << 20;
// A cache's length, however short it was when it was traced.
constexpr std::int64_t kGrownKeys = 1024;
constexpr std::int64_t kLargestCluster = 8;

// One of the two kernels, with its launch.
struct Form {
  std::string header;
  std::string type;
  std::string more_arguments;  // of the template
  int warps;
  int rows;  // of a block
  int cluster;
  Expr blocks;
  std::string schedule;
};

Form streaming_form(const FusedAttention& x) {
  const Shape& sizes = x.query.layout.sizes;
  return {.header = "attention",
          .type = "Attention",
          .more_arguments = "",
          .warps = kStreamingWarps,
          .rows = kStreamingRows,
          .cluster = 1,
          .blocks = sizes[0] * sizes[1] * ceil_div(sizes[2], kStreamingRows),
          .schedule = concat(kStreamingRows, " queries a block")};
}

// Nothing unless it suits every size that the symbols may take.
std::optional<Form> short_form(const FusedAttention& x, const Target& target) {
  const Shape& sizes = x.query.layout.sizes;
  const Expr& key_heads = x.key.layout.sizes[1];
  const Expr& keys = x.key.layout.sizes[2];
  const std::int64_t width = x.value.layout.sizes[3].constant();
  if (!(sizes[1] * sizes[2]).is_constant() || !key_heads.is_constant() || key_heads == 0) return std::nullopt;
  const Expr tiles_a_head = ceil_div(floor_div(sizes[1], key_heads) * sizes[2], kShortRows);
  const Expr tiles = sizes[0] * key_heads * tiles_a_head;
  const Expr bytes = tiles * keys * (sizes[3] + width) * 2;
  if (tiles_a_head != 1 && !proves_le(bytes, kMostShortBytes)) return std::nullopt;

  const std::int64_t expected_keys = keys.is_constant() ? keys.constant() : std::max(keys.hint(), kGrownKeys);
  const auto parts = [](std::int64_t all, std::int64_t each) {
    return std::max<std::int64_t>(divide_up(all, each), 1);
  };
  const std::int64_t steps = parts(expected_keys, kWarpKeys);
  const std::int64_t most_warps = width <= 64 && sizes[3].constant() <= 64 ? 8 : 4;  // by shared memory and registers
  // A cluster's barrier costs about as much as a warp's second step.
  std::int64_t cluster = 1;
  while (target.compute_capability >= 90 && steps > 2 * most_warps && cluster * most_warps < steps &&
         cluster < kLargestCluster && 2 * cluster * tiles.hint() <= target.multiprocessors) {
    cluster *= 2;
  }
  const std::int64_t warps = parts(steps, cluster * parts(steps, cluster * most_warps));
  return Form{.header = "short_attention",
              .type = "ShortAttention",
              .more_arguments = concat(", ", warps, ", ", cluster),
              .warps = static_cast<int>(warps),
              .rows = kShortRows,
              .cluster = static_cast<int>(cluster),
              .blocks = tiles * cluster,
              .schedule = concat("keys over ", warps, " warps", cluster > 1 ? concat(" of ", cluster, " blocks") : "")};
}

class AttentionWriter {
 public:
  AttentionWriter(const std::vector<ProgramBuffer>& buffers, const std::function<bool(int)>& is_aligned,
                  const Target& target)
      : buffers_(buffers), is_aligned_(is_aligned), target_(target) {}

  EmittedTemplate write(const FusedAttention& x) && {
    const bool is_aligned = is_aligned_(x.query.buffer) && is_aligned_(x.key.buffer) && is_aligned_(x.value.buffer);
    const Form form = (is_aligned ? short_form(x, target_) : std::nullopt).value_or(streaming_form(x));
    emitted_.code.name = "fused_attention";
    emitted_.code.device = Device::Cuda;
    emitted_.code.block_threads = 32 * form.warps;
    emitted_.code.needs.cluster[0] = form.cluster;
    emitted_.code.needs.starts_early = target_.compute_capability >= 90;
    emitted_.launch.work = form.blocks;
    emitted_.schedule = concat("attention, ", form.schedule, x.is_causal ? ", causal" : "", x.mask ? ", masked" : "");
    const std::vector<std::string> lines = fields(x);

    CodeWriter code;
    code.line("// ", emitted_.schedule);
    code.line("#include \"flyback/", form.header, ".cuh\"");
    code.line();
    code.line("using Attention = fb::", form.type, "<", call_.type_of(x.query), ", ",
              x.mask ? call_.type_of(*x.mask) : "fb::NoMask", ", ", x.query.layout.sizes[3], ", ",
              x.value.layout.sizes[3], ", ", x.is_causal ? "true" : "false", form.more_arguments, ">;");
    code.line("static_assert(Attention::kThreads == ", emitted_.code.block_threads,
              " && Attention::kRows == ", form.rows, ");");
    code.line();
    code.line("extern \"C\" __global__ void __launch_bounds__(Attention::kThreads, Attention::kResidentBlocks)");
    code.open(emitted_.code.name, "(", call_.declarations(), ")");
    code.line("Attention attention{};");
    for (const std::string& line : lines) code.line("attention.x.", line, ";");
    if (emitted_.code.needs.starts_early) code.line("fb::wait_for_earlier_kernels();");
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
    set("heads", call_.size(x.query.layout.sizes[1]));
    set("key_heads", call_.size(x.key.layout.sizes[1]));
    set("queries", call_.size(x.query.layout.sizes[2]));
    set("keys", call_.size(x.key.layout.sizes[2]));
    set("scale", c_literal(convert(x.scale, DType::Float32), DType::Float32));
    return lines;
  }

  std::string tensor(const char* name, const TensorRef& ref, Assumptions assumed, bool is_written = false) {
    std::string text = "{" + call_.pointer(name, ref, assumed, is_written);
    for (const Expr& stride : ref.layout.strides) text += ", " + call_.size(stride);
    return concat(text, assumed.multiple_of_16 ? ", true}" : ", false}");
  }

  const std::vector<ProgramBuffer>& buffers_;
  const std::function<bool(int)>& is_aligned_;
  const Target& target_;
  EmittedTemplate emitted_;
  cuda::TemplateCall call_{emitted_, buffers_};
};

}  // namespace

EmittedTemplate emit_attention(const FusedAttention& attention, const std::vector<ProgramBuffer>& buffers,
                               const std::function<bool(int)>& is_aligned, const Target& target) {
  return AttentionWriter(buffers, is_aligned, target).write(attention);
}

}  // namespace flyback

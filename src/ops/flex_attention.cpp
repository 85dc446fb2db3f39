#include "ops/flex_attention.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "ops/table.h"
#include "ops/tma_operands.h"
#include "schedule/point_function.h"
#include "support/log.h"

namespace flyback {
namespace {

constexpr std::string_view kFlexOp = "flyback.flex_attention";
constexpr int kBlockSide = 128;
constexpr int kTables = 4;
constexpr int kScoreInputs = 5;  // the score, batch, head, query and key
constexpr int kMaskInputs = 4;

// Positions among the arguments of higher_order.flex_attention.
enum Position : std::uint8_t { kQuery, kKey, kValue, kBlockMask = 4, kScale, kScoreCaptures = 7, kMaskCaptures };
// A BlockMask starts with two lengths and then its tables, and ends with its blocks' sides and its function.
constexpr int kFirstTable = 2;

const Argument::List& list_at(const AtenNode& node, Position position) {
  return std::get<Argument::List>(node.arguments.at(position).argument.value);
}

// Of a block's queries and keys. 0 unless the template's blocks divide both.
std::pair<int, int> block_sides(const AtenNode& node) {
  constexpr std::int64_t kNoBlocks = 1 << 30;  // what PyTorch passes when there is no mask
  const Argument::List& mask = list_at(node, kBlockMask);
  const auto side = [&](std::size_t from_end) {
    const auto* value = std::get_if<std::int64_t>(&mask[mask.size() - from_end].value);
    return value != nullptr && *value > 0 && *value < kNoBlocks && *value % kBlockSide == 0 ? static_cast<int>(*value)
                                                                                            : 0;
  };
  return side(3) > 0 && side(2) > 0 ? std::pair(side(3), side(2)) : std::pair(0, 0);
}

// The call's operands are the query, key and value, the tables, and then what the two functions capture.
void read_functions(const AtenNode& node, const HostCall& call, FlexAttention& flex) {
  const auto captured = std::span(call.operands).subspan(3 + kTables);
  const std::size_t of_score = list_at(node, kScoreCaptures).size();
  flex.score_mod = as_point_function(*node.functions[0], kScoreInputs, captured.first(of_score));
  flex.mask_mod = as_point_function(*node.functions[1], kMaskInputs, captured.subspan(of_score));
  require(flex.mask_mod && flex.mask_mod->writes[0].storage == DType::Bool, "its mask_mod gives no bool");
  const Instr& kept = flex.mask_mod->body[flex.mask_mod->writes[0].value];
  if (kept.kind == InstrKind::Constant && kept.value == Scalar(std::int64_t{1})) flex.mask_mod.reset();
}

Operand table(const Site& s, int number) {
  const Argument& argument = s.list(kBlockMask)[kFirstTable + number];
  const bool is_missing = std::holds_alternative<std::monostate>(argument.value);
  if (block_sides(s.node()).first == 0 || (is_missing && number >= 2)) return {};
  const Value entries = s.tensor_of(argument);
  const auto has_some = [](const Expr& size) { return proves_le(1, size); };
  require(entries.dtype() == DType::Int32 && entries.node().device == Device::Cuda &&
              entries.rank() == 3 + number % 2 && std::ranges::all_of(entries.sizes(), has_some),
          "its block mask has an unexpected table");
  return s.tensors().lend(std::get<ValueRef>(argument.value).value);
}

Operand capture(const Site& s, const Argument& argument) {
  if (const auto* ref = std::get_if<ValueRef>(&argument.value)) return s.tensors().lend(ref->value);
  if (const auto* integer = std::get_if<std::int64_t>(&argument.value)) return Expr(*integer);
  require(std::holds_alternative<Expr>(argument.value), "its function captures neither a tensor nor an integer");
  return std::get<Expr>(argument.value);
}

void require_covered(const Site& s) {
  require(s.on_gpu() && s.tensors().templates() != Templates::Never, "only Hopper's template has this attention");
  require(s.node().functions.size() == 2 && s.node().arguments.size() == kMaskCaptures + 1 &&
              s.list(kBlockMask).size() >= kFirstTable + kTables + 3 && s.is_number(kScale),
          "its arguments are not ones that flyback knows");
  for (const Position position : {kQuery, kKey, kValue}) {
    const AtenValue& x = s.meta(position);
    require(is_half(x.dtype) && x.dtype == s.dtype(), "it is not of one half-precision type");
    require(x.layout.sizes.size() == 4 && is_fused_row(x.layout.sizes[3]),
            "its heads are not a multiple of 8 up to 128");
  }
  const Shape& query = s.meta(kQuery).layout.sizes;
  const Shape& key = s.meta(kKey).layout.sizes;
  const Shape& value = s.meta(kValue).layout.sizes;
  require(std::equal(key.begin(), key.end() - 1, value.begin()) && key[3] == query[3] &&
              (key[0] == 1 || key[0] == query[0]) && is_multiple(query[1], key[1]) && proves_le(1, key[2]),
          "its operands' sizes may not agree");
}

Values flex_attention(const Site& s) {
  require_covered(s);
  HostCall call{s.builder().origin(), std::string(kFlexOp), true, {}, {}};
  for (const Position position : {kQuery, kKey, kValue}) {
    const Value x = s.tensor(position);
    call.operands.emplace_back(place_for_tma(s, x, place_beneath(x), 3));
  }
  for (int number = 0; number < kTables; ++number) call.operands.push_back(table(s, number));
  for (const Position position : {kScoreCaptures, kMaskCaptures}) {
    for (const Argument& argument : s.list(position)) call.operands.push_back(capture(s, argument));
  }
  FlexAttention trial;
  read_functions(s.node(), call, trial);
  const bool has_tables = !std::holds_alternative<std::monostate>(s.list(kBlockMask)[kFirstTable].value);
  if (has_tables && block_sides(s.node()).first == 0 && !trial.mask_mod) {
    warn(
        "flex_attention ignores a BlockMask's tables, as eager does, unless its blocks' sides are multiples of 128. "
        "This one has no mask_mod, so nothing is masked.");
  }

  const Layout& traced = s.result().layout;
  const bool keeps_strides = traced.strides[3] == 1 && is_dense(traced);
  std::vector<bool> wanted;
  for (const int result : std::span(s.node().results).subspan(1)) wanted.push_back(s.tensors().is_used(result));
  Values results = call_attention(
      s, std::move(call), {traced.sizes, keeps_strides ? traced.strides : contiguous_strides(traced.sizes), 0}, wanted);
  for (std::size_t k = 1; k < results.size(); ++k) {
    if (!wanted[k - 1]) results[k] = s.zeros(k);
  }
  return results;
}

}  // namespace

std::optional<FlexAttention> as_flex_attention(const HostCall& call, const AtenGraph& aten) {
  if (call.op != kFlexOp) return std::nullopt;
  const AtenNode& node = aten.nodes[call.callee];
  const auto tensor = [&](int position) {
    const auto* found = std::get_if<TensorRef>(&call.operands[position]);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  };
  FlexAttention flex;
  flex.operands = operands_of_attention(call);
  flex.operands.scale = as_scale(node.arguments[kScale].argument).value();
  read_functions(node, call, flex);
  if (const auto [rows, keys] = block_sides(node); rows > 0) {
    flex.blocks = ListedBlocks{*tensor(3), *tensor(4), tensor(5), tensor(6), rows, keys};
  }
  return flex;
}

void add_flex_attention(Table& table) { table.add("higher_order.flex_attention", flex_attention); }

}  // namespace flyback

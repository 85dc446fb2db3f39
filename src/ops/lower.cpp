#include "ops/lower.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "ops/attention.h"
#include "ops/host_call.h"
#include "ops/random.h"
#include "ops/table.h"
#include "ops/user_kernels.h"
#include "support/error.h"

namespace flyback {
namespace {

using Kind = AtenValue::Kind;

constexpr std::string_view kCopyInPlace = "aten.copy_.default";

// These only inform tracing.
constexpr std::array<std::string_view, 3> kNoOps{"aten._assert_tensor_metadata.default",
                                                 "aten.sym_constrain_range.default",
                                                 "aten.sym_constrain_range_for_size.default"};

bool is_no_op(const AtenNode& node) { return std::ranges::find(kNoOps, node.op) != kNoOps.end(); }

// Besides views.
constexpr std::array<std::string_view, 6> kFloat8Ops{
    "aten._to_copy.default",      "prims.convert_element_type.default", "aten._scaled_mm.default",
    "aten._scaled_mm_v2.default", "aten._scaled_grouped_mm.default",    "aten._scaled_grouped_mm_v2.default"};

bool takes_float8(const Site& site) {
  const Lowering* lowering = lowerings().find(site.node().op);
  return site.tensors().templates() != Templates::Never &&
         ((lowering != nullptr && lowering->is_view) || std::ranges::count(kFloat8Ops, site.node().op) > 0);
}

void require_plain(const Site& site, const AtenValue& value) {
  require(value.kind != Kind::Object, "it takes or gives a value that only PyTorch understands");
  if (value.kind != Kind::Tensor) return;
  const bool is_known =
      is_float8(value.dtype) ? value.device == Device::Cuda && takes_float8(site) : value.dtype != DType::Other;
  require(is_known, "it has a dtype that flyback does not compute in");
  require(value.device != Device::Other, "it has a tensor on a device that flyback does not compile for");
}

// What every lowering takes for granted.
void require_lowerable(const Site& site, const std::vector<int>& operands) {
  const Tensors& tensors = site.tensors();
  const Device device = site.device();
  for (int operand : operands) require_plain(site, tensors[operand]);
  for (int result : site.node().results) {
    const AtenValue& value = tensors[result];
    require_plain(site, value);
    require(value.kind != Kind::Integer, "it gives an integer");
    if (value.kind != Kind::Tensor) continue;
    require(!is_float8(value.dtype) || !is_empty(value.layout.sizes), "its float8 result is empty");
    const int root = tensors.root_for(result, operands);
    require(value.device == device, "it mixes devices");
    require(value.dtype == tensors[root].dtype, "it views memory as another dtype");
    require(tensors.is_known(tensors.layout_within(result, root)), "the size of its result depends on data");
    require(root != result || !has_repeated_elements(value.layout), "the elements of its result overlap");
  }
  require(!site.flag("pin_memory"), "it asks for pinned memory");
}

// as_strided counts from the start of the storage and may reach outside its operand.
void require_inside_root(const Site& site, int root) {
  const Tensors& tensors = site.tensors();
  const Layout whole = tensors.buffer_for(root).layout;
  const Layout part = tensors.layout_within(site.node().results[0], root);
  require(!site.has("storage_offset") || !tensors.is_borrowed(root), "it names an offset in an input's storage");
  require(is_dense(whole) && proves_le(0, part.offset) &&
              proves_le(part.offset + span_of({part.sizes, part.strides, 0}), product(whole.sizes)),
          "it may reach outside its operand");
}

class Driver {
 public:
  Driver(const AtenGraph& aten, const Facts& facts, const Target& target, Templates templates)
      : aten_(aten),
        random_(aten, facts, target, builder_),
        tensors_(aten, builder_, random_, has_templates(target) ? templates : Templates::Never),
        user_kernels_(tensors_) {}

  // Given a reason to keep eager's order, every node becomes a host call.
  Lowered run(const std::optional<std::string>& eager_reason) && {
    Graph& graph = lowered_.graph;
    for (int value : aten_.inputs) graph.inputs.push_back(tensors_.define_input(value));
    random_.start_run();
    for (int position = 0; position < std::ssize(aten_.nodes); ++position) {
      builder_.set_origin(position);
      if (is_no_op(aten_.nodes[position])) continue;
      if (eager_reason) {
        fall_back(position, *eager_reason);
      } else {
        lower_node(position);
      }
    }
    for (std::size_t k = 0; k < aten_.outputs.size(); ++k) graph.outputs.push_back(lower_output(k));
    tensors_.add_updates();
    graph.nodes = std::move(builder_).finish();
    lowered_.multiprocessors_symbol = random_.finish(graph);
    return std::move(lowered_);
  }

 private:
  void lower_node(int position) {
    const AtenNode& node = aten_.nodes[position];
    if (node.op == kCopyInPlace) return lower_copy(node);
    if (node.mutates) throw NeedsEagerOrder{concat("the graph has ", node.op, ", which writes to a tensor")};

    std::string reason = "it has no lowering";
    try {
      if (node.user_kernel) return user_kernels_.lower(position);
      if (user_kernels_.lower_write_back(node)) return;
      if (const std::optional<AtenNode> whole = as_own_attention(tensors_, node)) {
        return apply_lowering(*lowerings().find(whole->op), *whole);
      }
      if (const Lowering* lowering = lowerings().find(node.op)) return apply_lowering(*lowering, node);
    } catch (const Declined& declined) {
      reason = declined.what();
    }
    if (is_library_op(node.op) && !aten_.standalone) return add_host_call(tensors_, position, true);
    fall_back(position, std::move(reason));
  }

  void fall_back(int position, std::string reason) {
    add_host_call(tensors_, position, false);
    if (is_collective(aten_.nodes[position].op) && !aten_.standalone) return;
    lowered_.fallbacks.push_back({position, std::move(reason)});
  }

  void apply_lowering(const Lowering& lowering, const AtenNode& node) {
    const Site site(tensors_, node);
    const std::vector<int> operands = operands_of(node);
    require_lowerable(site, operands);

    const int first_root = tensors_.root_for(node.results[0], operands);
    const bool is_view = lowering.is_view && first_root != node.results[0];
    const Values values = is_view ? lower_view(lowering, site, first_root) : lower_computation(lowering, site);
    for (std::size_t k = 0; k < values.size(); ++k) {
      const int result = node.results[k];
      if (tensors_[result].kind != Kind::Tensor) continue;
      tensors_.define(result, values[k].id(), tensors_.root_for(result, operands));
    }
  }

  static Values lower_computation(const Lowering& lowering, const Site& site) {
    const bool is_void = site.node().results.size() == 1 && is_empty(site.shape());
    return is_void ? Values{site.zeros()} : lowering.run(site);
  }

  // An index map keeps a computed root out of memory. Strides serve every view, and need no division.
  Values lower_view(const Lowering& lowering, const Site& site, int root) {
    if (site.node().op == "aten.as_strided.default") require_inside_root(site, root);
    if (!tensors_.lies_in_memory(root)) {
      try {
        return lower_computation(lowering, site);
      } catch (const Declined&) {  // NOLINT(bugprone-empty-catch): the root goes to memory instead
      }
    }
    Values values;
    for (int result : site.node().results) values.emplace_back(builder_, tensors_.read_strided(result, root));
    return values;
  }

  void lower_copy(const AtenNode& node) {
    // The node may list no result, so the target stands in for one.
    AtenNode copy = node;
    copy.results = {Site(tensors_, node).value_of(0)};
    const int target = copy.results[0];
    try {
      const Site site(tensors_, copy);
      require_lowerable(site, operands_of(node));
      tensors_.overwrite(target, lowerings().find("aten.copy.default")->run(site)[0].id());
    } catch (const Declined& declined) {
      throw NeedsEagerOrder{concat("the graph has an in-place copy that PyTorch must run: ", declined.what())};
    }
    const int root = tensors_.root_of(target);
    for (int result : node.results) {
      if (result == target || tensors_[result].kind != Kind::Tensor) continue;
      tensors_.define(result, tensors_.read(target), root);
    }
  }

  Operand lower_output(std::size_t position) {
    const Argument& output = aten_.outputs[position];
    if (const auto* ref = std::get_if<ValueRef>(&output.value)) {
      if (const auto base = aten_.views_of_inputs.find(position); base != aten_.views_of_inputs.end()) {
        if (auto view = tensors_.as_view_of(ref->value, aten_.inputs.at(base->second))) return *std::move(view);
      }
      builder_.set_origin(-1);
      return tensors_.output(ref->value);
    }
    if (const auto* size = std::get_if<Expr>(&output.value)) return *size;
    if (const auto* integer = std::get_if<std::int64_t>(&output.value)) return Expr(*integer);
    FLYBACK_ASSERT(std::holds_alternative<std::monostate>(output.value), "an output is of an unexpected kind");
    return {};
  }

  const AtenGraph& aten_;
  GraphBuilder builder_;
  RandomStream random_;
  Tensors tensors_;
  UserKernels user_kernels_;
  Lowered lowered_;
};

}  // namespace

Lowered lower(const AtenGraph& aten, const Facts& facts, const Target& target, Templates templates) {
  try {
    return Driver(aten, facts, target, templates).run(std::nullopt);
  } catch (const NeedsEagerOrder& needs) {
    return Driver(aten, facts, target, templates).run(needs.what());
  }
}

}  // namespace flyback

#include "ops/table.h"

#include <algorithm>

#include "support/error.h"

namespace flyback {
namespace {

// Sizes may differ in form from PyTorch's, which has simplified its own under guards.
Value conform(Value x, const AtenValue& expected) {
  require(!x.is_literal(), "one of its results is not covered");
  const Shape& sizes = expected.layout.sizes;
  x = narrow(x, expected.dtype);
  if (x.sizes() == sizes) return x;
  if (!std::ranges::equal(x.sizes(), sizes, {}, &Expr::hint, &Expr::hint)) {
    decline("it gives the shape [", join(x.sizes()), "] and PyTorch [", join(sizes), "]");
  }
  return view(x, sizes, coordinates(sizes));
}

}  // namespace

Values Lowering::run(const Site& site) const {
  Values values = one != nullptr ? Values{one(site)} : many(site);
  require(values.size() == site.node().results.size(), "it has an unexpected number of results");
  for (std::size_t k = 0; k < values.size(); ++k) {
    if (site.result(k).kind != AtenValue::Kind::Tensor) continue;
    values[k] = is_empty(site.shape(k)) ? site.zeros(k) : conform(values[k], site.result(k));
  }
  return values;
}

void Table::insert(std::string_view names, const Lowering& lowering) {
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const auto dots = std::ranges::count(name, '.');
    const std::string op =
        concat(dots < 2 && !name.starts_with("higher_order.") ? "aten." : "", name, dots == 0 ? ".default" : "");
    const bool is_new = entries_.emplace(op, lowering).second;
    FLYBACK_ASSERT(is_new, op, " has two lowerings");
  }
}

const Lowering* Table::find(const std::string& op) const {
  const auto found = entries_.find(op);
  return found == entries_.end() ? nullptr : &found->second;
}

const Table& lowerings() {
  static const Table kTable = [] {
    Table table;
    for (auto add_family : {add_activations,
                            add_attention,
                            add_bessel,
                            add_convolution,
                            add_factories,
                            add_flex_attention,
                            add_foreach,
                            add_grid_sampling,
                            add_indexing,
                            add_losses,
                            add_matmul,
                            add_norms,
                            add_patches,
                            add_pointwise,
                            add_polynomials,
                            add_pooling,
                            add_rearrangements,
                            add_reductions,
                            add_scans,
                            add_scatters,
                            add_searching,
                            add_special,
                            add_template_products,
                            add_upsampling,
                            add_views,
                            add_random}) {
      add_family(table);
    }
    return table;
  }();
  return kTable;
}

}  // namespace flyback

#include "runtime/size_table.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace flyback {

SizeTable::SizeTable(int symbol_count) : symbol_stages_(symbol_count, kUndefined), initial_values_(symbol_count) {}

int SizeTable::begin_stage() {
  stages_.emplace_back();
  return static_cast<int>(stages_.size()) - 1;
}

bool SizeTable::is_defined(int symbol) const {
  FLYBACK_ASSERT(symbol >= 0 && std::cmp_less(symbol, symbol_stages_.size()), "the plan has no symbol s", symbol);
  return symbol_stages_[symbol] != kUndefined;
}

void SizeTable::define(int symbol) { symbol_stages_[symbol] = static_cast<int>(stages_.size()) - 1; }

LayoutSlots SizeTable::add(const Layout& layout) {
  FLYBACK_ASSERT(layout.sizes.size() == layout.strides.size(), "a layout needs a stride for each size");
  return {add_run(layout.sizes), add_run(layout.strides), add(layout.offset),
          static_cast<std::uint32_t>(layout.sizes.size())};
}

void SizeTable::evaluate(int stage, std::span<std::int64_t> values) const {
  for (const Formula& formula : stages_[stage]) values[formula.slot] = formula.size.evaluate(values);
}

std::size_t SizeTable::HashRun::operator()(const std::vector<Expr>& run) const {
  std::size_t hash = run.size();
  for (const Expr& size : run) hash = hash * 1000003 + size.hash();
  return hash;
}

SizeSlot SizeTable::add_run(const std::vector<Expr>& run) {
  const auto [entry, is_new] = runs_.try_emplace(run, static_cast<SizeSlot>(initial_values_.size()));
  if (!is_new) return entry->second;
  for (const Expr& size : run) {
    if (!size.is_constant()) stages_[stage_of(size)].push_back({static_cast<SizeSlot>(initial_values_.size()), size});
    initial_values_.push_back(size.constant());
  }
  return entry->second;
}

int SizeTable::stage_of(const Expr& size) const {
  int stage = 0;
  size.for_each_atom([&](const Atom& atom) {
    if (!atom.is_leaf()) return;
    FLYBACK_ASSERT(atom.kind == AtomKind::Symbol && is_defined(atom.id), "the plan uses ", size, " before it is known");
    stage = std::max(stage, symbol_stages_[atom.id]);
  });
  return stage;
}

}  // namespace flyback

// Every size that a plan uses, laid out in one array so that a step reads its sizes with no arithmetic.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "plan/layout.h"

namespace flyback {

// A place in the array. The first places hold the symbols, by id.
using SizeSlot = std::uint32_t;

struct LayoutSlots {
  SizeSlot sizes = 0;  // the first of `rank` places
  SizeSlot strides = 0;
  SizeSlot offset = 0;
  std::uint32_t rank = 0;
};

// Symbols get their values in stages: the inputs, then each host call. A size is worked out at the stage that completes
// its symbols, and a constant never.
class SizeTable {
 public:
  explicit SizeTable(int symbol_count);

  int begin_stage();
  [[nodiscard]] bool is_defined(int symbol) const;
  void define(int symbol);  // in the latest stage

  // Their symbols must be defined.
  SizeSlot add(const Expr& size) { return add_run({size}); }
  LayoutSlots add(const Layout& layout);

  // The array, with its constants in place.
  [[nodiscard]] const std::vector<std::int64_t>& initial_values() const { return initial_values_; }
  void evaluate(int stage, std::span<std::int64_t> values) const;

 private:
  struct Formula {
    SizeSlot slot;
    Expr size;
  };
  struct HashRun {
    std::size_t operator()(const std::vector<Expr>& run) const;
  };
  static constexpr int kUndefined = -1;

  SizeSlot add_run(const std::vector<Expr>& run);
  [[nodiscard]] int stage_of(const Expr& size) const;

  std::vector<int> symbol_stages_;
  std::vector<std::int64_t> initial_values_;
  std::vector<std::vector<Formula>> stages_;
  std::unordered_map<std::vector<Expr>, SizeSlot, HashRun> runs_;
};

// One run's copy of the array.
class SizeValues {
 public:
  explicit SizeValues(const SizeTable& table) : table_(table), values_(table.initial_values()) {}

  void set_symbol(int symbol, std::int64_t value) {
    is_stale_ |= values_[symbol] != value;
    values_[symbol] = value;
  }

  // The inputs' stage is skipped if no symbol has changed since the run before.
  void evaluate(int stage) {
    if (stage == 0 && !is_stale_) return;
    table_.evaluate(stage, values_);
    if (stage == 0) is_stale_ = false;
  }

  std::int64_t operator[](SizeSlot slot) const { return values_[slot]; }
  [[nodiscard]] std::int64_t value_of(const Expr& size) const { return size.evaluate(values_); }
  [[nodiscard]] std::span<const std::int64_t> sizes(const LayoutSlots& layout) const {
    return {values_.data() + layout.sizes, layout.rank};
  }
  [[nodiscard]] std::span<const std::int64_t> strides(const LayoutSlots& layout) const {
    return {values_.data() + layout.strides, layout.rank};
  }

 private:
  const SizeTable& table_;
  std::vector<std::int64_t> values_;
  bool is_stale_ = true;
};

}  // namespace flyback

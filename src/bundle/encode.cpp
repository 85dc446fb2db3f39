#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "bundle/description.h"
#include "bundle/schema.h"

namespace flyback {
namespace {

void put_number(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

void put_integer(std::string& out, std::int64_t value) {
  put_number(out, (static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
}

// Gives each distinct expression a place. They are told apart by their bytes, since Expr's own == takes symbols of two
// plans for one if their ids agree, whatever their ranges.
class ExprTable {
 public:
  std::uint64_t place_of(const Expr& expr) {
    if (const Atom* atom = expr.as_atom()) return place_of(*atom);
    std::string node(1, static_cast<char>(ExprTag::Polynomial));
    put_integer(node, expr.constant());
    put_number(node, expr.terms().size());
    for (const Term& term : expr.terms()) {
      put_integer(node, term.coefficient);
      put_number(node, term.factors.size());
      for (const AtomPtr& factor : term.factors) put_number(node, place_of(*factor));
    }
    return add(node);
  }

  void write(std::string& out) const {
    put_number(out, places_.size());
    out += nodes_;
  }

 private:
  std::uint64_t place_of(const Atom& atom) {
    if (const auto known = atoms_.find(&atom); known != atoms_.end()) return known->second;
    std::string node;
    if (atom.kind == AtomKind::Symbol) {
      node += static_cast<char>(ExprTag::Symbol);
      put_number(node, static_cast<std::uint64_t>(atom.id));
      for (const std::int64_t value : {atom.range.low, atom.range.high, atom.hint}) put_integer(node, value);
    } else {
      const auto* found = std::ranges::find(kOperatorTags, atom.kind, &std::pair<ExprTag, AtomKind>::second);
      if (found == std::end(kOperatorTags)) throw BundleError("expected a size made of symbols, got a coordinate");
      node += static_cast<char>(found->first);
      put_number(node, place_of(atom.left));
      put_number(node, place_of(atom.right));
    }
    return atoms_[&atom] = add(node);
  }

  std::uint64_t add(const std::string& node) {
    const auto [found, is_new] = places_.try_emplace(node, places_.size());
    if (is_new) nodes_ += node;
    return found->second;
  }

  std::string nodes_;
  std::unordered_map<std::string, std::uint64_t> places_;
  std::unordered_map<const Atom*, std::uint64_t> atoms_;
};

class Encoder {
 public:
  static constexpr bool kWrites = true;

  void number(std::uint64_t value) { put_number(body_, value); }
  void integer(std::int64_t value) { put_integer(body_, value); }
  void length(std::uint64_t items, std::size_t /*item_bytes*/) { number(items); }
  void symbol_count(int count) { number(static_cast<std::uint64_t>(count)); }
  void expr(const Expr& value) { number(exprs_.place_of(value)); }

  void text(const std::string& value) {
    number(value.size());
    body_ += value;
  }

  void binary(const std::string& bytes) {
    const auto [found, is_new] = offsets_.try_emplace(bytes, kernels_.size());
    if (is_new) kernels_ += bytes;
    number(found->second);
    number(bytes.size());
  }

  EncodedDescription finish() && {
    std::string description;
    exprs_.write(description);
    return {description + body_, std::move(kernels_)};
  }

 private:
  ExprTable exprs_;
  std::string body_;
  std::string kernels_;
  std::unordered_map<std::string_view, std::uint64_t> offsets_;
};

}  // namespace

EncodedDescription encode(const Bundle& bundle, const std::vector<std::uint32_t>& checksums) {
  Encoder encoder;
  Schema(encoder).field(bundle);
  for (const std::uint32_t checksum : checksums) encoder.number(checksum);
  return std::move(encoder).finish();
}

}  // namespace flyback

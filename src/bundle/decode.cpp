#include <algorithm>
#include <limits>

#include "bundle/description.h"
#include "bundle/limits.h"
#include "bundle/schema.h"
#include "plan/expr_internal.h"

namespace flyback {
namespace {

namespace limits = bundle_limits;

[[noreturn]] void throw_over_limit(const char* what, std::uint64_t limit, std::uint64_t value) {
  throw BundleError(concat("expected ", what, " to be at most ", limit, ", got ", value));
}

std::uint64_t at_most(std::uint64_t limit, std::uint64_t value, const char* what) {
  if (value > limit) throw_over_limit(what, limit, value);
  return value;
}

// By halves, since adding one at a time takes quadratic time.
Expr sum_of(std::span<const Expr> terms) {
  if (terms.size() == 1) return terms.front();
  return sum_of(terms.first(terms.size() / 2)) + sum_of(terms.subspan(terms.size() / 2));
}

class Decoder {
 public:
  static constexpr bool kWrites = false;

  Decoder(Bytes description, Bytes kernels) : rest_(description), kernels_(kernels) {
    const std::uint64_t count = next_length(sizeof(Node));
    for (std::uint64_t i = 0; i < count; ++i) nodes_.push_back(next_node());
  }

  void number(std::uint64_t& value) { value = next_number(); }
  void integer(std::int64_t& value) { value = next_integer(); }
  void length(std::uint64_t& items, std::size_t item_bytes) { items = next_length(item_bytes); }

  void integer(int& value) {
    const std::int64_t wide = next_integer();
    if (!std::in_range<int>(wide)) throw BundleError(concat("expected an integer of 32 bits, got ", wide));
    value = static_cast<int>(wide);
  }

  void symbol_count(int& count) {
    symbol_count_ = at_most(limits::kSymbols, next_number(), "a plan's number of symbols");
    count = static_cast<int>(symbol_count_);
  }

  void expr(Expr& value) {
    const Node& node = next_reference();
    if (node.symbol_count > symbol_count_) {
      throw BundleError(concat("expected one of a plan's ", symbol_count_, " symbols, got s", node.symbol_count - 1));
    }
    value = node.expr;
  }

  void text(std::string& value) {
    const std::uint64_t size = at_most(limits::kTextBytes, next_number(), "the length of a text");
    need(size);
    value = unpack(rest_.first(size));
    rest_ = rest_.subspan(size);
  }

  void binary(std::string& bytes) {
    const std::uint64_t offset = at_most(kernels_.size(), next_number(), "the offset of a kernel");
    const std::uint64_t size = at_most(kernels_.size() - offset, next_number(), "the length of a kernel");
    bytes = unpack(kernels_.subspan(offset, size));
  }

  std::uint32_t checksum() { return at_most(std::numeric_limits<std::uint32_t>::max(), next_number(), "a checksum"); }

  void finish() const {
    if (!rest_.empty()) throw BundleError(concat("expected the description to end, got ", rest_.size(), " more bytes"));
  }

 private:
  // Nodes share their operands, so a few bytes can stand for a tree that no walk would finish: hence the measures.
  struct Node {
    Expr expr;
    std::uint64_t parts = 1;
    std::uint64_t depth = 1;
    std::uint64_t symbol_count = 0;  // one more than its highest id
  };

  void need(std::uint64_t bytes) const {
    if (bytes > rest_.size()) {
      throw BundleError(concat("expected at least ", bytes, " more bytes of description, got ", rest_.size()));
    }
  }

  void charge(std::uint64_t bytes) {
    unpacked_bytes_ = at_most(limits::kUnpackedBytes, unpacked_bytes_ + bytes, "the bytes of its plans and kernels");
  }

  std::string unpack(Bytes bytes) {
    charge(bytes.size());
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  std::uint64_t next_number() {
    std::uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      need(1);
      const auto byte = std::to_integer<std::uint64_t>(rest_.front());
      rest_ = rest_.subspan(1);
      if (shift == 63 && byte > 1) throw BundleError("expected a number of at most 64 bits, got a longer one");
      value |= (byte & 0x7F) << shift;
      if (byte < 0x80) return value;
    }
  }

  std::int64_t next_integer() {
    const std::uint64_t zigzag = next_number();
    return static_cast<std::int64_t>((zigzag >> 1) ^ (0 - (zigzag & 1)));
  }

  std::uint64_t next_length(std::size_t item_bytes) {
    const std::uint64_t items = at_most(limits::kListItems, next_number(), "the length of a list");
    need(items);
    charge(items * item_bytes);
    return items;
  }

  const Node& next_reference() {
    const std::uint64_t place = next_number();
    if (place >= nodes_.size()) {
      throw BundleError(concat("expected one of the first ", nodes_.size(), " expressions, got number ", place));
    }
    all_parts_ = at_most(limits::kAllExprParts, all_parts_ + nodes_[place].parts, "the parts of all expressions");
    return nodes_[place];
  }

  const Expr& next_operand(Node& user) {
    const Node& operand = next_reference();
    user.parts = at_most(limits::kExprParts, user.parts + operand.parts, "the parts of an expression");
    user.depth = at_most(limits::kExprDepth, std::max(user.depth, operand.depth + 1), "the depth of an expression");
    user.symbol_count = std::max(user.symbol_count, operand.symbol_count);
    return operand.expr;
  }

  Node next_symbol() {
    const std::uint64_t id = at_most(limits::kSymbols - 1, next_number(), "the id of a symbol");
    const Interval range{next_integer(), next_integer()};
    if (range.low > range.high) {
      throw BundleError(
          concat("expected a range for s", id, " with a value in it, got ", range.low, " to ", range.high));
    }
    return {.expr = Expr::symbol(static_cast<int>(id), range, next_integer()), .symbol_count = id + 1};
  }

  // Factors are bare atoms, so no product multiplies out into more terms.
  Node next_polynomial() {
    Node node;
    std::vector<Expr> terms{next_integer()};
    for (std::uint64_t count = next_length(sizeof(Term)); count > 0; --count) {
      Term term{next_integer(), {}};
      const std::uint64_t factors =
          at_most(limits::kExprFactors, next_length(sizeof(AtomPtr)), "the factors of a term");
      if (factors == 0) throw BundleError("expected a term to have a factor, got none");
      while (term.factors.size() < factors) {
        const Expr& factor = next_operand(node);
        if (factor.as_atom() == nullptr) throw BundleError("expected an atom as a factor, got a polynomial");
        term.factors.push_back(factor.terms().front().factors.front());
      }
      // The normal form's order is no part of the format.
      std::ranges::sort(term.factors, [](const AtomPtr& a, const AtomPtr& b) { return compare(*a, *b) < 0; });
      terms.push_back(Expr::of(term));
    }
    node.expr = sum_of(terms);
    return node;
  }

  Node next_node() {
    const std::uint64_t tag = next_number();
    if (tag == static_cast<std::uint64_t>(ExprTag::Polynomial)) return next_polynomial();
    charge(sizeof(Atom));
    if (tag == static_cast<std::uint64_t>(ExprTag::Symbol)) return next_symbol();
    for (const auto& [known, kind] : kOperatorTags) {
      if (tag != static_cast<std::uint64_t>(known)) continue;
      Node node;
      const Expr& left = next_operand(node);
      const Expr& right = next_operand(node);
      node.expr = raw_atom(kind, left, right);
      return node;
    }
    throw_unknown_tag("kind of expression", tag);
  }

  Bytes rest_;
  Bytes kernels_;
  std::vector<Node> nodes_;
  std::uint64_t symbol_count_ = 0;  // of the plan that is being read
  std::uint64_t unpacked_bytes_ = 0;
  std::uint64_t all_parts_ = 0;
};

}  // namespace

void throw_unknown_tag(const char* what, std::uint64_t tag) {
  throw BundleError(concat("it is of a newer format: expected a known ", what, ", got number ", tag,
                           ". Upgrade flyback, or export the model again with this release"));
}

Description decode(Bytes description, Bytes kernels) {
  Decoder decoder(description, kernels);
  Description read;
  Schema(decoder).field(read.bundle);
  while (read.checksums.size() < read.bundle.storages.size()) read.checksums.push_back(decoder.checksum());
  decoder.finish();
  return read;
}

}  // namespace flyback

#include "schedule/families.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "schedule/access_pattern.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr std::int64_t kWidestVector = 8;
// An inner extent that is a parameter costs each thread a division, which is worth it only to save several functions.
constexpr std::size_t kFewVariants = 3;

using Numbers = std::vector<std::int64_t>;

// A constant divisor of a coordinate stays, since dividing by a parameter is slow.
bool has_fixed_divisor(const Atom& atom) {
  return (atom.kind == AtomKind::FloorDiv || atom.kind == AtomKind::Mod) && !atom.is_size && atom.right.is_constant();
}

// Every expression but the extents.
template <class Visit>
void for_each_expression(Kernel& kernel, const Visit& visit) {
  for (Instr& instr : kernel.body) {
    visit(instr.index);
    std::ranges::for_each(instr.guard, visit);
  }
  for (Write& write : kernel.writes) visit(write.index);
}

// A part with its integers taken out. The text keeps what a schedule wants to know of each.
class Outline {
 public:
  explicit Outline(const Specialised& part) {
    Kernel bare = part.kernel;
    // A Loaded atom carries its extent, which would have to change with the rest.
    if (std::ranges::count(bare.body, InstrKind::CheckIndex, &Instr::kind) == 0) {
      const bool is_tiled = access_pattern(bare).transposed_axis >= 0;
      for (Axis& axis : bare.axes) {
        const bool is_inner = axis.reduced || &axis != &bare.axes.front();
        if (is_inner) inner_extents += concat(axis.extent, ',');
        // A last vector may be partial, though a tile may not, so an odd length seldom matters to the outermost axis.
        if ((bare.axes.size() == 1 || (!is_inner && !is_tiled)) && axis.extent.is_constant()) {
          numbers.push_back(axis.extent.constant());
        } else {
          take(axis.extent);
        }
        axis.extent = 0;
        text += ';';
      }
      for_each_expression(bare, [&](Expr& e) {
        take(e);
        e = 0;
        text += ';';
      });
    }
    text += identity_of(to_string(bare), part.parameters);
  }

  std::string text;
  std::string inner_extents;
  Numbers numbers;

 private:
  void take(std::int64_t number) {
    numbers.push_back(number);
    const bool is_special = number >= -1 && number <= 1;
    text += is_special ? concat('=', number) : concat(number < 0 ? '-' : '+', std::gcd(number, kWidestVector));
  }

  void take(const Expr& e) {
    for (const Term& term : e.terms()) {
      take(term.coefficient);
      for (const AtomPtr& factor : term.factors) take(*factor);
    }
    take(e.constant());
  }

  void take(const Atom& atom) {
    text += concat('(', static_cast<int>(atom.kind), ' ');
    if (atom.kind == AtomKind::Symbol) {
      text += concat(atom.id, ' ', atom.range.low, ' ', atom.range.high);
    } else if (atom.is_leaf()) {
      text += concat(atom.id);
    } else {
      take(atom.left);
      text += ',';
      if (has_fixed_divisor(atom)) {
        text += concat(atom.right);
      } else {
        take(atom.right);
      }
    }
    text += ')';
  }
};

// Puts the integers back, in the order that Outline took them: as constants where all parts agree, else as parameters.
class Generaliser {
 public:
  Generaliser(Family& family, const std::vector<Outline>& outlines) : family_(family), outlines_(outlines) {}

  void run() {
    for (Axis& axis : family_.kernel.axes) axis.extent = rebuild(axis.extent);
    for_each_expression(family_.kernel, [&](Expr& e) { e = rebuild(e); });
  }

 private:
  Expr next_number() {
    Numbers values;
    std::int64_t factor = 0;
    for (const int part : family_.parts) factor = std::gcd(factor, values.emplace_back(outlines_[part].numbers[at_]));
    ++at_;
    if (std::ranges::count(values, values[0]) == std::ssize(values)) return values[0];
    if (values[0] < 0) factor = -factor;
    for (std::int64_t& value : values) value /= factor;
    // Numbers in proportion share a parameter, so indices that were equal stay so.
    const auto [known, is_new] = symbols_.try_emplace(values);
    if (is_new) {
      const auto [low, high] = std::ranges::minmax(values);
      known->second = Expr::symbol(static_cast<int>(family_.parameters.size()), {low, high}, high);
      const Assumptions assumed{.fits_32_bits = Assumptions::of(high).fits_32_bits};
      family_.parameters.push_back({Parameter::Kind::Size, DType::Int64, false, assumed});
      for (std::size_t k = 0; k < values.size(); ++k) family_.arguments[k].push_back({-1, values[k]});
    }
    return known->second * factor;
  }

  Expr rebuild(const Expr& e) {
    Expr sum;
    for (const Term& term : e.terms()) {
      Expr product = next_number();
      for (const AtomPtr& factor : term.factors) product *= rebuild(factor);
      sum += product;
    }
    return sum + next_number();
  }

  Expr rebuild(const AtomPtr& atom) {
    if (atom->kind == AtomKind::Axis) return family_.kernel.axis(atom->id);
    if (atom->is_leaf()) return Expr::of(atom);
    const Expr left = rebuild(atom->left);
    const Expr right = has_fixed_divisor(*atom) ? atom->right : rebuild(atom->right);
    switch (atom->kind) {
      case AtomKind::FloorDiv: return floor_div(left, right);
      case AtomKind::Mod: return mod(left, right);
      case AtomKind::Min: return min(left, right);
      default: return max(left, right);
    }
  }

  Family& family_;
  const std::vector<Outline>& outlines_;
  std::size_t at_ = 0;
  std::map<Numbers, Expr> symbols_;
};

// The members that have each key, in order of first appearance.
template <class Key>
std::vector<std::vector<int>> group_by(const std::vector<int>& members, const Key& key) {
  std::unordered_map<std::string_view, std::size_t> places;
  std::vector<std::vector<int>> groups;
  for (const int member : members) {
    const auto [place, is_new] = places.emplace(key(member), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(member);
  }
  return groups;
}

}  // namespace

std::vector<Family> find_families(const std::vector<Specialised>& parts) {
  const std::vector<Outline> outlines(parts.begin(), parts.end());
  std::vector<int> all(parts.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Family> families;
  for (const std::vector<int>& alike : group_by(all, [&](int k) { return std::string_view(outlines[k].text); })) {
    auto variants = group_by(alike, [&](int k) { return std::string_view(outlines[k].inner_extents); });
    if (variants.size() > kFewVariants) variants = {alike};
    for (const std::vector<int>& members : variants) {
      const Specialised& first = parts[members[0]];
      Family& family = families.emplace_back(Family{first.kernel, first.parameters, members, {}});
      for (const int member : members) family.arguments.push_back(parts[member].arguments);
      const auto differs = [&](int k) { return outlines[k].numbers != outlines[members[0]].numbers; };
      if (std::ranges::any_of(members, differs)) Generaliser(family, outlines).run();
    }
  }
  return families;
}

}  // namespace flyback

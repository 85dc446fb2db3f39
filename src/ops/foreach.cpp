// The _foreach ops, as the plain op on each tensor.
#include <array>

#include "ops/table.h"

namespace flyback {
namespace {

struct Family {
  std::string_view name;       // after "_foreach_"
  std::string_view overloads;  // separated by spaces
  std::string_view plain;
};

constexpr std::string_view kArithmetic = "Scalar List ScalarList Tensor";
constexpr std::string_view kNoTensorForm = "Scalar List ScalarList";

constexpr auto kFamilies = std::to_array<Family>({
    {"add", kArithmetic, "add.Tensor"},
    {"sub", kNoTensorForm, "sub.Tensor"},
    {"mul", kArithmetic, "mul.Tensor"},
    {"div", kArithmetic, "div.Tensor"},
    {"maximum", kNoTensorForm, "maximum.default"},
    {"minimum", kNoTensorForm, "minimum.default"},
    {"clamp_min", kNoTensorForm, "maximum.default"},
    {"clamp_max", kNoTensorForm, "minimum.default"},
    {"lerp", kNoTensorForm, "lerp.Tensor"},
    {"pow", "Scalar List ScalarList ScalarAndTensor", "pow.Tensor_Tensor"},
    {"addcmul", "Scalar ScalarList", "addcmul.default"},
    {"addcdiv", "Scalar ScalarList", "addcdiv.default"},
    {"norm", "Scalar", "linalg_vector_norm.default"},
});

// These have one overload, as their plain ops do.
constexpr auto kSimple = std::to_array<std::string_view>(
    {"copy", "zero",  "neg",        "abs",     "sign",   "exp",  "expm1", "log",   "log1p", "log2", "log10",
     "sqrt", "rsqrt", "reciprocal", "sigmoid", "sin",    "cos",  "tan",   "asin",  "acos",  "atan", "sinh",
     "cosh", "tanh",  "erf",        "erfc",    "lgamma", "ceil", "floor", "round", "trunc", "frac"});

const Lowering& plain_lowering(const std::string& op) {
  for (const Family& family : kFamilies) {
    if (op.starts_with(concat("aten._foreach_", family.name, '.')))
      return *lowerings().find(concat("aten.", family.plain));
  }
  for (const std::string_view name : kSimple) {
    if (op == concat("aten._foreach_", name, ".default")) return *lowerings().find(concat("aten.", name, ".default"));
  }
  decline("it has no lowering");
}

Values for_each_tensor(const Site& s) {
  const Lowering& plain = plain_lowering(s.node().op);
  const std::vector<int>& results = s.node().results;
  Values values;
  for (std::size_t k = 0; k < results.size(); ++k) {
    AtenNode one{s.node().op, {}, {results[k]}, false};
    for (const auto& [name, argument] : s.node().arguments) {
      const auto* list = std::get_if<Argument::List>(&argument.value);
      require(list == nullptr || list->size() == results.size(), "its lists differ in length");
      one.arguments.push_back({name == "scalars" ? "value" : name, list != nullptr ? (*list)[k] : argument});
    }
    values.push_back(plain.run(Site(s.tensors(), one))[0]);
  }
  return values;
}

}  // namespace

void add_foreach(Table& table) {
  for (const std::string_view name : kSimple) table.add(concat("_foreach_", name), for_each_tensor);
  for (const Family& family : kFamilies) {
    const std::string prefix = concat("_foreach_", family.name, '.');
    std::string names = prefix;
    for (char c : family.overloads) names += c == ' ' ? ' ' + prefix : std::string(1, c);
    table.add(names, for_each_tensor);
  }
}

}  // namespace flyback

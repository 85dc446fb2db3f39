#include "codegen/cuda/signature.h"

#include <algorithm>

#include "codegen/cuda/region.h"

namespace flyback::cuda {

std::vector<std::string> declare(const Specialisation& parameters, bool is_restricted, std::span<const int> staged) {
  std::vector<std::string> declared;
  for (int k = 0; k < std::ssize(parameters); ++k) {
    const Parameter& p = parameters[k];
    if (p.passed_bytes() == 0) continue;
    if (p.kind == Parameter::Kind::Pointer) {
      declared.push_back(concat(p.written ? "" : "const ", type_name(p.dtype), is_restricted ? "* __restrict__ " : "* ",
                                std::ranges::count(staged, k) > 0 ? "g" : "b", k));
    } else if (p.kind == Parameter::Kind::Scalar) {
      declared.push_back(concat(type_name(p.dtype), " b", k));
    } else if (p.kind == Parameter::Kind::Faults) {
      declared.emplace_back("fb::i32* faults");
    } else {
      declared.push_back(concat(p.passed_bytes() == 4 ? "fb::i32" : "fb::i64", " size", k));
    }
  }
  return declared;
}

void name_sizes(CodeWriter& code, const Specialisation& parameters) {
  const int bits = has_small_indices(parameters) ? 32 : 64;
  code.line("using index = fb::i", bits, ";");
  code.line("using count = fb::u", bits, ";");
  for (std::size_t k = 0; k < parameters.size(); ++k) {
    if (parameters[k].kind == Parameter::Kind::Size && parameters[k].passed_bytes() > 0)
      code.line("const index s", k, " = size", k, ";");
  }
}

}  // namespace flyback::cuda

// Makes the plans of one variant of a declared kernel.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "triton/binary.h"

namespace flyback {

// What the caller passes, or gets back.
struct DeclaredOperand {
  std::string name;
  Binding::Kind kind = Binding::Kind::Tensor;
  Expr value = {};  // of an Integer or a Real
  DType dtype = DType::Other;
  Layout layout = {};  // as the caller may give it
  bool written = false;
};

// One of the kernel's arguments that is not a constexpr. A tuple's leaves count one by one.
struct DeclaredArgument {
  std::string name;
  Parameter::Kind kind = Parameter::Kind::Pointer;
  int tensor = -1;  // of a Pointer or Map: its place among the inputs and then the outputs
  Expr value;       // of a Size or Real
  std::optional<DType> annotation;
  Assumptions allowed;  // what the kernel and the variant permit: assumed where it is proved
  Assumptions asked;    // assumed in any case, and guarded
};

// Each symbol is the number of multiprocessors, or stands bare as an input's size, stride or value, or as an output's
// stride. The inputs, and the outputs' sizes, use none of that last sort.
struct DeclaredVariant {
  std::string name;
  int symbol_count = 0;
  int multiprocessors_symbol = -1;
  std::vector<DeclaredOperand> inputs;
  std::vector<DeclaredOperand> outputs;
  std::vector<DeclaredArgument> arguments;
  std::array<Expr, 3> grid{1, 1, 1};
  std::vector<Condition> conditions;
};

// A parameter for each argument: what Triton is to be told. It is an InputError if the variant can never apply.
Specialisation specialisation_of(const DeclaredVariant& variant);

// A plan that allocates the outputs, if there are any, and then one that takes them as further inputs. `binary` was
// built for specialisation_of(variant).
std::vector<Plan> plans_of(const DeclaredVariant& variant, const TritonBinary& binary, const Target& target);

// The same plans with no steps, and so with none of the specialisation's conditions. They serve only to be asked.
std::vector<Plan> plans_to_ask(const DeclaredVariant& variant);

}  // namespace flyback

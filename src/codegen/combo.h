// The back ends for a combo: several kernels behind one entry point.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/emit.h"

namespace flyback {

// One function of a combo, and the parts that run it.
struct ComboFunction {
  struct Part {
    std::vector<LaunchArgument> arguments;
    Expr work;  // these three in the plan's symbols
    Expr grain;
    Expr scratch_bytes;
  };
  std::string name;
  std::string source;  // as emit_cuda_part or emit_cpu gives it
  Specialisation parameters;
  std::vector<Part> parts;
};

struct EmittedCombo {
  std::string source;
  std::string dealing;  // a few words for explain
  KernelCode code;      // with no binary yet
  Launch launch;        // of no kernel yet
};

// Every GPU and driver takes this many bytes of parameters.
inline constexpr int kMostParameterBytes = 4096;

// The most that a part adds to a GPU combo's parameters, padding aside.
int parameter_bytes_of_part(const Specialisation& parameters);

// Whether parts with these numbers of blocks are dealt them round-robin.
bool are_alike_in_size(std::span<const Expr> blocks);

EmittedCombo emit_cuda_combo(std::span<const ComboFunction> functions, const std::string& name, const Target& target);
EmittedCombo emit_cpu_combo(std::span<const ComboFunction> functions, const std::string& name);

// The functions' #include and #define lines, once each, and then the rest of each in a namespace of its own.
std::string joined_sources(std::span<const ComboFunction> functions);

// How the entry point names a function of joined_sources.
std::string qualified_name(const ComboFunction& function);

}  // namespace flyback

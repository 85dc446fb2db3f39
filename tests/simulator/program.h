// A module of PTX, decoded once into actions on a thread.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "numbers.h"

namespace simulator {

// What a kernel did wrong. The scheduler adds where.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An instruction, or a form of one, that is not simulated.
struct Unsupported : std::exception {};

// Addresses in every space but the shared one are generic from the start. Global ones are the host's own.
inline constexpr u64 kSharedWindow = u64{1} << 60;
inline constexpr u64 kLocalWindow = u64{2} << 60;  // also holds the parameters of calls
inline constexpr u64 kParameterWindow = u64{3} << 60;
inline constexpr u32 kSharedStart = 1024;  // the hardware keeps what lies before
inline constexpr int kRankShift = 24;      // a shared address has its block's rank in the cluster above this

// Numbers, labels and the addresses of variables have registers too, so that an operand is just an index. These come
// first, and are followed by kTrue.
inline constexpr std::array kSpecialRegisters{
    "%tid.x",   "%tid.y",    "%tid.z",    "%ntid.x",   "%ntid.y", "%ntid.z",          "%ctaid.x",         "%ctaid.y",
    "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%cluster_ctarank", "%cluster_nctarank"};
inline constexpr int kTrue = kSpecialRegisters.size();

struct Operand {
  std::vector<int> registers;  // several for {a, b}, a|b, (a, b) and [map, {a, b}]
  i64 offset = 0;
  bool is_negated = false;
  std::string function;  // that a call names
};

// An instruction as it is written. A decoder takes the modifiers that it knows, and any that is left is unsupported.
struct Statement {
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;

  bool take(std::string_view modifier);
  int take_one_of(std::initializer_list<std::string_view> choices);  // its place among them, or -1
  void ignore(std::initializer_list<std::string_view> harmless);
  Type take_type();  // the first that is left
  [[nodiscard]] int reg(std::size_t operand) const { return operands.at(operand).registers.at(0); }
  [[nodiscard]] int reg_or(std::size_t operand, int absent) const {
    return operand < operands.size() ? reg(operand) : absent;
  }
};

struct Thread;
struct Warp;
using Action = std::function<void(Thread&)>;
using WarpAction = std::function<void(Warp&, u32 lanes)>;

struct Instruction {
  Action action;
  int guard = kTrue;
  bool is_guard_negated = false;
  std::vector<int> used;  // the registers that must not be awaiting a wgmma
  int line = 0;
};

struct Variable {
  u64 address;
  u64 bytes;
};

struct Function {
  int start = -1;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
};

struct Program {
  std::vector<std::string> lines;
  std::vector<Instruction> code;
  std::map<std::string, Function> functions;
  std::vector<u64> registers;         // as each thread starts
  std::vector<int> shared_addresses;  // the registers to which a block adds its rank
  std::list<std::vector<u8>> tables;  // the module's global variables
  u64 shared_end = kSharedStart;      // where dynamic shared memory starts
  u64 local_bytes = 0;
  u64 parameter_bytes = 0;
};

Program parse(const std::string& ptx);

// These are tried in turn. All but the last give nothing for an instruction of another family.
Action decode_control(Statement& s);
Action decode_copy(Statement& s);
Action decode_memory(Statement& s);
Action decode_barrier(Statement& s);
Action decode_tensor_core(Statement& s);
Action decode_scalar(Statement& s);

}  // namespace simulator

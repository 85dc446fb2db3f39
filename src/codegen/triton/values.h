// Writes a kernel's instructions as statements over blocks, each when something first needs it.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "codegen/triton/python_text.h"
#include "ir/loop.h"

namespace flyback::triton {

// The names of a block's sides. With no `across` it has one dim, and with neither it is one point.
struct Block {
  std::string down;
  std::string across;

  [[nodiscard]] Dims dims() const { return (down.empty() ? 0 : kDown) | (across.empty() ? 0 : kAcross); }
  [[nodiscard]] std::string shape(Dims dims) const;
};

class ValueWriter {
 public:
  // `names` has one for each parameter.
  ValueWriter(PythonWriter& code, const Kernel& kernel, const Specialisation& parameters,
              std::span<const std::string> names, Block block);

  // Says what an axis is called. `mask` is empty if none of the block lies beyond its end.
  void place_axis(int axis, const Code& coordinate, const Code& mask);
  // Says what a value is called that the caller has computed.
  void provide(int id, const Code& name) { scope_.values[id] = name; }
  // Says how to come by a Reduce or a Scan, once the values that it `needs` are at hand.
  void defer(int id, std::vector<int> needs, std::function<Code()> finish);

  // Writes what `roots` need that is not at hand yet, or only the part of it that `chosen` accepts.
  void compute(const std::vector<int>& roots, const std::function<bool(int)>& chosen = {});
  // Computes all that these writes need, and then makes each over the given dims.
  void store(const std::vector<int>& writes, const std::function<Dims(const Write&)>& dims_of);
  // Whatever `write_body` computes is forgotten after it, as Triton forgets it after a loop.
  void scoped(const std::function<void()>& write_body);

  [[nodiscard]] Code value(int id) const;
  [[nodiscard]] Code index(const Expr& index) { return speller_(index); }
  [[nodiscard]] Code mask(Dims dims) const;
  [[nodiscard]] Code spread(const Code& x, Dims dims) const;
  [[nodiscard]] const Block& block() const { return block_; }

  // A name that starts with `stem` and is new.
  std::string fresh(const std::string& stem);
  Code assign(const std::string& stem, const Code& value);

 private:
  struct Deferred {
    std::vector<int> needs;
    std::function<Code()> finish;
  };
  struct Scope {
    std::vector<Code> values;                  // empty until computed
    std::vector<std::pair<Expr, Code>> atoms;  // the divisions and bounds that have names
    std::vector<std::pair<Draw, Code>> streams;
  };

  Code name_of(const Atom& atom);
  void define(int id);
  Code wanted(Dims dims, const std::vector<Expr>& guard);
  Code address(int buffer, const Code& offset, Dims dims) const;
  Code load(const Instr& instr);
  [[nodiscard]] Code passed_scalar(const Instr& instr) const;
  Code check_index(const Instr& instr);
  Code draw(const Instr& instr);
  void write(const Write& write, Dims dims);
  [[nodiscard]] int stored_value(const Write& write) const;

  PythonWriter& code_;
  const Kernel& kernel_;
  const Specialisation& parameters_;
  std::span<const std::string> names_;
  Block block_;
  IndexSpeller speller_;
  std::vector<Code> coordinates_;  // by axis
  std::map<Dims, Code> masks_;
  std::vector<int> uses_;
  std::map<int, Deferred> deferred_;
  std::map<std::string, int> counts_;  // of the names with each stem
  Scope scope_;
};

}  // namespace flyback::triton

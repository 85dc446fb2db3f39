// Writes the instructions that a thread runs over one small grid of points: `u` counts its vectors, `l` their lanes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "codegen/c_text.h"
#include "codegen/cuda/divisors.h"
#include "schedule/cuda_schedule.h"
#include "schedule/vector_access.h"

namespace flyback::cuda {

std::string type_name(DType dtype);

struct Region {
  bool has_vectors = false;  // otherwise its values are those of the thread's results, and there is no `u`
  bool has_lanes = false;
  std::string wanted;  // whether a vector is in range, or the mask of its lanes that are; empty if all always are
  bool masks_lanes = false;
  std::string may_write;  // empty if each thread does
};

// One pass's work: values to compute, writes to make, and more lines to put where all those values are at hand.
struct Work {
  std::vector<int> needs;
  std::vector<int> writes;
  std::function<void()> per_lane;
};

class RegionWriter {
 public:
  RegionWriter(CodeWriter& code, const CudaSchedule& schedule, const Specialisation& parameters, Divisors& divisors);

  // Says that `work` will be written later in this scope, so that what it shares with earlier work is kept.
  void expect(const Work& work);
  // Computes what is not at hand yet: all loads first, so that they are in flight together.
  void write(const Region& region, const Work& work);

  // Records a value that the caller has declared, as vK or as vK[V].
  void define(int instr, bool has_lanes);
  // Names the values that a template supplies, by their numbers. As arrays, they are by vector and lane.
  void supply(const std::function<std::string(int)>& name_of, bool as_arrays);
  // At the end of a loop, whose values go out of scope.
  void forget(const std::function<bool(int)>& is_gone);

  [[nodiscard]] std::string value(int instr) const;
  [[nodiscard]] std::string index(const Expr& index) const;
  // The condition that the current point is in range and `guard` holds; empty if that is always so.
  [[nodiscard]] std::string wanted(const std::vector<Expr>& guard = {}) const;

 private:
  struct Value {
    std::string name;  // empty until it is computed
    bool by_vector = false;
    bool by_lane = false;
    bool is_transposed = false;  // [l][u]
    bool is_raw = false;         // in its storage type
  };
  // How the current line names its point.
  struct Point {
    std::string u = "u";
    std::string l = "0";
  };

  [[nodiscard]] std::vector<int> missing(const Work& work) const;
  [[nodiscard]] std::string loops(bool over_lanes) const;
  [[nodiscard]] std::string shape(bool with_lanes) const;
  [[nodiscard]] std::string leaf(const Atom& atom) const;
  [[nodiscard]] std::string formula(const Instr& instr) const;
  [[nodiscard]] std::string position(const Instr& random) const;
  [[nodiscard]] std::string application(const Instr& instr) const;
  [[nodiscard]] std::string vector_access(const char* verb, const std::string& arguments,
                                          const std::vector<Expr>& guard, const std::string& also = {}) const;
  [[nodiscard]] std::string condition(const std::vector<Expr>& guard) const;
  [[nodiscard]] std::string lane_mask(const std::vector<Expr>& guard, const std::string& also = {}) const;
  [[nodiscard]] int piece(int buffer, const Expr& index, const std::vector<Expr>& guard, bool transposed) const;
  void load(int id);
  void realign_loads();
  void compute(const std::vector<int>& group, const std::vector<bool>& kept, const Work* last);
  void store_lane(int number);
  void store_vector(int number);

  CodeWriter& code_;
  const CudaSchedule& schedule_;
  const Kernel& kernel_;
  const Specialisation& parameters_;
  Divisors& divisors_;
  Lanes lanes_;
  Lanes transposed_lanes_;
  std::vector<Value> values_;
  std::vector<std::vector<int>> expected_;
  std::vector<int> unaligned_;  // loads that are in flight, and not yet shifted into their lanes
  Region region_;
  Point point_;
};

}  // namespace flyback::cuda

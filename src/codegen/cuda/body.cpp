#include "codegen/cuda/body.h"

#include <algorithm>
#include <map>
#include <utility>

#include "codegen/cuda/region.h"

namespace flyback::cuda {
namespace {

using Form = CudaSchedule::Form;

class BodyWriter {
 public:
  BodyWriter(CodeWriter& code, const CudaSchedule& schedule, const Specialisation& parameters, Divisors& divisors)
      : s_(schedule),
        kernel_(schedule.kernel),
        parameters_(parameters),
        dependence_(kernel_),
        code_(code),
        divisors_(divisors),
        regions_(code, s_, parameters, divisors) {}

  int write() {
    code_.line("constexpr int U = ", s_.unroll, ", V = ", s_.lanes, ";");
    if (s_.form == Form::Pointwise) {
      write_pointwise();
    } else if (s_.form == Form::Tiles) {
      write_tiles();
    } else if (s_.pieces > 0) {
      write_sweep();
    } else {
      copy_staged_rows(false);
      write_reduction();
      copy_staged_rows(true);
    }
    return shared_bytes_;
  }

 private:
  // A staged buffer's own pointer is gK, and bK is the block's rows of it in shared memory.
  void copy_staged_rows(bool outwards) {
    if (s_.staged.empty()) return;
    const std::int64_t elements = s_.plain_threads * kernel_.points(true).constant();
    if (outwards) {
      code_.line("__syncthreads();");
    } else {
      code_.line("const index first = index(block) * ", elements, ";");
      code_.line("const int staged = fb::index_min(", regions_.index(kernel_.points(false) * kernel_.points(true)),
                 " - first, ", elements, ");");
    }
    for (const int buffer : s_.staged) {
      const Parameter& pointer = parameters_[buffer];
      const std::string sizes = concat("<", s_.block_threads(), ", ", elements, ">(");
      if (outwards) {
        if (pointer.written) code_.line("fb::stage_out", sizes, "g", buffer, " + first, b", buffer, ", staged);");
        continue;
      }
      code_.line("__shared__ __align__(16) ", type_name(pointer.dtype), " b", buffer, "[", elements, "];");
      shared_bytes_ += static_cast<int>(elements) * bytes_of(pointer.dtype);
      if (std::ranges::count(kernel_.body, buffer, &Instr::buffer) > 0) {
        code_.line("fb::stage_in", sizes, "b", buffer, ", g", buffer, " + first, staged);");
      }
    }
    if (!outwards) code_.line("fb::wait_for_stages();");
  }

  [[nodiscard]] std::string count(const Expr& size) const {
    return size.is_constant() ? regions_.index(size) : concat("count(", regions_.index(size), ")");
  }

  [[nodiscard]] std::vector<int> axes(bool reduced) const {
    std::vector<int> ids;
    for (int axis = 0; axis < std::ssize(kernel_.axes); ++axis) {
      if (kernel_.axes[axis].reduced == reduced) ids.push_back(axis);
    }
    return ids;
  }

  // Which step along each axis of a group the number `flat` stands for.
  [[nodiscard]] std::map<int, std::string> decode(bool reduced, const std::string& flat) const {
    std::map<int, std::string> steps;
    const std::vector<int> group = axes(reduced);
    std::string rest = flat;
    for (auto axis = group.rbegin(); axis != group.rend(); ++axis) {
      const Expr extent = s_.steps_along(*axis);
      const bool is_outermost = *axis == group.front();
      steps[*axis] = is_outermost ? rest : divisors_.remainder(rest, extent, count(extent));
      if (!is_outermost) rest = divisors_.quotient(rest, extent, count(extent));
    }
    return steps;
  }

  // Declares the coordinates of a thread's vectors, the u-th of which is number `flat` in its group of axes.
  Region write_vector_coordinates(bool reduced, const std::string& flat, bool may_overshoot, const Region& outer) {
    const std::vector<int> group = axes(reduced);
    const bool ragged = s_.is_ragged() && kernel_.axes[s_.vector_axis].reduced == reduced;
    Region region{true, s_.lanes > 1, outer.wanted, outer.masks_lanes, {}};
    if (!group.empty()) code_.line("index ", join(group, ", ", [](int axis) { return concat("i", axis, "[U]"); }), ";");
    if (may_overshoot || ragged) {
      region.wanted = "live[u]";
      region.masks_lanes |= ragged;
      code_.line(region.masks_lanes ? "fb::u32" : "bool", " live[U];");
    }
    code_.open("FB_EACH(u, U)");
    code_.line("const count at = ", flat, ";");
    for (const auto& [axis, step] : decode(reduced, "at")) {
      code_.line("i", axis, "[u] = ", step, axis == s_.vector_axis && s_.lanes > 1 ? " * V" : "",
                 axis == s_.vector_axis && s_.shift != 0 ? concat(" - (", regions_.index(s_.shift), ");") : ";");
    }
    const std::string in_range = concat("at < ", count(s_.steps(reduced)));
    const std::string outer_too = outer.wanted.empty() ? "" : " && " + outer.wanted;
    if (ragged) {
      code_.line("live[u] = ", in_range, outer_too, " ? ", lanes_left("[u]"), " : 0;");
    } else if (may_overshoot) {
      code_.line("live[u] = ", in_range, outer.masks_lanes ? concat(" ? ", outer.wanted, " : 0") : outer_too, ";");
    }
    code_.close();
    return region;
  }

  [[nodiscard]] std::string lanes_left(const char* subscript) const {
    return concat("fb::lanes_before<V>(", regions_.index(kernel_.axes[s_.vector_axis].extent), " - i", s_.vector_axis,
                  subscript, ")",
                  s_.shift != 0 ? concat(" & fb::lanes_from<V>(-i", s_.vector_axis, subscript, ")") : "");
  }

  [[nodiscard]] Work all_writes() const {
    Work work;
    work.writes = kernel_.write_numbers();
    return work;
  }

  void write_pointwise() {
    const std::string flat = concat("(count(block) * U + u) * ", s_.plain_threads, " + threadIdx.x");
    const bool may_overshoot = !is_multiple(s_.steps(false), s_.plain_threads * s_.unroll);
    regions_.write(write_vector_coordinates(false, flat, may_overshoot, {}), all_writes());
  }

  void write_tiles() {
    // A warp is 8 threads by 4, so that it touches whole sectors in both directions.
    code_.line("const count across = threadIdx.x % 8 + threadIdx.x / 32 % 2 * 8;");
    code_.line("const count down = threadIdx.x / 8 % 4 + threadIdx.x / 64 * 4;");
    for (const auto& [axis, step] : decode(false, "count(block)")) {
      if (axis != s_.vector_axis && axis != s_.transposed_axis) {
        code_.line("const index i", axis, " = ", step, ";");
        continue;
      }
      code_.line("const index i", axis, " = (", step, " * ", kTileSide,
                 axis == s_.vector_axis ? " + across) * V;" : " + down) * U;");
      code_.line("if (i", axis, " >= ", regions_.index(kernel_.axes[axis].extent), ") return;");
    }
    regions_.write({true, s_.lanes > 1, {}, false, {}}, all_writes());
  }

  // Threads with no result of their own stay, since the others wait for them.
  Region write_result_coordinates() {
    const bool by_rows = s_.form == Form::Rows;
    const int divisor = by_rows ? s_.reduced_threads : s_.plain_threads;
    const std::string high = concat("threadIdx.x / ", divisor);
    const std::string low = concat("threadIdx.x % ", divisor);
    code_.line("const count result = ",
               s_.pieces > 0           ? "row"
               : s_.plain_threads == 1 ? s_.cluster > 1 ? concat("block / ", s_.cluster) : "block"
                                       : concat("count(block) * ", s_.plain_threads, " + ", by_rows ? high : low),
               ";");
    code_.line("const count share = ",
               s_.cluster > 1            ? concat("block % ", s_.cluster, " * ", s_.reduced_threads, " + threadIdx.x")
               : s_.reduced_threads == 1 ? "0"
               : s_.plain_threads == 1   ? "threadIdx.x"
               : by_rows                 ? low
                                         : high,
               ";");
    Region region{
        false, !by_rows && s_.lanes > 1, {}, !by_rows && s_.is_ragged(), s_.reduced_threads > 1 ? "share == 0" : ""};
    for (const auto& [axis, step] : decode(false, "result")) {
      code_.line("const index i", axis, " = ", step, axis == s_.vector_axis && s_.lanes > 1 ? " * V" : "", ";");
    }
    const std::string in_range = concat("result < ", count(s_.steps(false)));
    if (region.masks_lanes || !is_multiple(s_.steps(false), s_.plain_threads)) {
      region.wanted = "mine";
      code_.line(region.masks_lanes ? concat("const fb::u32 mine = ", in_range, " ? ", lanes_left(""), " : 0;")
                                    : concat("const bool mine = ", in_range, ";"));
    }
    return region;
  }

  void write_shared_memory() {
    constexpr int kLargestAccumulator = 16;  // bytes
    if (s_.form == Form::Rows ? s_.reduced_threads <= 32 : s_.reduced_threads == 1)
      return code_.line("void* shared = nullptr;");
    int bytes = 0;
    for (const Instr& instr : kernel_.body) {
      if (instr.kind == InstrKind::Reduce)
        bytes = std::max(bytes, gives_position(instr.reduction) ? kLargestAccumulator : bytes_of(instr.type));
    }
    const int slots = s_.lanes * s_.block_threads() / std::max(32 / s_.plain_threads, 1);
    const int total = s_.form == Form::Rows ? 32 * kLargestAccumulator : slots * bytes;
    code_.line("__shared__ __align__(16) char shared[", total, "];");
    shared_bytes_ += total;
  }

  [[nodiscard]] std::string accumulator(const Instr& instr) const {
    static constexpr const char* kNames[] = {"Sum", "Prod", "Min", "Max", "ArgMin", "ArgMax", "LogSumExp"};
    return concat("fb::", kNames[static_cast<int>(instr.reduction)], "<",
                  type_name(kernel_.body[instr.operands[0]].type), gives_position(instr.reduction) ? ", index>" : ">");
  }

  [[nodiscard]] std::vector<int> reductions_of(int pass) const {
    std::vector<int> ids;
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      const bool rides_along = std::ranges::any_of(exp_sum_of_, [&](const auto& pair) { return pair.second == id; });
      if (kernel_.body[id].kind == InstrKind::Reduce && dependence_.depth(id) == pass + 1 && !rides_along)
        ids.push_back(id);
    }
    return ids;
  }

  Work work_of(int pass) {
    Work work;
    const std::vector<int> reductions = reductions_of(pass);
    for (const int id : reductions) {
      for (const int input : inputs_of(kernel_.body[id])) work.needs.push_back(input);
    }
    for (int number = 0; number < std::ssize(kernel_.writes); ++number) {
      const Write& write = kernel_.writes[number];
      if (dependence_.varies_in_pass(write) && dependence_.depth(write) == pass) work.writes.push_back(number);
    }
    if (!reductions.empty()) {
      work.per_lane = [this, reductions] {
        for (const int id : reductions) accumulate(id);
      };
    }
    return work;
  }

  void accumulate(int id) {
    const Instr& instr = kernel_.body[id];
    const std::string lane = s_.lanes > 1 ? "[l]" : "[0]";
    const std::string wanted = regions_.wanted();
    const std::string value = regions_.value(instr.operands[0]);
    if (exp_sum_of_.contains(id)) {
      return code_.line("x", id, "[u]", lane, " = ",
                        wanted.empty() ? value : concat(wanted, " ? ", value, " : -fb::infinity<float>()"), ";");
    }
    code_.line(wanted.empty() ? "" : concat("if (", wanted, ") "), "r", id, lane, ".add(", value,
               gives_position(instr.reduction) ? ", " + regions_.index(instr.index) : "", ");");
  }

  void finish_reduction(int id) {
    if (s_.form == Form::Columns) {
      code_.line("fb::reduce_columns<", s_.plain_threads, ", ", s_.reduced_threads, ">(r", id, ", shared);");
      code_.line(type_name(kernel_.body[id].type), " v", id, "[V];");
      code_.line("FB_EACH(l, V) v", id, "[l] = r", id, "[l].value;");
      return regions_.define(id, true);
    }
    std::string total = concat("fb::reduce_row<", s_.reduced_threads, ">(r", id, ", shared)");
    if (s_.cluster > 1) {
      code_.line("__shared__ __align__(16) char totals", id, "[", s_.cluster, " * sizeof(r", id, "[0])];");
      total = concat("fb::reduce_cluster<", s_.cluster, ", ", std::exchange(has_met_cluster_, true) ? "false" : "true",
                     ">(", total, ", totals", id, ")");
    }
    if (const auto sum = exp_sum_of_.find(id); sum != exp_sum_of_.end()) {
      code_.line("const auto both", id, " = ", total, ";");
      code_.line("const fb::f32 v", id, " = both", id, ".value, v", sum->second, " = both", id, ".exp_sum();");
      regions_.define(sum->second, false);
    } else {
      code_.line("const ", type_name(kernel_.body[id].type), " v", id, " = ", total, ".value;");
    }
    regions_.define(id, false);
  }

  // The values that are the same all along the reduced axes and need no more than `depth` reductions.
  void write_results(const Region& region, int depth) {
    Work work;
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      if (!dependence_.varies_in_pass(id) && dependence_.depth(id) == depth) work.needs.push_back(id);
    }
    regions_.write(region, work);
  }

  void write_pass(int pass, const Region& results, const Region& resident) {
    const Work work = work_of(pass);
    if (work.needs.empty() && work.writes.empty()) return;
    const std::vector<int> reductions = reductions_of(pass);
    for (const int id : reductions) {
      code_.line(exp_sum_of_.contains(id) ? concat("fb::MaxAndExpSum r", id, "[1];")
                                          : concat(accumulator(kernel_.body[id]), " r", id, "[V];"));
    }
    if (s_.resident) {
      regions_.write(resident, work);
    } else {
      const int stride = s_.sharers() * s_.unroll;
      code_.line("#pragma unroll 1");
      code_.open("for (count start = 0; start < ", count(s_.steps(true)), "; start += ", stride, ")");
      const Region region = write_vector_coordinates(true, concat("start + u * ", s_.sharers(), " + share"),
                                                     !is_multiple(s_.steps(true), stride), results);
      for (const int id : reductions) {
        if (exp_sum_of_.contains(id)) code_.line("fb::f32 x", id, "[U][V];");
      }
      regions_.write(region, work);
      for (const int id : reductions) {
        if (exp_sum_of_.contains(id)) code_.line("r", id, "[0].add(x", id, ");");
      }
      code_.close();
      regions_.forget([&](int id) { return dependence_.varies_in_pass(id); });
    }
    for (const int id : reductions) finish_reduction(id);
  }

  Region write_resident_row(const Region& results) {
    const Region region = write_vector_coordinates(true, concat("u * ", s_.sharers(), " + share"),
                                                   s_.steps(true) != s_.sharers() * s_.unroll, results);
    if (s_.is_small || s_.pieces > 0) {  // few threads are there to hide a second wait
      Work early;
      for (int id = 0; id < std::ssize(kernel_.body); ++id) {
        const Instr& instr = kernel_.body[id];
        if (instr.kind == InstrKind::Load && dependence_.varies_in_pass(id) && inputs_of(instr).empty())
          early.needs.push_back(id);
      }
      regions_.write(region, early);
    }
    for (int pass = 0; pass < dependence_.passes(); ++pass) regions_.expect(work_of(pass));
    return region;
  }

  void write_reduction() {
    const Region results = write_result_coordinates();
    write_shared_memory();
    if (s_.cluster > 1) code_.line("fb::join_cluster();");
    if (s_.form == Form::Rows && !s_.resident) exp_sum_of_ = exp_sums_of(kernel_);
    for (const Instr& instr : kernel_.body) {
      if (instr.kind == InstrKind::Scan) code_.line(accumulator(instr), " carry;");
    }
    const Region resident = s_.resident ? write_resident_row(results) : Region();
    write_results(results, 0);
    for (int pass = 0; pass < dependence_.passes(); ++pass) {
      write_pass(pass, results, resident);
      write_results(results, pass + 1);
    }
    Work last = all_writes();
    std::erase_if(last.writes, [&](int number) { return dependence_.varies_in_pass(kernel_.writes[number]); });
    regions_.write(results, last);
  }

  // A thread stays with its columns from row to row, and so sums them in registers.
  void write_sweep() {
    std::vector<int> sums = kernel_.write_numbers();
    std::erase_if(sums, [&](int number) { return kernel_.writes[number].pieces == 0; });
    for (const int number : sums) code_.line("fb::f32 sums", number, "[U][V] = {};");
    code_.line("#pragma unroll 1");
    code_.open("for (count row = block; row < ", count(s_.steps(false)), "; row += ", s_.pieces, ")");
    write_reduction();
    code_.close();
    const std::int64_t columns = kernel_.points(true).constant();
    code_.open("FB_EACH(u, U)");
    code_.line("const count column = (u * ", s_.reduced_threads, " + threadIdx.x) * V;");
    for (const int number : sums) {
      code_.line("fb::store<4>(b", kernel_.writes[number].buffer, " + (block * ", columns, " + column), sums", number,
                 "[u], column < ", columns, ");");
    }
    code_.close();
  }

  const CudaSchedule& s_;
  const Kernel& kernel_;
  const Specialisation& parameters_;
  Dependence dependence_;
  CodeWriter& code_;
  Divisors& divisors_;
  RegionWriter regions_;
  std::map<int, int> exp_sum_of_;  // by the Max that it rides along with
  bool has_met_cluster_ = false;
  int shared_bytes_ = 0;
};

}  // namespace

int write_body(CodeWriter& code, const CudaSchedule& schedule, const Specialisation& parameters, Divisors& divisors) {
  return BodyWriter(code, schedule, parameters, divisors).write();
}

}  // namespace flyback::cuda

// A matrix product and its epilogue: the persistent matmul, with the epilogue's statements between a tile and its
// store.
#include <algorithm>
#include <array>

#include "codegen/triton/emit.h"
#include "codegen/triton/function.h"
#include "codegen/triton/values.h"
#include "schedule/access_pattern.h"

namespace flyback {
namespace triton {
namespace {

using Descriptors = TritonToolchain::Descriptors;

constexpr int kFirstCapabilityWithTma = 90;
constexpr int kAlignment = 8;  // half-precision elements in 16 bytes
constexpr int kDepthAxis = 2;
constexpr std::array kStarts{"top", "left", "start"};  // of a tile, by axis
constexpr std::array kSides{"BLOCK_M", "BLOCK_N", "BLOCK_K"};

// An operand as TMA sees it.
struct Matrix {
  int outer = 0;  // these two are axes
  int inner = 0;
  Expr stride;
  Expr offset;
};

class ProductWriter {
 public:
  ProductWriter(const Specialised& specialised, const Target& target, Descriptors descriptors, int candidate)
      : specialised_(specialised),
        kernel_(specialised.kernel),
        s_(schedule_triton_product(kernel_, target, candidate)),
        descriptors_(target.compute_capability >= kFirstCapabilityWithTma ? descriptors : Descriptors::None),
        names_(parameter_names(specialised.parameters)),
        call_(call_of(specialised.parameters, specialised.arguments)),
        sum_(static_cast<int>(std::ranges::find(kernel_.body, InstrKind::Reduce, &Instr::kind) - kernel_.body.begin())),
        operands_(kernel_.body[kernel_.body[sum_].operands[0]].operands),
        values_(code_, kernel_, specialised.parameters, names_, {kSides[0], kSides[1]}) {}

  EmittedTriton write(const std::string& name) && {
    const std::array matrices{as_matrix(0), as_matrix(1)};
    const bool uses_tma = descriptors_ != Descriptors::None && matrices[0] && matrices[1];
    if (uses_tma) pass_descriptors({*matrices[0], *matrices[1]});
    const std::string schedule = concat(s_, ", ",
                                        descriptors_ == Descriptors::None ? "plain loads"
                                        : !uses_tma ? "plain loads, as an operand is not aligned to 16 bytes"
                                        : descriptors_ == Descriptors::Stable ? "TMA"
                                                                              : "TMA through the experimental API");
    std::vector<std::string> formals;
    for (const TritonArgument& argument : call_.arguments) formals.push_back(argument.name);
    open_function(code_, name, formals);
    write_preamble(code_, specialised_.parameters, names_, schedule);
    open_tile();
    if (!uses_tma) place_tile();
    code_.line("total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)");
    code_.open("for start in range(0, ", values_.index(extent(kDepthAxis)), ", BLOCK_K)");
    if (!uses_tma) code_.line("step = ", widened({"start"}), " + tl.arange(0, BLOCK_K)");
    for (const int side : {0, 1}) {
      code_.line(side == 0 ? "a" : "b", " = ", uses_tma ? load_by_tma(side, *matrices[side]) : load_plainly(side));
    }
    code_.line("total = tl.dot(a, b, total)");
    code_.close();
    if (uses_tma) place_tile();
    write_epilogue();

    call_.grid[0] = specialised_.in_plan(s_.programs);
    TritonSource source = make_module(name, code_.text(), call_, s_.warps);
    source.stages = s_.stages;
    for (int side = 0; uses_tma && side < 2; ++side) source.formals[side].block = block_of(*matrices[side]);
    return {std::move(source), std::move(call_), schedule};
  }

 private:
  [[nodiscard]] const Expr& extent(int axis) const { return kernel_.axes[axis].extent; }
  [[nodiscard]] const Instr& operand(int side) const { return kernel_.body[operands_[side]]; }
  [[nodiscard]] int side_along(int axis) const { return std::array{s_.down, s_.across, s_.depth}.at(axis); }
  [[nodiscard]] std::vector<int> block_of(const Matrix& x) const { return {side_along(x.outer), side_along(x.inner)}; }

  [[nodiscard]] Code widened(const Code& x) const {
    return has_small_indices(specialised_.parameters) ? x : cast(x, DType::Int64);
  }

  // Side 0 lies along axes 0 and 2, and side 1 along 2 and 1.
  [[nodiscard]] std::optional<Matrix> as_matrix(int side) const {
    const Instr& load = operand(side);
    if (!specialised_.parameters[load.buffer].assumed.multiple_of_16) return std::nullopt;
    for (const auto& [outer, inner] : {std::pair(side, kDepthAxis), std::pair(kDepthAxis, side)}) {
      if (stride_along(load.index, inner) != Expr(1)) continue;
      const Expr stride = extent(outer) == 1 ? ceil_div(extent(inner), kAlignment) * kAlignment
                                             : stride_along(load.index, outer).value();
      const Expr offset = load.index - kernel_.axis(inner) - kernel_.axis(outer) * stride;
      if (is_multiple(stride, kAlignment) && is_multiple(offset, kAlignment))
        return Matrix{outer, inner, stride, offset};
    }
    return std::nullopt;
  }

  // They come first. An operand's pointer stays only if the epilogue reads through it.
  void pass_descriptors(const std::array<Matrix, 2>& matrices) {
    std::vector<TritonArgument> arguments;
    for (const int side : {0, 1}) {
      const auto& [outer, inner, stride, offset] = matrices[side];
      TritonArgument map = call_.arguments[operand(side).buffer];
      map.name = side == 0 ? "a_tiles" : "b_tiles";
      map.parameter.kind = Parameter::Kind::Map;
      map.value.value += specialised_.in_plan(offset);
      map.sizes = {specialised_.in_plan(extent(outer)), specialised_.in_plan(extent(inner))};
      map.strides = {specialised_.in_plan(stride), 1};
      arguments.push_back(std::move(map));
    }
    for (int k = 0; k < std::ssize(call_.arguments); ++k) {
      const auto sides = std::ranges::count(operands_, k, [&](int id) { return kernel_.body[id].buffer; });
      if (sides == 0 || std::ranges::count(kernel_.body, k, &Instr::buffer) > sides)
        arguments.push_back(call_.arguments[k]);
    }
    call_.arguments = std::move(arguments);
  }

  void open_tile() {
    for (int axis = 0; axis <= kDepthAxis; ++axis) code_.line(kSides.at(axis), ": tl.constexpr = ", side_along(axis));
    code_.line("tiles_m = ", values_.index(s_.blocks_along(0)));
    code_.line("tiles_n = ", values_.index(s_.blocks_along(1)));
    code_.open("for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0))");
    code_.line("tile_m, tile_n = fb.place_tile(tile, tiles_m, tiles_n)");
    code_.line("top = tile_m * BLOCK_M");
    code_.line("left = tile_n * BLOCK_N");
  }

  void place_tile() {
    for (const int axis : {0, 1}) {
      const Code coordinate{axis == 0 ? "row" : "column", axis == 0 ? kDown : kAcross};
      code_.line(coordinate, " = ", widened({kStarts.at(axis)}), " + tl.arange(0, ", kSides.at(axis), ")",
                 axis == 0 ? "[:, None]" : "[None, :]");
      Code mask;
      if (!is_multiple(extent(axis), side_along(axis))) {
        mask = {concat("is_", coordinate), coordinate.dims};
        code_.line(mask, " = ", infix(coordinate, "<", values_.index(extent(axis))));
      }
      values_.place_axis(axis, coordinate, mask);
    }
  }

  // TMA fills what lies beyond an edge with zeros.
  [[nodiscard]] Code load_by_tma(int side, const Matrix& x) const {
    const char* name = side == 0 ? "a_tiles" : "b_tiles";
    const auto start = [&](int axis) {
      const Code wide{kStarts.at(axis)};
      return has_small_indices(specialised_.parameters) ? wide : cast(wide, DType::Int32);
    };
    const std::string at = concat('[', start(x.outer), ", ", start(x.inner), ']');
    const Code tile{descriptors_ == Descriptors::Stable
                        ? concat(name, ".load(", at, ')')
                        : concat("tl._experimental_descriptor_load(", name, ", ", at, ", [", kSides.at(x.outer), ", ",
                                 kSides.at(x.inner), "], ", type_name(operand(side).storage), ')')};
    return (x.inner == kDepthAxis) == (side == 0) ? tile : call("tl.trans", {tile});
  }

  Code load_plainly(int side) {
    const Instr& load = operand(side);
    const Dims own = side == 0 ? kDown : kAcross;
    const Code step{side == 0 ? "step[None, :]" : "step[:, None]", side == 0 ? kAcross : kDown};
    const IndexSpeller spell{specialised_.parameters, [&](const Atom& atom) -> Code {
                               if (atom.kind == AtomKind::Symbol) return {names_[atom.id]};
                               if (atom.kind != AtomKind::Axis) return {};
                               return atom.id == kDepthAxis ? step : Code{side == 0 ? "row" : "column", own};
                             }};
    Code address = infix({names_[load.buffer]}, "+", spell(load.index));
    if (address.dims != (kDown | kAcross)) {
      address = call("tl.broadcast_to", {address, {side == 0 ? "[BLOCK_M, BLOCK_K]" : "[BLOCK_K, BLOCK_N]"}});
    }
    Code mask = values_.mask(own);
    if (!is_multiple(extent(kDepthAxis), s_.depth)) mask = both(mask, infix(step, "<", spell(extent(kDepthAxis))));
    return mask.empty() ? call("tl.load", {address}) : call("tl.load", {address, mask, {"other=0.0"}});
  }

  void write_epilogue() {
    values_.provide(sum_, {"total", kDown | kAcross});
    values_.store(kernel_.write_numbers(), [](const Write&) { return kDown | kAcross; });
  }

  const Specialised& specialised_;
  const Kernel& kernel_;
  TritonSchedule s_;
  Descriptors descriptors_;
  std::vector<std::string> names_;
  TritonCall call_;
  int sum_;
  std::vector<int> operands_;  // the two Loads
  PythonWriter code_;
  ValueWriter values_;
};

}  // namespace
}  // namespace triton

EmittedTriton emit_triton_product(const Specialised& kernel, const std::string& name, const Target& target,
                                  TritonToolchain::Descriptors descriptors, int candidate) {
  return triton::ProductWriter(kernel, target, descriptors, candidate).write(name);
}

}  // namespace flyback

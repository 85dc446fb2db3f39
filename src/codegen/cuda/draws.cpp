#include "codegen/cuda/draws.h"

#include <algorithm>

#include "support/text.h"

namespace flyback::cuda {
namespace {

// The parameter itself, since sK has only an index's bits.
std::string whole(const Expr& size) {
  return c_index(size, [](const Atom& symbol) { return concat("size", symbol.id); });
}

// The first instruction that has this draw.
std::ptrdiff_t stream_of(const Kernel& kernel, const Draw& draw) {
  const auto has_it = [&](const Instr& instr) { return same_draw(instr.draw.get(), &draw); };
  return std::ranges::find_if(kernel.body, has_it) - kernel.body.begin();
}

}  // namespace

bool has_draws(const Kernel& kernel) { return std::ranges::count(kernel.body, InstrKind::Random, &Instr::kind) > 0; }

void open_streams(CodeWriter& code, const Kernel& kernel) {
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Draw* draw = kernel.body[id].draw.get();
    if (draw == nullptr || stream_of(kernel, *draw) != id) continue;
    code.line("const fb::Stream stream", id, " = fb::open_stream(", whole(draw->seed), ", ", whole(draw->offset), ", ",
              whole(draw->captured), ", ", whole(draw->skipped), ");");
  }
}

std::string draw_formula(const Kernel& kernel, const Instr& instr, const std::string& position) {
  const Draw& draw = *instr.draw;
  const int per_block = values_per_block(draw, instr.type);
  const std::string options =
      draw.distribution == Distribution::Integer ? concat(per_block, ", ", draw.range) : concat("fb::", instr.type);
  return concat("fb::", kDistributions[static_cast<std::size_t>(draw.distribution)], "<", options, ">(fb::draw<",
                per_block, ", ", draw.widest, ">(stream", stream_of(kernel, draw), ", ", whole(draw.threads), ", ",
                whole(draw.count), ", ", position, "))");
}

}  // namespace flyback::cuda

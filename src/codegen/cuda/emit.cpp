// The frame of a CUDA kernel, or of a part of a combo: its headers, its signature and the shape of its launch.
#include "codegen/emit.h"

#include "codegen/cuda/body.h"
#include "codegen/cuda/draws.h"
#include "codegen/cuda/region.h"
#include "codegen/cuda/signature.h"

namespace flyback {
namespace cuda {
namespace {

class FrameWriter {
 public:
  FrameWriter(const CudaSchedule& schedule, const Specialisation& parameters, bool is_part)
      : s_(schedule),
        parameters_(parameters),
        is_part_(is_part),
        divisors_(!is_part && has_small_indices(parameters)) {}

  Emitted write(const std::string& name) {
    Emitted emitted;
    emitted.schedule = to_string(s_);
    emitted.block_threads = s_.block_threads();
    emitted.work = s_.blocks();
    emitted.needs.cluster[0] = s_.cluster;
    emitted.needs.starts_early = s_.starts_early;

    // The body comes first, since it finds out which inverses it needs.
    CodeWriter body;
    body.open();
    write_preamble(body);
    emitted.static_shared_bytes = write_bodies(body);
    body.close();
    emitted.derived_sizes = divisors_.inverses();

    CodeWriter head;
    head.line("// ", emitted.schedule);
    head.line("#include \"flyback/memory.cuh\"");
    head.line("#include \"flyback/", s_.kernel.has_reduced_axes() ? "reduce" : "math", ".cuh\"");
    if (has_draws(s_.kernel)) head.line("#include \"flyback/random.cuh\"");
    head.line();
    const std::string resident =
        s_.pieces > 0 ? concat(", ", row_sweep_for(s_.kernel.points(true).constant()).resident_blocks) : "";
    if (!is_part_) head.line("extern \"C\" __global__ void __launch_bounds__(", s_.block_threads(), resident, ")");
    const std::string signature =
        concat(is_part_ ? "FB_INLINE void " : "", name, "(", join(declarations(emitted.derived_sizes.size())), ") ");
    emitted.source = head.text() + signature + body.text();
    return emitted;
  }

 private:
  [[nodiscard]] std::vector<std::string> declarations(std::size_t inverses) const {
    // wait_for_earlier_kernels says why a kernel that starts early restricts none.
    std::vector<std::string> declared = declare(parameters_, !is_part_ && !s_.starts_early, s_.staged);
    if (is_part_) declared.insert(declared.begin(), "fb::u32 block");
    for (std::size_t k = 0; k < inverses; ++k) declared.push_back(concat("fb::u64 inverse", k));
    return declared;
  }

  void write_preamble(CodeWriter& code) const {
    name_sizes(code, parameters_);
    if (!is_part_) code.line("const fb::u32 block = blockIdx.x;");
    if (s_.starts_early) code.line("fb::wait_for_earlier_kernels();");
    open_streams(code, s_.kernel);
  }

  // Rows of a dynamic length stay in registers while they fit.
  int write_bodies(CodeWriter& code) {
    const Expr length = s_.steps(true);
    const int room = s_.sharers() * s_.unroll;
    if (!s_.resident || proves_le(length, room)) return write_body(code, s_, parameters_, divisors_);
    code.open("if (", c_index(length, [](const Atom& symbol) { return concat("s", symbol.id); }), " <= ", room, ")");
    int shared_bytes = write_body(code, s_, parameters_, divisors_);
    code.line("return;");
    code.close();
    CudaSchedule looped = s_;
    looped.resident = false;
    looped.unroll = (s_.unroll + 1) / 2;  // so that it needs no more registers
    shared_bytes += write_body(code, looped, parameters_, divisors_);
    return shared_bytes;
  }

  const CudaSchedule& s_;
  const Specialisation& parameters_;
  bool is_part_;
  Divisors divisors_;
};

}  // namespace
}  // namespace cuda

Emitted emit_cuda(const Kernel& kernel, const Specialisation& parameters, const std::string& name, const Target& target,
                  int candidate) {
  return cuda::FrameWriter(schedule_for_cuda(kernel, parameters, target, candidate), parameters, false).write(name);
}

Emitted emit_cuda_part(const Kernel& kernel, const Specialisation& parameters, const std::string& name,
                       const Target& target) {
  return cuda::FrameWriter(schedule_as_part(kernel, parameters, target, kComboThreads), parameters, true).write(name);
}

}  // namespace flyback

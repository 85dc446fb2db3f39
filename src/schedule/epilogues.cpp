#include "schedule/epilogues.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"

namespace flyback {
namespace {

// An epilogue shares a thread's registers with the tile.
constexpr std::size_t kMostInstructions = 128;
constexpr std::size_t kMostAccesses = 8;
constexpr int kFurthestMove = 64;

bool takes_template(const Program& program, const MatMul& product) {
  const ProgramBuffer& out = program.buffers[product.out.buffer];
  const Layout& layout = product.out.layout;
  return out.device == Device::Cuda && is_half(out.dtype) && layout.sizes.size() == 2 && layout.offset == 0 &&
         layout.strides == contiguous_strides(layout.sizes);
}

// The kernel's coordinates at the element `position` of `buffer`, if it reads each of the `count` elements once.
std::optional<std::vector<Expr>> coordinates_at(const Kernel& kernel, int buffer, const Expr& position,
                                                const Expr& count) {
  std::optional<Expr> index;
  for (const Instr& instr : kernel.body) {
    if (instr.kind != InstrKind::Load || instr.buffer != buffer) continue;
    if (!instr.guard.empty() || (index && *index != instr.index)) return std::nullopt;
    index = instr.index;
  }
  if (!index) return std::nullopt;
  std::vector<Expr> at(kernel.axes.size());
  std::vector<int> left(at.size());
  std::iota(left.begin(), left.end(), 0);
  std::erase_if(left, [&](int axis) { return kernel.axes[axis].extent == 1; });
  Expr stride = 1;
  Expr dense;
  while (!left.empty()) {
    const auto next = std::ranges::find_if(left, [&](int axis) { return stride_along(*index, axis) == stride; });
    if (next == left.end()) return std::nullopt;
    const Expr& extent = kernel.axes[*next].extent;
    at[*next] = left.size() == 1 ? floor_div(position, stride) : mod(floor_div(position, stride), extent);
    dense += kernel.axis(*next) * stride;
    stride *= extent;
    left.erase(next);
  }
  return dense == *index && stride == count ? std::optional(at) : std::nullopt;
}

std::optional<Kernel> join(const MatMul& product, DType dtype, const Kernel& epilogue, bool keeps_product) {
  const Shape& sizes = product.out.layout.sizes;
  KernelBuilder builder(Device::Cuda, {{sizes[0], false}, {sizes[1], false}, {product.a.layout.sizes[1], true}});
  const Expr m = builder.kernel().axis(0);
  const Expr n = builder.kernel().axis(1);
  const Expr k = builder.kernel().axis(2);
  const Expr position = m * sizes[1] + n;
  const auto at = coordinates_at(epilogue, product.out.buffer, position, sizes[0] * sizes[1]);
  if (!at) return std::nullopt;

  const auto load = [&](const TensorRef& x, const Expr& row, const Expr& column) {
    return builder.load(x.buffer, dtype, x.layout.offset + row * x.layout.strides[0] + column * x.layout.strides[1]);
  };
  const int left = load(product.a, m, k);
  const int right = load(product.b, k, n);
  int result = builder.reduce(Reduction::Sum, builder.apply(Op::Mul, {left, right}));
  if (product.bias) {
    result =
        builder.apply(Op::Add, {result, builder.load(product.bias->buffer, dtype, product.bias->layout.offset + n)});
  }
  result = builder.round(result, dtype);
  if (keeps_product) builder.write({product.out.buffer, dtype, position, result});
  builder.append(epilogue, replace_axes(*at), [&](const Instr& instr) -> std::optional<int> {
    if (instr.kind == InstrKind::Load && instr.buffer == product.out.buffer) return result;
    return std::nullopt;
  });
  return std::move(builder).finish();
}

bool overlap(const std::vector<int>& some, const std::vector<int>& others) {
  return std::ranges::find_first_of(some, others) != some.end();
}

class EpilogueFuser {
 public:
  explicit EpilogueFuser(Program& program)
      : program_(program), is_joined_(program.tasks.size()), users_(program.buffers.size()) {
    for (Task& task : program.tasks) {
      const BufferUse& use = uses_.emplace_back(buffers_used(program, task));
      for (const int buffer : use.reads) ++users_[buffer];
      for (const int buffer : use.writes) ++users_[buffer];
    }
  }

  // From the end, so that of two products that meet in a kernel, the one that need not move takes it.
  void run() {
    std::vector<Task>& tasks = program_.tasks;
    for (int t = static_cast<int>(tasks.size()); t-- > 0;) {
      const auto* product = std::get_if<MatMul>(&tasks[t].work);
      if (product == nullptr || !takes_template(program_, *product)) continue;
      if (const int reader = first_reader(t); reader >= 0) try_to_join(t, *product, reader);
    }
    std::vector<Task> kept;
    for (std::size_t t = 0; t < tasks.size(); ++t) {
      if (!is_joined_[t]) kept.push_back(std::move(tasks[t]));
    }
    tasks = std::move(kept);
  }

 private:
  // -1 if the product cannot move down to it.
  [[nodiscard]] int first_reader(int product) const {
    const BufferUse& own = uses_[product];
    for (int t = product + 1; t < std::min<int>(product + kFurthestMove, std::ssize(uses_)); ++t) {
      const auto* call = std::get_if<HostCall>(&program_.tasks[t].work);
      if (call != nullptr && !call->is_library) break;
      if (overlap(uses_[t].writes, own.reads) || overlap(uses_[t].writes, own.writes)) break;
      if (overlap(uses_[t].reads, own.writes)) return t;
    }
    return -1;
  }

  void try_to_join(int first, const MatMul& product, int second) {
    Task& task = program_.tasks[second];
    const Kernel* kernel = task.kernel();
    BufferUse& use = uses_[second];
    if (kernel == nullptr || kernel->has_reduced_axes() || overlap(use.reads, use.writes)) return;
    if (kernel->body.size() > kMostInstructions || accesses_of(*kernel).size() > kMostAccesses) return;
    if (std::ranges::any_of(kernel->writes, &Write::accumulates)) return;
    const ProgramBuffer& out = program_.buffers[product.out.buffer];
    std::optional<Kernel> joint = join(product, out.dtype, *kernel, out.escapes || users_[product.out.buffer] > 2);
    if (!joint) return;
    task.work = std::move(*joint);
    task.is_product = true;
    task.copy.reset();
    task.origins.insert(task.origins.end(), program_.tasks[first].origins.begin(), program_.tasks[first].origins.end());
    sort_distinct(task.origins);
    use = buffers_used(program_, task);
    uses_[first] = {};
    is_joined_[first] = true;
  }

  Program& program_;
  std::vector<BufferUse> uses_;  // by task
  std::vector<bool> is_joined_;  // by task: a product that has moved into its reader
  std::vector<int> users_;       // by buffer
};

}  // namespace

void fuse_epilogues(Program& program) { EpilogueFuser(program).run(); }

}  // namespace flyback

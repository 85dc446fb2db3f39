#include "schedule/epilogues.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"

namespace flyback {
namespace {

// An epilogue has few registers.
constexpr std::size_t kMostInstructions = 128;
constexpr std::size_t kMostAccesses = 8;
constexpr int kFurthestMove = 64;
constexpr std::size_t kMostParts = 4;

// A kernel over the batches, rows and columns of a product.
class EpilogueBuilder : public KernelBuilder {
 public:
  explicit EpilogueBuilder(const Shape& sizes)
      : KernelBuilder(Device::Cuda, {{sizes.size() == 3 ? sizes[0] : 1}, {sizes[sizes.size() - 2]}, {sizes.back()}}) {}

  // In a contiguous result whose rows are this long.
  [[nodiscard]] Expr position(const Expr& row_length) const {
    return (kernel().axis(0) * kernel().axes[1].extent + kernel().axis(1)) * row_length + kernel().axis(2);
  }
  [[nodiscard]] Expr position() const { return position(kernel().axes[2].extent); }
};

// The distinct places at which the kernel reads a buffer; none if any read has a guard.
std::vector<Expr> reads_of(const Kernel& kernel, int buffer) {
  std::vector<Expr> places;
  for (const Instr& instr : kernel.body) {
    if (instr.kind != InstrKind::Load || instr.buffer != buffer) continue;
    if (!instr.guard.empty()) return {};
    if (std::ranges::count(places, instr.index) == 0) places.push_back(instr.index);
  }
  return places;
}

// The kernel's coordinates where `index` is `position`, if it takes each value below `count` once.
std::optional<std::vector<Expr>> coordinates_at(const Kernel& kernel, const Expr& index, const Expr& position,
                                                const Expr& count) {
  std::vector<Expr> at(kernel.axes.size());
  std::vector<int> left(at.size());
  std::iota(left.begin(), left.end(), 0);
  std::erase_if(left, [&](int axis) { return kernel.axes[axis].extent == 1; });
  Expr stride = 1;
  Expr dense;
  while (!left.empty()) {
    const auto next = std::ranges::find_if(left, [&](int axis) { return stride_along(index, axis) == stride; });
    if (next == left.end()) return std::nullopt;
    const Expr& extent = kernel.axes[*next].extent;
    at[*next] = left.size() == 1 ? floor_div(position, stride) : mod(floor_div(position, stride), extent);
    dense += kernel.axis(*next) * stride;
    stride *= extent;
    left.erase(next);
  }
  return dense == index && stride == count ? std::optional(at) : std::nullopt;
}

// `index` as it would be if rows of 2 * `half` elements had only their first half.
Expr within_halves(const Kernel& kernel, const Expr& index, const Expr& half) {
  Expr narrower = index;
  for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
    const std::optional<Expr> stride = stride_along(index, axis);
    if (const auto rows = stride ? exact_div(*stride, half * 2) : std::nullopt)
      narrower = narrower - kernel.axis(axis) * *rows * half;
  }
  return narrower;
}

Product half_of(Product product, int which) {
  const Expr half = floor_div(product.out.layout.sizes.back(), 2);
  for (TensorRef* tensor : {&product.out, &product.b, product.bias ? &*product.bias : nullptr}) {
    if (tensor == nullptr) continue;
    tensor->layout.sizes.back() = half;
    tensor->layout.offset += tensor->layout.strides.back() * half * which;
  }
  return product;
}

bool overlap(const std::vector<int>& some, const std::vector<int>& others) {
  return std::ranges::find_first_of(some, others) != some.end();
}

bool conflict(const BufferUse& a, const BufferUse& b) {
  return overlap(a.writes, b.reads) || overlap(a.writes, b.writes) || overlap(a.reads, b.writes);
}

class ProductFuser {
 public:
  ProductFuser(Program& program, const ProductRules& rules)
      : program_(program),
        tasks_(program.tasks),
        rules_(rules),
        is_gone_(tasks_.size()),
        taken_in_(tasks_.size()),
        users_(program.buffers.size()) {
    for (Task& task : tasks_) {
      const BufferUse& use = uses_.emplace_back(buffers_used(program, task));
      for (const int buffer : use.reads) ++users_[buffer];
      for (const int buffer : use.writes) ++users_[buffer];
    }
  }

  std::vector<ProductLaunch> run() {
    // From the end, so that of two products that meet in a kernel, the one that need not move takes it.
    for (int t = static_cast<int>(tasks_.size()); t-- > 0;) {
      // What lies in no group would miss its epilogue.
      if (const std::optional<Product> product = open_product(t); product && product->fills_result())
        try_to_join(t, *product);
    }
    std::vector<Task> kept;
    std::vector<ProductLaunch> launches;
    for (int t = 0; t < std::ssize(tasks_); ++t) {
      if (is_gone_[t]) continue;
      std::vector<Task> parts = launch_at(t);
      if (!parts[0].products.empty()) {
        taken_in_[t].push_back(t);
        sort_distinct(taken_in_[t]);
        launches.push_back({kept.size(), parts.size(), std::move(taken_in_[t])});
      }
      std::ranges::move(parts, std::back_inserter(kept));
    }
    tasks_ = std::move(kept);
    return launches;
  }

 private:
  // The task's product, if the template can take it.
  std::optional<Product> open_product(int t) {
    if (const auto* call = std::get_if<HostCall>(&tasks_[t].work)) {
      std::optional<Product> product = as_template_product(*call);
      if (product) program_.buffers[product->out.buffer].source = ProgramBuffer::Source::Allocated;
      return product;
    }
    const auto* product = std::get_if<MatMul>(&tasks_[t].work);
    if (product == nullptr || program_.buffers[product->out.buffer].device != Device::Cuda) return std::nullopt;
    const Layout& out = product->out.layout;
    Product open{*product};
    open.origin = tasks_[t].origins[0];
    const char* obstacle = rules_.obstacle(*product);
    if (out.offset != 0 || out.strides != contiguous_strides(out.sizes)) obstacle = "its result is not contiguous";
    tasks_[t].refusals = {obstacle != nullptr ? obstacle
                          : was_timed(open)   ? "the template was timed, and was not clearly quicker"
                                              : "the library is expected to be as quick"};
    return obstacle == nullptr ? std::optional(open) : std::nullopt;
  }

  [[nodiscard]] bool was_timed(const Product& product) const { return rules_.was_timed && rules_.was_timed(product); }

  void move_into(int taker, int t) {
    taken_in_[taker].push_back(t);
    std::ranges::copy(taken_in_[t], std::back_inserter(taken_in_[taker]));
    uses_[t] = {};
    is_gone_[t] = true;
  }

  [[nodiscard]] bool may_share(const Product& product) const { return rules_.are_alike && product.has_library(); }
  [[nodiscard]] bool are_alike(const Product& first, const Product& second) const {
    return may_share(first) && may_share(second) && rules_.are_alike(first, second);
  }
  [[nodiscard]] bool is_wanted(std::span<const Task> tasks) const {
    return !tasks[0].products[0].has_library() || rules_.is_quicker(tasks);
  }

  [[nodiscard]] DType dtype_of(const Product& product) const { return program_.buffers[product.out.buffer].dtype; }
  [[nodiscard]] bool has_other_users(const Product& product) const {
    return program_.buffers[product.out.buffer].escapes || users_[product.out.buffer] > 2;
  }

  // -1 if the product cannot move down to it.
  [[nodiscard]] int first_reader(int product) const {
    const BufferUse& own = uses_[product];
    for (int t = product + 1; t < std::min<int>(product + kFurthestMove, std::ssize(uses_)); ++t) {
      if (is_fallback(tasks_[t]) || overlap(uses_[t].writes, own.reads) || overlap(uses_[t].writes, own.writes)) break;
      if (overlap(uses_[t].reads, own.writes)) return t;
    }
    return -1;
  }

  [[nodiscard]] bool can_be_epilogue(int t) const {
    const Kernel* kernel = tasks_[t].kernel();
    return kernel != nullptr && !kernel->has_reduced_axes() && !overlap(uses_[t].reads, uses_[t].writes) &&
           kernel->body.size() <= kMostInstructions && accesses_of(*kernel).size() <= kMostAccesses &&
           std::ranges::none_of(kernel->writes, &Write::accumulates);
  }

  // The reader with the product, or with its two halves as a pair, in place of its loads.
  [[nodiscard]] std::optional<Task> joined(const Product& product, const Task& reader) const {
    const Kernel& kernel = *reader.kernel();
    if (multiplies(reader, product.out.buffer)) return std::nullopt;
    std::vector<Expr> places = reads_of(kernel, product.out.buffer);
    const Expr& row_length = product.out.layout.sizes.back();
    std::vector<Product> added{product};
    if (places.size() == 2 && may_share(product) && is_multiple(row_length, 2)) {
      added = {half_of(product, 0), half_of(product, 1)};
      if (places[0] == places[1] + floor_div(row_length, 2)) std::swap(places[0], places[1]);
      if (places[1] != places[0] + floor_div(row_length, 2) || rules_.obstacle(added[1]) != nullptr)
        return std::nullopt;
    }
    const std::size_t before = reader.products.size();
    if (places.size() != added.size() || before + added.size() > 2) return std::nullopt;

    const Shape& sizes = added[0].out.layout.sizes;
    EpilogueBuilder builder(sizes);
    std::optional<std::vector<Expr>> at;
    if (before == 0) {
      const Expr dense = added.size() == 1 ? places[0] : within_halves(kernel, places[0], sizes.back());
      at = coordinates_at(kernel, dense, builder.position(), flyback::product(sizes));
    } else if (are_alike(reader.products[0], product) && kernel.axes == builder.kernel().axes) {
      at = {kernel.axis(0), kernel.axis(1), kernel.axis(2)};
    }
    if (!at || recombine(places[0].substitute(replace_axes(*at))) != builder.position(row_length)) return std::nullopt;

    std::vector<int> results;
    for (const Product& each : added) {
      results.push_back(builder.supplied(static_cast<int>(before + results.size()), dtype_of(product)));
      if (has_other_users(product)) {
        builder.write({product.out.buffer, dtype_of(product), builder.position(row_length) + each.out.layout.offset,
                       results.back()});
      }
    }
    builder.append(kernel, replace_axes(*at), [&](const Instr& instr) -> std::optional<int> {
      if (instr.kind != InstrKind::Load || instr.buffer != product.out.buffer) return std::nullopt;
      return instr.index == builder.position(row_length) ? results.front() : results.back();
    });
    Task joint{std::move(builder).finish(), reader.origins, std::nullopt, reader.refusals, false, reader.products};
    joint.products.insert(joint.products.end(), added.begin(), added.end());
    return joint;
  }

  void try_to_join(int first, const Product& product) {
    const int second = first_reader(first);
    if (second < 0 || !can_be_epilogue(second)) return;
    std::optional<Task> joint = joined(product, tasks_[second]);
    if (!joint || !is_wanted({&*joint, 1})) return;
    joint->origins.insert(joint->origins.end(), tasks_[first].origins.begin(), tasks_[first].origins.end());
    sort_distinct(joint->origins);
    uses_[second] = buffers_used(program_, tasks_[second] = std::move(*joint));
    move_into(second, first);
  }

  // The task as a part of the template's launch, if it can be one.
  std::optional<Task> as_part(int t) {
    if (is_gone_[t]) return std::nullopt;
    if (!tasks_[t].products.empty()) return tasks_[t];
    const std::optional<Product> product = open_product(t);
    if (!product) return std::nullopt;
    EpilogueBuilder builder(product->out.layout.sizes);
    builder.write(
        {product->out.buffer, dtype_of(*product), builder.position(), builder.supplied(0, dtype_of(*product))});
    return Task{std::move(builder).finish(), tasks_[t].origins, std::nullopt, {}, false, {*product}};
  }

  // The task, and any later products of the same left operand that gain from moving up to it.
  std::vector<Task> launch_at(int first) {
    std::optional<Task> own = as_part(first);
    if (!own) return {std::move(tasks_[first])};
    std::vector<Task> parts{std::move(*own)};
    std::vector<int> moved;
    const int end = may_share(parts[0].products[0]) ? std::min<int>(first + kFurthestMove, std::ssize(tasks_)) : first;
    for (int t = first + 1; t < end && parts.size() < kMostParts && !is_fallback(tasks_[t]); ++t) {
      const auto holds_it_back = [&](const BufferUse& use) { return conflict(use, uses_[t]); };
      if (!overlap(uses_[t].reads, uses_[first].reads)) continue;
      std::optional<Task> part = as_part(t);
      if (!part || part->products.size() != parts[0].products.size() ||
          !are_alike(parts[0].products[0], part->products[0]) ||
          std::any_of(uses_.begin() + first, uses_.begin() + t, holds_it_back)) {
        continue;
      }
      part->shares_launch = true;
      parts.push_back(std::move(*part));
      moved.push_back(t);
    }
    if (!is_wanted(parts)) {
      parts.resize(1);
      moved.clear();
      if (tasks_[first].products.empty() && !is_wanted(parts)) return {std::move(tasks_[first])};
    }
    for (const int t : moved) move_into(first, t);
    return parts;
  }

  Program& program_;
  std::vector<Task>& tasks_;
  const ProductRules& rules_;
  std::vector<BufferUse> uses_;             // by task
  std::vector<bool> is_gone_;               // by task: it has moved into another
  std::vector<std::vector<int>> taken_in_;  // by task: those that have moved into it
  std::vector<int> users_;                  // by buffer
};

}  // namespace

std::vector<ProductLaunch> fuse_products(Program& program, const ProductRules& rules) {
  return ProductFuser(program, rules).run();
}

}  // namespace flyback

#include "runtime/replay/spans.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "runtime/prepared_plan.h"

namespace flyback {
namespace {

bool reserves_random(const Step& step) {
  const auto* call = std::get_if<HostCall>(&step);
  const auto is_size = [](const Operand& operand) { return std::holds_alternative<Expr>(operand); };
  return call != nullptr && std::holds_alternative<ReserveRandom>(call->routine) &&
         std::ranges::all_of(call->operands, is_size) &&
         std::ranges::all_of(call->results, [](const Binding& result) { return result.buffer < 0; });
}

bool belongs_in_span(const Plan& plan, const Step& step) {
  if (const auto* allocate = std::get_if<Allocate>(&step)) return plan.buffers[allocate->buffer].device == Device::Cuda;
  return std::holds_alternative<Reuse>(step) || std::holds_alternative<Release>(step) || is_gpu_step(plan, step) ||
         reserves_random(step);
}

void collect_shape_symbols(const Plan& plan, const Step& step, std::vector<int>& symbols) {
  const auto collect = [&](const Layout& layout) {
    for (const Expr& size : layout.sizes) collect_symbols(size, symbols);
    for (const Expr& stride : layout.strides) collect_symbols(stride, symbols);
  };
  if (const int buffer = allocated_buffer(plan, step); buffer >= 0) collect(plan.buffers[buffer].layout);
  for (const TensorRef& tensor : library_tensors(plan, step)) collect(tensor.layout);
  if (const auto* launch = std::get_if<Launch>(&step)) {
    for (const Expr* side : {&launch->work, &launch->grid_y, &launch->grid_z}) collect_symbols(*side, symbols);
  }
}

// A stretch gives all of its buffers their addresses at once, and needs its sizes before any step.
bool can_be_laid_out(const Plan& plan, const Span& span) {
  std::vector<bool> is_used(plan.buffers.size());
  std::vector<int> late_symbols;
  for (std::size_t index = span.begin; index < span.end; ++index) {
    const Step& step = plan.steps[index];
    int filled = allocated_buffer(plan, step);
    if (const auto* release = std::get_if<Release>(&step)) {
      is_used[release->buffer] = true;
    } else if (const auto* reuse = std::get_if<Reuse>(&step)) {
      is_used[reuse->from] = true;
      filled = reuse->buffer;
    } else if (reserves_random(step)) {
      for (const Binding& result : std::get<HostCall>(step).results) collect_symbols(result.integer, late_symbols);
    }
    if (filled >= 0 && is_used[filled]) return false;
  }
  return std::ranges::find_first_of(span.symbols, late_symbols) == span.symbols.end();
}

}  // namespace

std::vector<Span> find_spans(const Plan& plan) {
  std::vector<Span> spans;
  for (std::size_t index = 0; index < plan.steps.size(); ++index) {
    Span span{index, index, 0, {}};
    for (; index < plan.steps.size() && belongs_in_span(plan, plan.steps[index]); ++index) {
      if (is_gpu_step(plan, plan.steps[index])) ++span.gpu_steps;
      collect_shape_symbols(plan, plan.steps[index], span.symbols);
    }
    span.end = index;
    if (span.gpu_steps >= kFewestReplayedSteps && can_be_laid_out(plan, span)) spans.push_back(std::move(span));
  }
  return spans;
}

bool is_gpu_step(const Plan& plan, const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step)) return plan.kernels[launch->kernel].device == Device::Cuda;
  if (const auto* matmul = std::get_if<MatMul>(&step)) return plan.buffers[matmul->out.buffer].device == Device::Cuda;
  const auto* call = std::get_if<HostCall>(&step);
  return call != nullptr && is_gpu_convolution(plan, *call);
}

std::vector<TensorRef> library_tensors(const Plan& plan, const Step& step) {
  if (const auto* matmul = std::get_if<MatMul>(&step)) {
    std::vector<TensorRef> tensors{matmul->out, matmul->a, matmul->b};
    if (matmul->bias) tensors.push_back(*matmul->bias);
    return tensors;
  }
  const auto* call = std::get_if<HostCall>(&step);
  if (call == nullptr || !is_gpu_convolution(plan, *call)) return {};
  const int out = call->results[0].buffer;
  return {
      {out, plan.buffers[out].layout}, std::get<TensorRef>(call->operands[0]), std::get<TensorRef>(call->operands[1])};
}

int allocated_buffer(const Plan& plan, const Step& step) {
  if (const auto* allocate = std::get_if<Allocate>(&step)) return allocate->buffer;
  const auto* call = std::get_if<HostCall>(&step);
  return call != nullptr && is_gpu_convolution(plan, *call) ? call->results[0].buffer : -1;
}

void collect_symbols(const Expr& size, std::vector<int>& symbols) {
  if (size.is_constant()) return;
  size.for_each_atom([&](const Atom& atom) {
    if (atom.kind == AtomKind::Symbol && std::ranges::count(symbols, atom.id) == 0) symbols.push_back(atom.id);
  });
}

}  // namespace flyback

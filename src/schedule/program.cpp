#include "schedule/program.h"

#include <algorithm>

#include "ir/dependence.h"
#include "support/text.h"

namespace flyback {

void for_each_buffer(Operand& operand, const BufferVisitor& visit) {
  if (auto* tensor = std::get_if<TensorRef>(&operand)) visit(tensor->buffer, false);
  if (auto* object = std::get_if<ObjectRef>(&operand)) visit(object->buffer, false);
}

void for_each_buffer(Task& task, const BufferVisitor& visit) {
  const auto visit_operands = [&](MatMul& product) {
    visit(product.a.buffer, false);
    visit(product.b.buffer, false);
    if (product.bias) visit(product.bias->buffer, false);
  };
  if (Kernel* kernel = task.kernel()) {
    for (Product& product : task.products) {
      visit_operands(product);
      for (std::optional<TensorRef>* more : {&product.scales_a, &product.scales_b, &product.group_ends}) {
        if (*more) visit((*more)->buffer, false);
      }
    }
    for (Instr& instr : kernel->body) {
      if (instr.kind == InstrKind::Load) visit(instr.buffer, false);
    }
    for (Write& write : kernel->writes) visit(write.buffer, true);
  } else if (auto* product = std::get_if<MatMul>(&task.work)) {
    visit_operands(*product);
    visit(product->out.buffer, true);
  } else {
    auto& call = std::get<HostCall>(task.work);
    for (Operand& operand : call.operands) for_each_buffer(operand, visit);
    for (int& held : task.holds) visit(held, false);
    for (Binding& result : call.results) {
      if (result.buffer >= 0) visit(result.buffer, true);
    }
  }
}

void sort_distinct(std::vector<int>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

BufferUse buffers_used(const Program& program, Task& task) {
  BufferUse use;
  for_each_buffer(task, [&](int& buffer, bool is_written) {
    (is_written ? use.writes : use.reads).push_back(buffer);
    const std::vector<int>& aliases = program.buffers[buffer].may_alias;
    if (!is_written) use.reads.insert(use.reads.end(), aliases.begin(), aliases.end());
  });
  sort_distinct(use.reads);
  sort_distinct(use.writes);
  return use;
}

bool are_independent(const Program& program, Task& first, Task& second) {
  const auto meet = [](const std::vector<int>& a, const std::vector<int>& b) {
    return std::ranges::find_first_of(a, b) != a.end();
  };
  const BufferUse a = buffers_used(program, first);
  const BufferUse b = buffers_used(program, second);
  return !meet(a.writes, b.reads) && !meet(a.reads, b.writes) && !meet(a.writes, b.writes);
}

bool is_fallback(const Task& task) {
  const auto* call = std::get_if<HostCall>(&task.work);
  return call != nullptr && !call->is_library;
}

bool is_bare_product(const Task& task) { return task.kernel()->writes.back().buffer == task.products[0].out.buffer; }

bool multiplies(const Task& task, int buffer) {
  return std::ranges::any_of(task.products, [&](const Product& product) {
    const auto is_it = [&](const std::optional<TensorRef>& tensor) { return tensor && tensor->buffer == buffer; };
    return is_it(product.a) || is_it(product.b) || is_it(product.bias) || is_it(product.scales_a) ||
           is_it(product.scales_b) || is_it(product.group_ends);
  });
}

bool updates_in_place_safely(const Kernel& kernel) {
  std::optional<Dependence> dependence;
  for (const Write& write : kernel.writes) {
    for (const Instr& instr : kernel.body) {
      if (instr.kind != InstrKind::Load || instr.buffer != write.buffer) continue;
      if (instr.index != write.index || write.accumulates || inputs_of(write).size() > 1) return false;
      if (!kernel.has_reduced_axes()) continue;
      if (!dependence) dependence.emplace(kernel);
      if (!dependence->varies_in_pass(write) || dependence->depth(write) + 1 != dependence->passes()) return false;
    }
  }
  return true;
}

std::string to_string(const Program& program) {
  std::string text;
  for (const Task& task : program.tasks) {
    if (const Kernel* kernel = task.kernel()) {
      for (const MatMul& product : task.products)
        text += concat("supply b", product.a.buffer, " @ b", product.b.buffer, "\n");
      text += to_string(*kernel);
    } else if (const auto* product = std::get_if<MatMul>(&task.work)) {
      text += concat("matmul b", product->out.buffer, " = b", product->a.buffer, " @ b", product->b.buffer, "\n");
    } else {
      text += concat("call ", std::get<HostCall>(task.work).op, "\n");
    }
  }
  return text;
}

}  // namespace flyback

// A graph on its way to a plan: kernels and calls in an order that they can run in, over numbered buffers.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/loop.h"
#include "ops/template_products.h"
#include "plan/plan.h"

namespace flyback {

struct ProgramBuffer : Buffer {
  enum class Source : std::uint8_t {
    Allocated,
    Input,
    FreshResult,   // of a host call that keeps no hold on it, so the plan may write over it
    SharedResult,  // of any other: a custom op may hand out a tensor that it keeps
  };
  Source source = Source::Allocated;
  bool escapes = false;        // an output or a fallback's operand: others may hold on to it
  bool is_saved = false;       // an input that only the plan is expected to hold, so its last use frees it
  bool is_donated = false;     // one of those that a kernel may write over
  std::vector<int> may_alias;  // the operands, and the inputs behind them, whose memory a fallback's result may share
};

// Marks a kernel that only copies one whole buffer to another.
struct Copy {
  int from = -1;
  int to = -1;
};

// By the hints.
struct Traffic {
  double bytes = 0;
  double multiplies = 0;
};

struct Task {
  std::variant<Kernel, MatMul, HostCall> work;
  std::vector<int> origins;  // ATen nodes, sorted
  std::optional<Copy> copy;
  std::vector<std::string> refusals;
  bool shares_launch = false;  // with the task before it, so the two may run at once
  // If there are any, the kernel is their epilogue, and a template supplies its elements of them. Its axes are their
  // batch, rows and columns. They write nothing themselves, and so their `out` gives only sizes and a type.
  std::vector<Product> products = {};
  bool stays_apart = false;     // splitting and fusion leave it as it is
  std::vector<int> holds = {};  // of a wait: the buffers that its collective reads until then
  Traffic traffic = {};

  [[nodiscard]] Kernel* kernel() { return std::get_if<Kernel>(&work); }
  [[nodiscard]] const Kernel* kernel() const { return std::get_if<Kernel>(&work); }
};

struct Program {
  int symbol_count = 0;
  std::vector<ProgramBuffer> buffers;
  std::vector<Binding> inputs;
  std::vector<Task> tasks;
  std::vector<Operand> outputs;
};

// Visits each mention of a buffer, which the visitor may change.
using BufferVisitor = std::function<void(int& buffer, bool is_written)>;
void for_each_buffer(Task& task, const BufferVisitor& visit);
void for_each_buffer(Operand& operand, const BufferVisitor& visit);

// Sorted and distinct. Reading a buffer counts as reading all that it may alias.
struct BufferUse {
  std::vector<int> reads;
  std::vector<int> writes;
};
BufferUse buffers_used(const Program& program, Task& task);

// Whether, as far as their buffers go, the two may run in either order.
bool are_independent(const Program& program, Task& first, Task& second);

// Whether PyTorch runs it. Such a task may define a size, or change any tensor. A collective is one.
bool is_fallback(const Task& task);

// Whether the buffer is an operand of one of the task's `products`.
bool multiplies(const Task& task, int buffer);

// Whether the epilogue of the task's `products` only stores the first of them.
bool is_bare_product(const Task& task);

// Whether each buffer that a kernel both reads and writes is used as loop.h allows.
bool updates_in_place_safely(const Kernel& kernel);

void sort_distinct(std::vector<int>& ids);

std::string to_string(const Program& program);

}  // namespace flyback

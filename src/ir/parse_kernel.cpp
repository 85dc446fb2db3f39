#include <unordered_map>
#include <utility>

#include "ir/kernel_syntax.h"
#include "ir/parse.h"
#include "ir/text_reader.h"

namespace flyback {
namespace {

class KernelParser {
 public:
  Kernel parse(std::string_view text) {
    for (LineReader& line : LineReader::lines_of(text)) {
      if (line.accept("kernel")) {
        kernel_.device = line.accept_device().value_or(Device::Cpu);
      } else if (line.accept("write")) {
        read_write(line);
      } else if (number_in(line.peek_word(), 'i')) {
        read_axis(line);
      } else if (!line.accept_symbol(symbols_)) {
        read_instr(line);
      }
      line.expect_end();
    }
    return std::move(kernel_);
  }

 private:
  void read_axis(LineReader& line) {
    line.expect(concat('i', kernel_.axes.size()));
    line.expect("<");
    const Expr extent = line.expr(scope_);
    kernel_.axes.push_back({extent, line.accept("reduced")});
  }

  void read_write(LineReader& line) {
    Write write;
    write.storage = line.dtype();
    read_place(line, write.buffer, write.index);
    if (const auto how = line.accept_one_of(kAccumulations)) {
      write.accumulates = true;
      write.reduction = static_cast<Reduction>(*how);
    }
    line.expect("=");
    write.value = value(line);
    kernel_.writes.push_back(std::move(write));
  }

  void read_instr(LineReader& line) {
    const std::string_view name = line.word();
    Instr instr;
    line.expect(":");
    instr.type = line.dtype();
    line.expect("=");
    if (const auto op = line.accept_op()) {
      instr.kind = InstrKind::Apply;
      instr.op = *op;
    } else {
      const auto kind = line.next_is("apply") ? std::nullopt : line.accept_one_of(kInstrKinds);
      if (!kind) line.fail("unknown operation '", line.peek_word(), "'");
      instr.kind = static_cast<InstrKind>(*kind);
    }
    read_arguments(line, instr);
    if (line.accept("if")) {
      do {
        instr.guard.push_back(line.condition(scope_));
      } while (line.accept(","));
    }
    if (!ids_.emplace(name, static_cast<int>(kernel_.body.size())).second) line.fail(name, " is defined twice");
    kernel_.body.push_back(std::move(instr));
  }

  void read_arguments(LineReader& line, Instr& instr) const {
    switch (instr.kind) {
      case InstrKind::Constant: instr.value = line.scalar(instr.type); return;
      case InstrKind::Index: instr.index = line.expr(scope_); return;
      case InstrKind::Test: instr.index = line.condition(scope_); return;
      case InstrKind::Random:
        instr.draw = std::make_shared<const Draw>(line.draw(scope_));
        line.expect("at");
        instr.index = line.expr(scope_);
        return;
      case InstrKind::Supplied:
        instr.storage = line.dtype();
        instr.value = line.scalar(DType::Int64);
        line.expect("at");
        instr.index = line.expr(scope_);
        return;
      case InstrKind::Load:
        instr.storage = line.accept_dtype().value_or(instr.type);
        read_place(line, instr.buffer, instr.index);
        return;
      case InstrKind::Round: instr.storage = line.dtype(); break;
      case InstrKind::Reduce:
      case InstrKind::Scan: instr.reduction = line.reduction(); break;
      default: break;
    }
    do {
      instr.operands.push_back(value(line));
    } while (line.accept(","));
    if (instr.kind == InstrKind::CheckIndex) {
      line.expect("below");
      instr.index = line.expr(scope_);
      instr.wraps = line.accept("wraps");
    } else if (gives_position(instr.reduction)) {
      line.expect("at");
      instr.index = line.expr(scope_);
    }
  }

  // "b0[index]"
  void read_place(LineReader& line, int& buffer, Expr& index) const {
    const std::optional<int> id = number_in(line.word(), 'b');
    if (!id) line.fail("expected a buffer such as b0");
    buffer = *id;
    line.expect("[");
    index = line.expr(scope_);
    line.expect("]");
  }

  int value(LineReader& line) const {
    const std::string_view name = line.word();
    const auto found = ids_.find(name);
    if (found == ids_.end()) line.fail(name, " is not defined above");
    return found->second;
  }

  [[nodiscard]] std::optional<Expr> leaf(std::string_view name) const {
    if (const auto id = number_in(name, 'i'); id && std::cmp_less(*id, kernel_.axes.size())) return kernel_.axis(*id);
    if (const auto found = ids_.find(name); found != ids_.end()) {
      const Instr& check = kernel_.body[static_cast<std::size_t>(found->second)];
      if (check.kind == InstrKind::CheckIndex) return Expr::loaded(found->second, check.index);
    }
    return find_symbol(symbols_, name);
  }

  Kernel kernel_;
  Symbols symbols_;
  std::unordered_map<std::string_view, int> ids_;
  Scope scope_ = [this](std::string_view name) { return leaf(name); };
};

}  // namespace

Kernel parse_kernel(std::string_view text) { return KernelParser().parse(text); }

}  // namespace flyback

#include "bindings/host_callable.h"

#include <algorithm>
#include <array>
#include <memory_resource>

#include "support/error.h"

namespace flyback {

HostCallable::HostCallable(nb::handle description) {
  if (!nb::isinstance<nb::tuple>(description) || nb::len(description) != 3) {
    throw InputError(concat("a callee must be (function, args, kwargs), not ", nb::repr(description).c_str()));
  }
  function_ = description[0];
  for (const nb::handle argument : nb::tuple(description[1])) arguments_.push_back(parse(argument));
  positional_count_ = arguments_.size();
  nb::list keywords;
  for (const auto [keyword, argument] : nb::cast<nb::dict>(description[2])) {
    keywords.append(nb::str(keyword));
    arguments_.push_back(parse(argument));
  }
  if (!keywords.empty()) keywords_ = nb::tuple(keywords);
}

nb::object HostCallable::operator()(const OperandSource& operand) const {
  std::array<std::byte, 512> stack;
  std::pmr::monotonic_buffer_resource memory(stack.data(), stack.size());
  std::pmr::vector<nb::object> owners(&memory);
  std::pmr::vector<PyObject*> arguments(&memory);
  owners.reserve(arguments_.size());
  arguments.reserve(arguments_.size());
  for (const Argument& argument : arguments_) arguments.push_back(owners.emplace_back(build(argument, operand)).ptr());
  PyObject* result = PyObject_Vectorcall(function_.ptr(), arguments.data(), positional_count_, keywords_.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

HostCallable::Argument HostCallable::parse(nb::handle value) {
  using Kind = Argument::Kind;
  Argument argument;
  if (nb::isinstance<Slot>(value)) {
    argument.kind = Kind::Operand;
    argument.operand = nb::cast<Slot>(value).index;
    operand_count_ = std::max(operand_count_, argument.operand + 1);
    return argument;
  }
  if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
    argument.kind = nb::isinstance<nb::list>(value) ? Kind::List : Kind::Tuple;
    for (const nb::handle item : value) argument.items.push_back(parse(item));
  } else if (nb::isinstance<nb::dict>(value)) {
    argument.kind = Kind::Dict;
    for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
      argument.items.push_back(parse(key));
      argument.items.push_back(parse(item));
    }
  }
  if (std::ranges::all_of(argument.items, [](const Argument& item) { return item.kind == Kind::Constant; })) {
    return {Kind::Constant, nb::borrow(value), 0, {}};
  }
  return argument;
}

nb::object HostCallable::build(const Argument& argument, const OperandSource& operand) {
  using Kind = Argument::Kind;
  if (argument.kind == Kind::Constant) return argument.constant;
  if (argument.kind == Kind::Operand) return operand(argument.operand);
  if (argument.kind == Kind::Dict) {
    nb::dict dict;
    for (std::size_t at = 0; at < argument.items.size(); at += 2) {
      dict[build(argument.items[at], operand)] = build(argument.items[at + 1], operand);
    }
    return dict;
  }
  nb::list list;
  for (const Argument& item : argument.items) list.append(build(item, operand));
  if (argument.kind == Kind::Tuple) return nb::tuple(list);
  return list;
}

}  // namespace flyback

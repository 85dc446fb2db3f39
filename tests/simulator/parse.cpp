// Reads PTX as NVRTC writes it, inline assembly included.
#include <cctype>
#include <cstring>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "program.h"

namespace simulator {

bool Statement::take(std::string_view modifier) {
  const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

int Statement::take_one_of(std::initializer_list<std::string_view> choices) {
  for (int place = 0; const std::string_view choice : choices) {
    if (take(choice)) return place;
    ++place;
  }
  return -1;
}

void Statement::ignore(std::initializer_list<std::string_view> harmless) {
  for (const std::string_view modifier : harmless) take(modifier);
}

Type Statement::take_type() {
  for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier) {
    if (const std::optional<Type> type = type_named(*modifier)) {
      modifiers.erase(modifier);
      return *type;
    }
  }
  throw Unsupported{};
}

namespace {

struct Token {
  std::string text;
  int line;
};

void split_line(const std::string& text, int line, std::vector<Token>& tokens) {
  const std::size_t end = std::min(text.find("//"), text.size());
  for (std::size_t at = 0; at < end;) {
    std::size_t past = at;
    while (past < end) {
      const bool is_scope = text.compare(past, 2, "::") == 0;
      if (!is_scope && std::isalnum(text[past]) == 0 && std::strchr("_$%.", text[past]) == nullptr) break;
      past += is_scope ? 2 : 1;
    }
    past = std::max(past, at + 1);
    if (std::isspace(text[at]) == 0) tokens.push_back({text.substr(at, past - at), line});
    at = past;
  }
}

// An instruction that is not simulated is a fault only once a thread reaches it.
Action decode(Statement& statement) {
  try {
    for (const auto family :
         {decode_control, decode_copy, decode_memory, decode_barrier, decode_tensor_core, decode_scalar}) {
      if (Action action = family(statement)) return statement.modifiers.empty() ? action : throw Unsupported{};
    }
    throw Unsupported{};
  } catch (const Unsupported&) {
    return [](Thread&) { throw Fault("the simulator does not have this instruction"); };
  }
}

class Parser {
 public:
  explicit Parser(const std::string& ptx) {
    std::istringstream stream(ptx);
    for (std::string line; std::getline(stream, line);) {
      split_line(line, static_cast<int>(program_.lines.size()), tokens_);
      program_.lines.push_back(line);
    }
    for (const char* name : kSpecialRegisters) scopes_[0][name] = new_register(0);
    new_register(1);
    scopes_[0]["_"] = kUnused;
    scopes_[0]["WARP_SZ"] = constant(32);
  }

  Program module() && {
    while (at_ < tokens_.size()) {
      if (accept(".version") || accept(".target") || accept(".address_size")) {
        next();
      } else if (peek() == ".entry" || peek() == ".func") {
        function(next() == ".entry");
      } else if (!accept(".visible") && !accept(".extern") && !accept(".weak") && !accept(";")) {
        variable(false);
      }
    }
    program_.shared_end = round_up(program_.shared_end, dynamic_alignment_);
    for (const int reg : dynamic_shared_) program_.registers[reg] = program_.shared_end;
    return std::move(program_);
  }

 private:
  static constexpr int kUnused = -1;  // declared, with no register until something names it

  static u64 round_up(u64 value, u64 step) { return (value + step - 1) / step * step; }

  [[nodiscard]] const std::string& peek(std::size_t ahead = 0) const { return tokens_.at(at_ + ahead).text; }
  const std::string& next() { return tokens_.at(at_++).text; }
  bool accept(std::string_view text) {
    if (at_ == tokens_.size() || peek() != text) return false;
    next();
    return true;
  }
  [[noreturn]] void refuse(const std::string& what) const {
    const int line = tokens_[at_ - 1].line;
    throw Fault("the simulator cannot read " + what + " in line " + std::to_string(line + 1) + ": " +
                program_.lines[line]);
  }
  void expect(std::string_view text) {
    if (next() != text) refuse(tokens_[at_ - 1].text);
  }

  u64 number() {
    if (accept("-")) return -number();
    const std::string& text = next();
    if (std::isdigit(text[0]) == 0 || text.find('.') != std::string::npos) refuse(text);
    const bool is_float = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]) != nullptr;
    return is_float ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
  }

  int new_register(u64 value) {
    program_.registers.push_back(value);
    return static_cast<int>(program_.registers.size()) - 1;
  }

  int constant(u64 value) {
    const auto [found, is_new] = constants_.try_emplace(value);
    return is_new ? found->second = new_register(value) : found->second;
  }

  int value() {
    if (peek() == "-" || std::isdigit(peek()[0]) != 0) return constant(number());
    const std::string& name = next();
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      const auto found = scope->find(name);
      if (found == scope->end()) continue;
      return found->second == kUnused ? found->second = new_register(kGarbage) : found->second;
    }
    const auto [label, is_new] = labels_ahead_.try_emplace(name);
    return is_new ? label->second = new_register(0) : label->second;
  }

  Variable variable(bool is_of_kernel) {
    const std::string& space = next();
    const u64 stated_alignment = accept(".align") ? number() : 1;
    const std::optional<Type> type = type_named(next().substr(1));
    if (!type) refuse("this declaration");
    while (peek()[0] == '.') {  // what a pointer points to
      if (next() == ".align") number();
    }
    const std::string& name = next();
    u64 bytes = type->bytes();
    const u64 alignment = std::max(stated_alignment, bytes);
    if (accept("[")) {
      bytes *= peek() == "]" ? 0 : number();
      expect("]");
    }
    const auto place_after = [&](u64& end) { return (end = round_up(end, alignment) + bytes) - bytes; };
    const int reg = scopes_.back()[name] = new_register(0);
    u64 address = 0;
    if (space == ".shared") {
      program_.shared_addresses.push_back(reg);
      if (bytes > 0) {
        address = place_after(program_.shared_end);
      } else {
        dynamic_shared_.push_back(reg);
        dynamic_alignment_ = std::max(dynamic_alignment_, alignment);
      }
    } else if (space == ".global" || space == ".const") {
      address = table(bytes, *type);
    } else if (is_of_kernel) {
      address = kParameterWindow + place_after(program_.parameter_bytes);
    } else {
      address = kLocalWindow + place_after(program_.local_bytes);
    }
    return {program_.registers[reg] = address, bytes};
  }

  u64 table(u64 bytes, Type type) {
    std::vector<u8>& contents = program_.tables.emplace_back();
    if (accept("=")) {
      accept("{");
      do {
        const u64 element = number();
        for (int byte = 0; byte < type.bytes(); ++byte) contents.push_back(element >> 8 * byte);
      } while (accept(","));
      accept("}");
    }
    contents.resize(bytes);
    return reinterpret_cast<u64>(contents.data());
  }

  std::vector<Variable> formals(bool is_of_kernel) {
    std::vector<Variable> found;
    if (!accept("(")) return found;
    for (; !accept(")"); accept(",")) found.push_back(variable(is_of_kernel));
    return found;
  }

  // Nothing recurses, so each function's registers and variables have one place.
  void function(bool is_kernel) {
    scopes_.emplace_back();
    std::vector<Variable> results = formals(false);
    Function& function = program_.functions[next()];
    function.results = std::move(results);
    function.parameters = formals(is_kernel);
    while (peek() != "{" && peek() != ";") next();
    if (next() == "{") {
      function.start = static_cast<int>(program_.code.size());
      block();
    }
    if (!labels_ahead_.empty()) throw Fault("the simulator does not know " + labels_ahead_.begin()->first);
    scopes_.pop_back();
  }

  void block() {
    scopes_.emplace_back();
    while (!accept("}")) {
      if (accept("{")) {
        block();
      } else if (accept(".reg")) {
        registers();
      } else if (accept(".pragma")) {
        while (next() != ";") continue;
      } else if (peek()[0] == '.') {
        variable(false);
      } else if (peek(1) == ":") {
        label();
      } else if (!accept(";")) {
        instruction();
      }
    }
    scopes_.pop_back();
  }

  void registers() {
    next();
    do {
      const std::string& name = next();
      if (accept("<")) {
        for (u64 count = number(); count > 0; --count) scopes_.back()[name + std::to_string(count - 1)] = kUnused;
        expect(">");
      } else {
        scopes_.back()[name] = kUnused;
      }
    } while (accept(","));
  }

  void label() {
    const std::string& name = next();
    expect(":");
    const auto ahead = labels_ahead_.extract(name);
    const int reg = scopes_.back()[name] = ahead ? ahead.mapped() : new_register(0);
    program_.registers[reg] = program_.code.size();
  }

  void operand(Operand& into) {
    into.is_negated = accept("!");
    if (program_.functions.contains(peek())) {
      into.function = next();
    } else if (accept("{") || accept("[") || accept("(")) {
      for (; !accept("}") && !accept("]") && !accept(")"); accept(",")) operand(into);
    } else {
      into.registers.push_back(value());
      if (accept("|")) into.registers.push_back(value());
      if (accept("+")) into.offset = static_cast<i64>(number());
    }
  }

  void instruction() {
    Instruction& made = program_.code.emplace_back();
    made.line = tokens_[at_].line;
    if (accept("@")) {
      made.is_guard_negated = accept("!");
      made.guard = value();
    }
    Statement statement;
    std::istringstream parts(next());
    std::getline(parts, statement.name, '.');
    for (std::string part; std::getline(parts, part, '.');) statement.modifiers.push_back(part);
    for (; !accept(";"); accept(",")) {
      Operand& latest = statement.operands.emplace_back();
      operand(latest);
      made.used.insert(made.used.end(), latest.registers.begin(), latest.registers.end());
    }
    // ptxas removes the plain moves that the compiler leaves between a wgmma and its wait.
    if (statement.name == "wgmma" || (statement.name == "mov" && made.used.size() == 2)) made.used.clear();
    made.action = decode(statement);
  }

  Program program_;
  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  std::vector<std::unordered_map<std::string, int>> scopes_{1};
  std::unordered_map<std::string, int> labels_ahead_;
  std::unordered_map<u64, int> constants_;
  std::vector<int> dynamic_shared_;
  u64 dynamic_alignment_ = 16;
};

}  // namespace

Program parse(const std::string& ptx) { return Parser(ptx).module(); }

}  // namespace simulator

#include "codegen/combo.h"

#include <algorithm>
#include <sstream>

#include "support/text.h"

namespace flyback {

// Sizes that are known only at run time count as alike only if they are equal.
bool are_alike_in_size(std::span<const Expr> blocks) {
  // Every part gets as many blocks as the largest. That may add this share of idle ones.
  constexpr double kMostIdleBlocks = 0.25;
  if (std::ranges::count(blocks, blocks[0]) == std::ssize(blocks)) return true;
  if (!std::ranges::all_of(blocks, &Expr::is_constant)) return false;
  double total = 0;
  for (const Expr& count : blocks) total += static_cast<double>(count.constant());
  const std::int64_t most = std::ranges::max(blocks, {}, &Expr::constant).constant();
  return static_cast<double>(most * std::ssize(blocks)) <= total * (1 + kMostIdleBlocks);
}

std::string joined_sources(std::span<const ComboFunction> functions) {
  std::string directives;
  std::string bodies;
  for (const ComboFunction& function : functions) {
    bodies += concat("\nnamespace of_", function.name, " {\n");
    std::istringstream lines(function.source);
    for (std::string line; std::getline(lines, line);) {
      line += '\n';
      if (!line.starts_with("#include") && !line.starts_with("#define")) {
        bodies += line;
      } else if (directives.find(line) == std::string::npos) {
        directives += line;
      }
    }
    bodies += "}\n";
  }
  return directives + bodies;
}

std::string qualified_name(const ComboFunction& function) { return concat("of_", function.name, "::", function.name); }

}  // namespace flyback

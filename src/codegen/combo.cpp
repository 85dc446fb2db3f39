#include "codegen/combo.h"

#include <sstream>

#include "support/text.h"

namespace flyback {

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

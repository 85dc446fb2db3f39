// From the parts of a combo to its launches.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "codegen/combo.h"
#include "schedule/specialise.h"

namespace flyback {

// What fits in one launch.
struct ComboLaunch {
  std::vector<int> parts;  // which of those given
  std::vector<ComboFunction> functions;
  std::string schedules;  // of the parts, for explain
};

class ComboSplitter {
 public:
  explicit ComboSplitter(const Target& target) : target_(target) {}

  // More than one where the parts would need too many parameters, too much shared memory, or too long to build.
  std::vector<ComboLaunch> operator()(const std::vector<Specialised>& parts);

 private:
  struct Function {
    std::string name;
    Emitted emitted;
  };

  const Function& function_for(const Kernel& kernel, const Specialisation& parameters);

  const Target& target_;
  std::unordered_map<std::string, Function> functions_;  // each is emitted once, in however many layers it appears
};

}  // namespace flyback

#include "passes/retarget.h"

namespace flyback {

AtenGraph retarget(AtenGraph aten, Device device) {
  for (AtenValue& value : aten.values) {
    if (value.device != Device::Other) value.device = device;
  }
  for (AtenNode& node : aten.nodes) {
    for (auto& function : node.functions) function = std::make_shared<const AtenGraph>(retarget(*function, device));
  }
  return aten;
}

}  // namespace flyback

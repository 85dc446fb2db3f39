#include "passes/retarget.h"

namespace flyback {

AtenGraph retarget(AtenGraph aten, Device device) {
  for (AtenValue& value : aten.values) {
    if (value.device != Device::Other) value.device = device;
  }
  return aten;
}

}  // namespace flyback

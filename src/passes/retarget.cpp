#include "passes/retarget.h"

namespace flyback {

AtenGraph retarget_to_gpu(AtenGraph aten) {
  for (AtenValue& value : aten.values) {
    if (value.device == Device::Cpu) value.device = Device::Cuda;
  }
  return aten;
}

}  // namespace flyback

// One call of a kernel's bundle through the C API. Its tensors are taken as they lie.
#pragma once

#include <flyback/flyback.h>

#include <span>

#include "standalone/bundle_host.h"

namespace flyback {

// The counts have been checked, and `host` has begun its run. The outputs that the kernel makes go in `outputs`.
void call_kernel(const LoadedModel& model, BundleHost& host, std::span<const DLTensor> inputs,
                 std::span<HostValue> outputs);

}  // namespace flyback

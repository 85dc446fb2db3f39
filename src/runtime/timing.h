// Times rival kernels on memory of its own.
#pragma once

#include <string>

#include "plan/trial.h"
#include "runtime/host.h"

namespace flyback {

// Every element of every buffer starts as 1. The host lends only its threads and its stream, and nothing is counted as
// a launch. It is an Error if memory is short, or if the stream is being captured.
Samples time_rivals(const Trial& trial, Host& host, int cuda_device);

// The model of the processor, or of that GPU.
std::string device_name(Device device, int cuda_device);

}  // namespace flyback

// Times rival kernels on memory of its own.
#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/host.h"

namespace flyback {

// The seconds that each step of `trial` takes, in each of several rounds. The steps are launches on one device, and all
// sizes are constants. Every element of every buffer starts as 1. The host lends only its threads and its stream, and
// nothing is counted as a launch. It is an Error if memory is short, or if the stream is being captured.
std::vector<std::vector<double>> time_launches(const Plan& trial, Host& host, int cuda_device);

// The model of the processor, or of that GPU.
std::string device_name(Device device, int cuda_device);

}  // namespace flyback

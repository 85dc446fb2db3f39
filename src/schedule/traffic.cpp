#include "schedule/traffic.h"

#include <algorithm>
#include <map>
#include <utility>

#include "schedule/access_pattern.h"
#include "schedule/memory.h"

namespace flyback {
namespace {

double elements(const Shape& sizes) { return static_cast<double>(product(sizes).hint()); }

Traffic traffic_of(const Program& program, Task& task) {
  Traffic traffic;
  std::map<std::pair<int, bool>, double> bytes;  // by buffer, and whether it is written
  const auto read = [&](const TensorRef& tensor) {
    bytes[{tensor.buffer, false}] += elements(tensor.layout.sizes) * bytes_of(program.buffers[tensor.buffer].dtype);
  };
  if (const Kernel* kernel = task.kernel()) {
    for (const Access& access : accesses_of(*kernel)) bytes[{access.buffer, access.is_write}] += access.bytes;
    for (const Write& write : kernel->writes) bytes[{write.buffer, true}] *= std::max(write.pieces, 1);
  } else if (const auto* call = std::get_if<HostCall>(&task.work)) {
    for (const Operand& operand : call->operands) {
      if (const auto* tensor = std::get_if<TensorRef>(&operand)) read(*tensor);
    }
    for (const Binding& result : call->results) {
      if (result.buffer >= 0) bytes[{result.buffer, true}] = typical_bytes(program.buffers[result.buffer]);
    }
  }
  for (const Product& each : task.products) {
    if (!task.shares_launch) read(each.a);
    read(each.b);
    const Shape& b = each.b.layout.sizes;
    const Shape& a = each.a.layout.sizes;
    traffic.multiplies += elements({b.size() == 3 && a.size() == 3 ? a[0] : 1, a[a.size() - 2], a.back(), b.back()});
  }
  for (const auto& [use, count] : bytes) traffic.bytes += std::min(count, typical_bytes(program.buffers[use.first]));
  return traffic;
}

}  // namespace

void count_traffic(Program& program) {
  for (Task& task : program.tasks) task.traffic = traffic_of(program, task);
}

}  // namespace flyback

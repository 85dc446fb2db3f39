#include "schedule/placement.h"

#include <algorithm>

namespace flyback {
namespace {

// A value that is needed more than once is recomputed if it takes no more than these.
constexpr int kCheapInstructions = 24;
constexpr int kCheapNodes = 48;
constexpr double kCheapReadsOverOwnBytes = 1.25;
// A launch costs the CPU next to nothing, so a value that is broadcast there is worth a kernel much sooner.
constexpr int kCheapBroadcastInstructionsOnCpu = 4;
constexpr double kBroadcastReuse = 16;
// Any value beyond these is staged, which bounds recursion and the size of a kernel.
constexpr int kMostInlinedNodes = 200;
constexpr std::size_t kMostInlinedReads = 24;
// A reshape may name a coordinate several times, so the index through a chain of them grows exponentially.
constexpr double kMostIndexGrowth = 128;
constexpr int kDrawInstructions = 60;

double elements(const Node& node) {
  double count = 1;
  for (const Expr& size : node.sizes) count *= static_cast<double>(size.hint());
  return count;
}

bool passes_through(const Node& node) {
  return node.kind == NodeKind::View || node.kind == NodeKind::Strided || node.kind == NodeKind::CheckIndex;
}

bool is_computed(const Node& node) {
  return node.kind == NodeKind::Map || node.kind == NodeKind::Cast || node.kind == NodeKind::Relax ||
         node.kind == NodeKind::Select || node.kind == NodeKind::Random;
}

// The most times that a view's index names any one of its coordinates.
int repeats_in_index(const Node& node) {
  std::vector<int> mentions(node.sizes.size() + 1, 0);
  for (const Expr& part : node.index) {
    part.for_each_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Axis) ++mentions[atom.id];
    });
  }
  return std::max(std::ranges::max(mentions), 1);
}

bool always_runs(const Node& node) {
  const auto* host = node.call ? std::get_if<HostCall>(node.call.get()) : nullptr;
  return node.kind == NodeKind::Update || node.kind == NodeKind::Input || (host != nullptr && !host->is_library);
}

struct Demand {
  bool live = false;
  bool stored = false;   // a Store or Update wants it in memory anyway
  bool partial = false;  // one side of a Select, which takes only a part of it
  bool crosses = false;  // a CPU value that the GPU uses
  double elements = 0;   // how many its users evaluate, in all
};

std::vector<Demand> find_demand(const Graph& graph) {
  std::vector<Demand> demand(graph.nodes.size());
  for (const Operand& output : graph.outputs) {
    if (const auto* tensor = std::get_if<TensorRef>(&output)) demand[tensor->buffer].live = true;
    if (const auto* object = std::get_if<ObjectRef>(&output)) demand[object->buffer].live = true;
  }
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) {
    const Node& node = graph[id];
    demand[id].live |= always_runs(node);
    if (!demand[id].live) continue;
    for (auto it = node.operands.begin(); it != node.operands.end(); ++it) {
      if (std::find(node.operands.begin(), it, *it) != it) continue;
      const double all = elements(graph[*it]);
      Demand& operand = demand[*it];
      operand.live = true;
      operand.stored |= node.kind == NodeKind::Store || node.kind == NodeKind::Update;
      operand.crosses |= node.kind != NodeKind::Call && graph[*it].device != node.device;
      operand.partial |= node.kind == NodeKind::Select;
      if (!passes_through(node)) {
        operand.elements += all;
      } else {
        operand.elements += demand[id].partial ? std::min(all, demand[id].elements) : demand[id].elements;
      }
    }
  }
  return demand;
}

// What it takes to evaluate all of a value from memory.
struct Effort {
  struct Read {
    NodeId node;
    double bytes;
  };
  int instructions = 0;
  int nodes = 0;
  std::vector<Read> reads;
  double index_growth = 1;

  void add(const Effort& other) {
    instructions += other.instructions;
    nodes += other.nodes;
    index_growth = std::max(index_growth, other.index_growth);
    for (const Read& read : other.reads) {
      const auto known = std::ranges::find(reads, read.node, &Read::node);
      if (known == reads.end()) {
        reads.push_back(read);
      } else {
        known->bytes = std::max(known->bytes, read.bytes);
      }
    }
  }
};

bool is_too_large(const Effort& effort) {
  return effort.nodes > kMostInlinedNodes || effort.reads.size() > kMostInlinedReads ||
         effort.index_growth > kMostIndexGrowth;
}

// Such a value must reach its users unrounded even if it is also stored: in y - max(y), y may not have been rounded.
bool only_narrows_a_reduction(const Graph& graph, const Node& node, const Effort& effort) {
  return node.kind == NodeKind::Relax && effort.instructions == 0 && effort.reads.size() == 1 &&
         graph[effort.reads.front().node].kind == NodeKind::Reduce;
}

bool is_cheap(const Node& node, const Effort& effort, const Demand& demand) {
  if (effort.nodes > kCheapNodes) return false;
  if (demand.elements >= kBroadcastReuse * elements(node)) {
    const bool on_cpu = node.device == Device::Cpu && !node.sizes.empty();
    return effort.instructions <= (on_cpu ? kCheapBroadcastInstructionsOnCpu : kCheapInstructions);
  }
  double bytes = 0;
  for (const Effort::Read& read : effort.reads) bytes += read.bytes;
  return effort.instructions <= kCheapInstructions &&
         bytes <= kCheapReadsOverOwnBytes * elements(node) * bytes_of(node.dtype);
}

}  // namespace

std::vector<Placement> place_values(const Graph& graph) {
  const std::vector<Demand> demand = find_demand(graph);
  std::vector<Placement> placement(graph.nodes.size(), Placement::Dead);
  std::vector<Effort> efforts(graph.nodes.size());
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    if (!demand[id].live) continue;
    const Node& node = graph[id];
    Effort& effort = efforts[id];
    const bool is_leaf =
        node.kind == NodeKind::Constant || node.kind == NodeKind::Undefined || node.kind == NodeKind::Index;
    bool staged = !is_leaf && !is_computed(node) && !passes_through(node);
    if (!staged) {
      effort.instructions = node.kind == NodeKind::Map ? info(node.op).cost : node.draw ? kDrawInstructions : 0;
      effort.nodes = 1;
      for (auto it = node.operands.begin(); it != node.operands.end(); ++it) {
        // Each side of a Select is evaluated under a guard of its own.
        if (node.kind == NodeKind::Select || std::find(node.operands.begin(), it, *it) == it) effort.add(efforts[*it]);
      }
      for (Effort::Read& read : effort.reads) {
        read.bytes = std::min(read.bytes, elements(node) * bytes_of(graph[read.node].dtype));
      }
      if (node.kind == NodeKind::View) effort.index_growth *= repeats_in_index(node);
      // A view that a Select takes part of may be out of range elsewhere, so it cannot be evaluated whole.
      const bool can_stand_alone = is_computed(node) || (node.kind == NodeKind::View && !demand[id].partial);
      staged = can_stand_alone && is_too_large(effort);
      // The GPU takes one value from each CPU buffer, so the CPU picks out the elements of a larger one.
      staged |= demand[id].crosses &&
                std::ranges::any_of(effort.reads, [&](const auto& read) { return !graph[read.node].sizes.empty(); });
      if (is_computed(node) && !only_narrows_a_reduction(graph, node, effort)) {
        staged |= demand[id].stored || (demand[id].elements > elements(node) && !is_cheap(node, effort, demand[id]));
      }
    }
    if (staged) effort = {0, 1, {{id, elements(node) * bytes_of(node.dtype)}}};
    placement[id] = staged ? Placement::Staged : Placement::Inlined;
  }
  return placement;
}

}  // namespace flyback

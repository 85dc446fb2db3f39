// Makes graph nodes. Equal pure nodes are shared, and trivial views fold away. Float arithmetic is never simplified.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace flyback {

class GraphBuilder {
 public:
  // The reference stays valid as nodes are added.
  const Node& operator[](NodeId id) const { return nodes_[static_cast<std::size_t>(id)]; }
  [[nodiscard]] NodeId next_id() const { return static_cast<NodeId>(nodes_.size()); }
  [[nodiscard]] int origin() const { return origin_; }
  void set_origin(int origin) { origin_ = origin; }
  std::vector<Node> finish() &&;

  // Never shared. A call names its Results by id, so they must follow it at once.
  NodeId input(const Buffer& buffer);
  NodeId call(Call call, Device device, std::vector<NodeId> reads, bool is_fresh = false);
  NodeId result(NodeId call, const Buffer& buffer, std::span<const NodeId> aliases = {});
  NodeId result_in_place(NodeId call, NodeId store);
  NodeId fresh_store(NodeId value, std::vector<Expr> strides);
  NodeId update(NodeId input, NodeId value);

  NodeId store(NodeId value, std::vector<Expr> strides);
  NodeId constant(Scalar value, DType dtype, Device device, Shape sizes);
  NodeId undefined(DType dtype, Device device, Shape sizes);
  NodeId index(Expr value, Device device, Shape sizes);
  NodeId random(const Draw& draw, DType dtype, Shape sizes, Expr position);
  NodeId map(Op op, std::vector<NodeId> operands);
  NodeId cast(NodeId x, DType dtype);
  NodeId relax(NodeId x, DType dtype);
  NodeId select(Expr condition, NodeId if_not_negative, NodeId otherwise);
  NodeId check_index(NodeId x, Expr extent, bool wraps);
  NodeId reduce(Reduction reduction, NodeId x, std::vector<int> dims);
  NodeId scan(Reduction reduction, NodeId x, int dim);

  // In `at`, the Loaded atom vK is checks[K - 1] for a view, and checks[K - 2] for a scatter.
  NodeId view(NodeId x, Shape sizes, std::vector<Expr> at, std::span<const NodeId> checks = {});
  NodeId scatter(NodeId base, NodeId values, std::vector<Expr> at, std::span<const NodeId> checks = {},
                 bool accumulates = false, Reduction reduction = Reduction::Sum);

  NodeId strided(NodeId memory, const Layout& layout);
  NodeId reshape(NodeId x, const Shape& sizes);
  NodeId permute(NodeId x, std::span<const int> order);
  NodeId broadcast(NodeId x, const Shape& sizes);
  NodeId slice(NodeId x, int dim, const Expr& start, const Expr& length, const Expr& step = 1);
  NodeId on_device(NodeId scalar, Device device);  // a 0-d CPU value as a GPU sees it

  // Where a value already lies in memory, if it is a strided view of a node that does.
  [[nodiscard]] std::optional<TensorRef> placement(NodeId x) const;

 private:
  NodeId append(Node node);
  NodeId share(Node node);
  [[nodiscard]] Node like(NodeKind kind, NodeId x) const;

  std::deque<Node> nodes_;
  std::unordered_multimap<std::size_t, NodeId> shared_;
  int origin_ = -1;
};

}  // namespace flyback

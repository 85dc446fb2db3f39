// Turns a graph's value into instructions, by evaluating its inlined operands back to the buffers that they read.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "ir/kernel_builder.h"

namespace flyback {

class Inliner {
 public:
  // `homes` gives, by node, where each value that has a buffer lies. The kernel's axes are the dims of `sizes`.
  Inliner(const Graph& graph, std::span<const std::optional<TensorRef>> homes, Device device, const Shape& sizes,
          std::span<const int> reduced_dims = {});

  [[nodiscard]] KernelBuilder& builder() { return builder_; }
  [[nodiscard]] const std::vector<Expr>& point() const { return sites_.front().at; }

  // A node's value at the kernel's point.
  int value(NodeId id) { return value(id, 0); }

  // A node's `index` at the kernel's point.
  std::vector<Expr> index(const Node& node) { return index(node, 0); }

  // The ATen nodes that were computed; mere views do not count.
  [[nodiscard]] std::vector<int> origins() const { return origins_; }

 private:
  // A place to evaluate at, and the conditions under which the value is wanted.
  struct Site {
    std::vector<Expr> at;
    std::vector<Expr> guard;
  };

  int value(NodeId id, int site);
  int compute(const Node& node, int site);
  int map(const Node& node, int site);
  int view(const Node& node, int site);
  int select(const Node& node, int site);
  std::vector<Expr> index(const Node& node, int site);
  int load(const TensorRef& from, DType storage, const Expr& index, int site);
  [[nodiscard]] bool is_apart_from_guard(const Expr& index, const Layout& whole, int site) const;
  [[nodiscard]] std::vector<Expr> check_guard(int site) const;
  int add_site(std::vector<Expr> at, std::vector<Expr> guard);
  [[nodiscard]] bool depends_on(int value, int earlier) const;

  const Graph& graph_;
  std::span<const std::optional<TensorRef>> homes_;
  KernelBuilder builder_;
  std::deque<Site> sites_;
  std::map<std::pair<NodeId, int>, int> values_;
  std::vector<int> origins_;
};

}  // namespace flyback

// A model's inputs from a safetensors file, and its outputs to one.
#pragma once

#include <cstddef>
#include <flyback/flyback.hpp>
#include <string>
#include <vector>

#include "bundle/mapped_file.h"
#include "bundle/safetensors.h"

namespace flyback::run {

class Inputs {
 public:
  // An InputError unless the file's tensors have exactly the names of the model's inputs.
  Inputs(const v1::Model& model, const std::string& path);

  // In the model's order, and where it wants them.
  [[nodiscard]] const std::vector<DLTensor>& views() const { return views_; }

  // Gives the file's values back to those that a run writes to.
  void restore();

 private:
  // Elements in a file may lie anywhere, and copying those that are not aligned would count as part of each run.
  struct alignas(64) Block {
    std::byte bytes[64];
  };

  struct Input {
    NamedTensor stored;
    std::vector<Block> on_cpu;
    v1::Tensor on_gpu;
  };

  void place(std::size_t index);

  const v1::Model& model_;
  MappedFile file_;
  std::vector<Input> inputs_;
  std::vector<DLTensor> views_;
};

// The outputs, or if there are none, the inputs that a run writes to.
void write_results(const std::string& path, const v1::Model& model, const Inputs& inputs,
                   const std::vector<v1::Tensor>& outputs);

}  // namespace flyback::run

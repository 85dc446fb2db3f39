// The parameters and the launch of a kernel whose body is a template in a header.
#pragma once

#include <string>
#include <vector>

#include "schedule/specialise.h"

namespace flyback {

// Layers that differ only in their buffers and symbols get equal sources. The launch names no kernel yet.
struct EmittedTemplate {
  KernelCode code;
  std::string source;
  std::string schedule;
  Launch launch;
  std::string candidates;  // its rival tilings, on which launches of one kernel must agree too
};

namespace cuda {

// Each method adds what parameters it needs, and returns the text that stands for the value in the kernel.
class TemplateCall {
 public:
  TemplateCall(EmittedTemplate& emitted, const std::vector<ProgramBuffer>& buffers)
      : emitted_(emitted), buffers_(buffers) {}

  // A tensor of bools has bytes.
  [[nodiscard]] std::string type_of(const TensorRef& tensor) const;

  std::string pointer(const std::string& name, const TensorRef& tensor, Assumptions assumed = {},
                      bool is_written = false);
  std::string size(const Expr& value, DType type = DType::Int64);
  // Of 32 bits, which encoding the map that has them confirms.
  std::string extents(const Shape& values);
  std::string fault_word();
  // `sizes` has four dims, outermost first, and `strides` the three outer ones'. The box spans the last two.
  std::string map(const std::string& name, const TensorRef& tensor, Shape sizes, const std::vector<Expr>& strides,
                  int box_rows, int box_columns, bool is_written = false);
  // The arguments for a generated function that has these parameters.
  std::vector<std::string> arguments_for(const Specialised& function);

  [[nodiscard]] std::string declarations() const;

 private:
  void guard_alignment(const Expr& bytes);
  void add(const Parameter& parameter, LaunchArgument argument, std::string declaration);

  EmittedTemplate& emitted_;
  const std::vector<ProgramBuffer>& buffers_;
  std::vector<std::string> declarations_;
};

}  // namespace cuda
}  // namespace flyback

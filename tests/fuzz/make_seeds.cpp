// Writes the files that each fuzzer starts from, in FOLDER/bundle and FOLDER/safetensors.
#include <cstdio>

#include "bundle/safetensors.h"
#include "sample.h"

int main(int count, char** arguments) {
  using namespace flyback;
  if (count != 2) {
    std::fputs("usage: make_seeds FOLDER\n", stderr);
    return 2;
  }
  const std::filesystem::path folder = arguments[1];

  create_directories(folder / "bundle");
  Bundle bundle = sample::bundle();
  sample::write(folder / "bundle/both", bundle);
  bundle.variants.pop_back();
  sample::write(folder / "bundle/cpu", bundle);
  sample::write(folder / "bundle/kernel", sample::kernel());

  create_directories(folder / "safetensors");
  const std::string ones(24, '\1');
  const NamedTensor tensors[] = {{"x", DType::Float32, {2, 3}, sample::bytes(ones)},
                                 {"none", DType::Float8E4M3, {0, 2}, {}},
                                 {"step", DType::Int64, {}, sample::bytes(ones).first(8)}};
  write_safetensors(folder / "safetensors/one", std::span(tensors).first(1));
  write_safetensors(folder / "safetensors/three", tensors);
  return 0;
}

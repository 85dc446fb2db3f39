// flyback-nvrtc, which builds one kernel for the library that started it.
#include <cstddef>
#include <exception>
#include <iostream>

#include "toolchain/nvrtc_process.h"

int main(int count, char** words) {
  try {
    flyback::serve_build({words + 1, static_cast<std::size_t>(count - 1)});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "flyback-nvrtc: " << error.what() << '\n';
    return 1;
  }
}

#include "runtime/cpu/openmp.h"

#include "support/libraries.h"

namespace flyback {
namespace {

OpenMp open_openmp() {
  const SharedLibrary library =
      SharedLibrary::open({"libgomp.so.1"}, "OpenMP", "Install GCC's OpenMP runtime: the package libgomp1 or libgomp.");
  OpenMp omp;
  library.require("GOMP_parallel", omp.parallel);
  library.require("omp_get_max_threads", omp.get_max_threads);
  library.require("omp_set_num_threads", omp.set_num_threads);
  library.require("omp_get_num_threads", omp.get_num_threads);
  library.require("omp_get_thread_num", omp.get_thread_num);
  library.require("omp_in_parallel", omp.in_parallel);
  return omp;
}

}  // namespace

const OpenMp& openmp() {
  static const OpenMp kLibrary = open_openmp();
  return kLibrary;
}

}  // namespace flyback

# flyback._core. On Python 3.12 and newer it uses the stable ABI; on older ones nanobind makes a plain module.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/bindings/*.cpp")
# A domain of its own keeps its types and settings apart from those of Triton, which uses nanobind too.
nanobind_add_module(_core NB_DOMAIN flyback STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(_core PRIVATE flyback_compiler flyback_standalone)
target_precompile_headers(_core PRIVATE <nanobind/nanobind.h> ${flyback_standard_headers})

install(TARGETS _core LIBRARY DESTINATION flyback)
install(TARGETS flyback-nvrtc RUNTIME DESTINATION flyback/bin)

include("${CMAKE_CURRENT_LIST_DIR}/Kernels.cmake")

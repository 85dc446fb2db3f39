cmake_minimum_required(VERSION 3.25)
project(flyback LANGUAGES CXX)

option(FLYBACK_PYTHON "Build the Python module, flyback._core" OFF)
option(FLYBACK_TESTS "Build the C++ tests" OFF)
option(FLYBACK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FLYBACK_FUZZ "Build the fuzzers, with clang and the sanitizers" OFF)

if(FLYBACK_FUZZ)
  set(FLYBACK_SANITIZE ON)
endif()

include(cmake/Settings.cmake)
include(cmake/Layers.cmake)

flyback_add_layer(support PATHS support)
flyback_add_layer(plan PATHS plan NEEDS support)
flyback_add_layer(runtime PATHS runtime NEEDS plan)
flyback_add_layer(bundle PATHS bundle NEEDS plan)
flyback_add_layer(standalone PATHS standalone NEEDS runtime bundle)
flyback_add_layer(toolchain PATHS toolchain NEEDS plan)
file(GLOB top_level_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" src/*.h src/*.cpp)
flyback_add_layer(compiler PATHS ir ops passes schedule codegen triton tuning ${top_level_files} NEEDS toolchain)

include(cmake/HeaderLibraries.cmake)
target_include_directories(flyback_standalone PUBLIC include)
target_link_libraries(flyback_standalone PUBLIC dlpack)
target_link_libraries(flyback_bundle PRIVATE nlohmann_json)

find_package(Threads REQUIRED)
target_link_libraries(flyback_support PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

flyback_embed_headers(flyback_compiler cpu_headers src/codegen/cpu/include)
flyback_embed_headers(flyback_compiler cuda_headers src/codegen/cuda/include)

add_executable(flyback-nvrtc src/nvrtc/main.cpp)
target_link_libraries(flyback-nvrtc PRIVATE flyback_toolchain)
target_link_options(flyback-nvrtc PRIVATE "LINKER:--gc-sections")

include(cmake/Runtime.cmake)

if(FLYBACK_PYTHON)
  include(cmake/PythonModule.cmake)
endif()

if(FLYBACK_FUZZ)
  include(cmake/Fuzzers.cmake)
endif()

if(FLYBACK_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

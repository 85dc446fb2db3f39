# libFuzzer programs for the readers of files. The target `fuzz` runs each for FLYBACK_FUZZ_SECONDS.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "FLYBACK_FUZZ needs clang, not ${CMAKE_CXX_COMPILER_ID}: set CMAKE_CXX_COMPILER=clang++")
endif()

set(FLYBACK_FUZZ_SECONDS 60 CACHE STRING "How long the target fuzz runs each fuzzer")

foreach(target IN ITEMS flyback_pch flyback_support flyback_plan flyback_bundle)
  target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()

add_library(flyback_fuzz_sample STATIC tests/cpp/bundle/sample.cpp)
target_include_directories(flyback_fuzz_sample PUBLIC tests/cpp/bundle)
target_link_libraries(flyback_fuzz_sample PUBLIC flyback_bundle)

add_executable(make_seeds tests/fuzz/make_seeds.cpp)
target_link_libraries(make_seeds PRIVATE flyback_fuzz_sample)

# The corpus stays between runs. An input that fails is kept in the build folder, as crash-<hash> or the like.
set(corpus "${PROJECT_BINARY_DIR}/corpus")
set(runs COMMAND make_seeds "${corpus}")
foreach(reader IN ITEMS bundle safetensors)
  add_executable(${reader}_fuzzer tests/fuzz/${reader}_fuzzer.cpp)
  target_compile_options(${reader}_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_options(${reader}_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(${reader}_fuzzer PRIVATE flyback_fuzz_sample)
  list(APPEND runs COMMAND ${reader}_fuzzer -max_total_time=${FLYBACK_FUZZ_SECONDS} -timeout=20 -verbosity=0
                           -print_final_stats=1 "${corpus}/${reader}")
endforeach()
add_custom_target(fuzz ${runs} USES_TERMINAL VERBATIM)

# Each folder that has a *_test.cpp becomes one program, <folder>_test.

include("${PROJECT_SOURCE_DIR}/cmake/GoogleTestLibraries.cmake")

if(FLYBACK_SANITIZE)
  # The tests' own code builds in a third of the time without these checks. The libraries keep them.
  add_compile_options(-fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
endif()

flyback_add_precompiled_header(flyback_test_pch <gmock/gmock.h> <gtest/gtest.h>)
target_link_libraries(flyback_test_pch PRIVATE GTest::gmock)

add_library(flyback_test_environment OBJECT environment.cpp)
target_include_directories(flyback_test_environment PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(flyback_test_environment PUBLIC flyback_support GTest::gmock GTest::gtest_main)
flyback_use_precompiled_header(flyback_test_environment flyback_test_pch)

file(GLOB_RECURSE areas CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *_test.cpp)
list(TRANSFORM areas REPLACE "/.*" "")
list(REMOVE_DUPLICATES areas)

foreach(area IN LISTS areas)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${area}/*.cpp")
  add_executable(${area}_test ${sources})
  target_link_libraries(${area}_test PRIVATE flyback_test_environment)
  if(area MATCHES "^(support|toolchain|bundle)$")
    target_link_libraries(${area}_test PRIVATE flyback_${area})
  elseif(area STREQUAL "standalone")
    target_link_libraries(${area}_test PRIVATE flyback_standalone flyback_toolchain)
  else()
    target_link_libraries(${area}_test PRIVATE flyback_compiler flyback_standalone)
  endif()
  flyback_use_precompiled_header(${area}_test flyback_test_pch)
  add_test(NAME ${area} COMMAND ${area}_test)
endforeach()

add_dependencies(toolchain_test flyback-nvrtc)
set_property(SOURCE toolchain/cuda_compiler_test.cpp PROPERTY COMPILE_DEFINITIONS
             "NVRTC_PROGRAM=\"$<TARGET_FILE:flyback-nvrtc>\"")

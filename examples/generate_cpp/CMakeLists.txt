# From the top of the checkout, with flyback installed:
#
#   python examples/generate_cpp/export.py build/distilgpt2
#   cmake -S examples/generate_cpp -B build/generate -Dflyback_DIR="$(flyback --cmake-dir)"
#   cmake --build build/generate
#   build/generate/generate build/distilgpt2 "The best way to learn about the stars is" 40

cmake_minimum_required(VERSION 3.16)
project(generate LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(flyback REQUIRED)

add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_17)
target_link_libraries(generate PRIVATE flyback::runtime)

# libflyback_runtime and flyback-run, and their installation with the headers and the CMake package.

file(STRINGS "${PROJECT_SOURCE_DIR}/include/flyback/flyback.h" api_version REGEX "^#define FLYBACK_API_VERSION")
string(REGEX MATCH "[0-9]+" api_version "${api_version}")
file(STRINGS "${PROJECT_SOURCE_DIR}/pyproject.toml" package_version REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" package_version "${package_version}")

# A wheel cannot hold symbolic links, so the file itself is named as its SONAME.
set(exports "${CMAKE_CURRENT_LIST_DIR}/runtime-exports.map")
add_library(flyback_shared SHARED "${PROJECT_BINARY_DIR}/generated/empty.cpp")
set_target_properties(flyback_shared PROPERTIES
  OUTPUT_NAME flyback_runtime SUFFIX ".so.${api_version}" EXPORT_NAME runtime LINK_DEPENDS "${exports}")
target_link_libraries(flyback_shared PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,flyback_standalone>")
# Threads and outputs may outlive a dlclose(), hence nodelete.
target_link_options(flyback_shared PRIVATE "LINKER:--version-script=${exports},--gc-sections,-z,nodelete")
if(NOT FLYBACK_SANITIZE)
  target_link_options(flyback_shared PRIVATE "LINKER:--no-undefined")
endif()

# It holds its own copy of the runtime, since no fixed path leads from an environment's bin folder to its packages.
file(GLOB run_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/run/*.cpp")
add_executable(flyback-run ${run_sources})
target_include_directories(flyback-run PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(flyback-run PRIVATE flyback_standalone nlohmann_json)
target_link_options(flyback-run PRIVATE "LINKER:--gc-sections")
set_target_properties(flyback-run PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib")
flyback_use_precompiled_header(flyback-run flyback_pch)

set(root ".")
if(FLYBACK_PYTHON)
  set(root flyback)
endif()
cmake_path(SET lib NORMALIZE "${root}/lib")
cmake_path(SET bin NORMALIZE "${root}/bin")
cmake_path(SET include NORMALIZE "${root}/include")

include(CMakePackageConfigHelpers)
set(generated "${PROJECT_BINARY_DIR}/generated")
write_basic_package_version_file(
  "${generated}/flybackConfigVersion.cmake" VERSION "${package_version}" COMPATIBILITY AnyNewerVersion)
# A linker script stands in for the link that -lflyback_runtime looks for.
file(CONFIGURE OUTPUT "${generated}/libflyback_runtime.so" CONTENT "INPUT(libflyback_runtime.so.${api_version})\n")

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
install(TARGETS flyback_shared EXPORT flyback LIBRARY DESTINATION "${lib}" INCLUDES DESTINATION "${include}")
install(FILES "${generated}/libflyback_runtime.so" DESTINATION "${lib}")
install(EXPORT flyback FILE flybackConfig.cmake NAMESPACE flyback:: DESTINATION "${lib}/cmake/flyback")
install(FILES "${generated}/flybackConfigVersion.cmake" DESTINATION "${lib}/cmake/flyback")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/flyback" DESTINATION "${include}")
# DLPack is under the Apache License 2.0, as flyback is.
install(FILES "${dlpack_INCLUDE_DIR}/dlpack/dlpack.h" "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION "${include}/dlpack")
install(TARGETS flyback-run RUNTIME DESTINATION "${bin}")
if(SKBUILD_SCRIPTS_DIR)
  install(TARGETS flyback-run RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
endif()
unset(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME)

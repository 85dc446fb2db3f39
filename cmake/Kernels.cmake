# The Triton kernels that flyback.overrides ships, which the newly built extension exports.

option(FLYBACK_KERNELS "Build the kernels of flyback.overrides, if Triton is installed" ON)
if(NOT FLYBACK_KERNELS)
  return()
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util; print(importlib.util.find_spec('triton').origin)"
  OUTPUT_VARIABLE triton_origin OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${triton_origin}")
  message(WARNING "Triton is not installed, so flyback.overrides will have no kernels built ahead of time.")
  return()
endif()

set(package "${PROJECT_SOURCE_DIR}/python/flyback")
set(script "${CMAKE_CURRENT_LIST_DIR}/build_kernels.py")
set(bundle "${PROJECT_BINARY_DIR}/kernels/bmm.flyback")
file(GLOB kernel_sources CONFIGURE_DEPENDS
     "${package}/overrides/_bmm*.py" "${package}/triton/*.py" "${package}/_triton/*.py")
add_custom_command(
  OUTPUT "${bundle}"
  COMMAND "${CMAKE_COMMAND}" -E env --unset=TRITON_INTERPRET "TRITON_CACHE_DIR=${PROJECT_BINARY_DIR}/triton-cache"
          "${Python_EXECUTABLE}" -B "${script}" "$<TARGET_FILE:_core>" "${bundle}"
  DEPENDS _core "${script}" ${kernel_sources}
  VERBATIM)
add_custom_target(flyback_kernels ALL DEPENDS "${bundle}")
install(FILES "${bundle}" DESTINATION flyback/kernels)

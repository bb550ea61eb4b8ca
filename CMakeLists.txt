# Builds the CPU kernels, once for each instruction set. With no C++ compiler it builds nothing.
cmake_minimum_required(VERSION 3.20)
project(mvjax NONE)

option(MVJAX_STRICT "Treat warnings as errors, and a missing compiler too" OFF)

include(CheckLanguage)
check_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

if(NOT CMAKE_CXX_COMPILER OR NOT jaxlib OR WIN32)
  set(reason "The CPU kernels need GCC or Clang, and jaxlib's headers. mvjax will use XLA alone.")
  if(MVJAX_STRICT)
    message(FATAL_ERROR "${reason}")
  endif()
  message(WARNING "${reason}")
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Each is a library of its own, so that the linker cannot give one the inline code of another.
# They are installed beside the package, where a clone that is imported in its place finds them too.
function(add_kernels name)
  add_library(${name} MODULE mvjax/_src/native/handlers.cc)
  set_target_properties(${name} PROPERTIES PREFIX _mvjax_ SUFFIX ".so")
  target_include_directories(${name} SYSTEM PRIVATE "${jaxlib}/include")
  # No -ffast-math: NaN must reach the result.
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN}
    -Wall -Wextra -Wno-psabi $<$<BOOL:${MVJAX_STRICT}>:-Werror>)
  install(TARGETS ${name} DESTINATION .)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
endif()

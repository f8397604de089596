cmake_minimum_required(VERSION 3.20)
project(firmware C)

find_package(opkiln REQUIRED)

# The target follows from the compiler's -mcpu. The build fails if a call would need more RAM than this.
opkiln_add_module(stripes SOURCE stripes.onnx RAM 12K)

add_executable(firmware main.c board.c)
target_link_libraries(firmware PRIVATE stripes)
target_link_options(firmware PRIVATE -nostartfiles -T "${CMAKE_CURRENT_SOURCE_DIR}/board.ld")

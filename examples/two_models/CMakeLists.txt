cmake_minimum_required(VERSION 3.20)
project(two_models C)

find_package(opkiln REQUIRED)

# Without TARGET, a module holds a variant for each instruction set of the processor that the project is built for.
opkiln_add_module(edges SOURCE models/edges.onnx SHAPE image=1x1x32x32)
opkiln_add_module(direction SOURCE models/direction.onnx)

add_executable(two_models main.c)
target_link_libraries(two_models PRIVATE edges direction opkiln::pool)

cmake_minimum_required(VERSION 3.25)
project(examples LANGUAGES CXX)

find_package(minigrad 0.1 REQUIRED)

add_executable(spirals spirals.cpp)
target_link_libraries(spirals PRIVATE minigrad::minigrad)

add_executable(digits digits.cpp)
target_link_libraries(digits PRIVATE minigrad::minigrad)

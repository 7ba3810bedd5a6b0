cmake_minimum_required(VERSION 3.16)
project(regression LANGUAGES CXX)

find_package(rowire 0.1 REQUIRED)

add_executable(regression regression.cpp)
target_compile_features(regression PRIVATE cxx_std_17)
target_link_libraries(regression PRIVATE rowire::rowire) # or rowire::static

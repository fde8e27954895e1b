# Holds the layers of the library: a folder includes only the folders in its row, and what those may include.
# Run as: cmake -P tests/layering.cmake
cmake_minimum_required(VERSION 3.25)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)

# Lowest first.
set(rows
    "runtime:"
    "kernels: runtime"
    "graph: runtime"
    "ops: graph kernels"
    "controlflow: ops"
    "gradient: controlflow"
    "passes: controlflow"
    "exec: passes"
    "proto: runtime"
    "data: runtime"
    "onnx: proto passes gradient"
    "trace: gradient exec data"
    "train: gradient exec data")
set(unrestricted bench cli examples tests)

# A public header belongs to the folders that implement it.
set(owners_error.h runtime)
set(owners_limits.h runtime)
set(owners_net.h runtime)
set(owners_tensor.h runtime)
set(owners_workspace.h runtime)
set(owners_gradient.h gradient)
set(owners_program.h controlflow exec)
set(owners_io.h onnx data)
set(owners_onnx.h onnx)
set(owners_table.h data)
set(owners_model.h train)
set(owners_train.h train)
set(owners_eigen.h runtime)
foreach(header array custom nest nn trace)
  set(owners_${header}.h trace)
endforeach()

list(JOIN unrestricted "|" any_folder)
foreach(row IN LISTS rows)
  string(REGEX MATCHALL "[a-z]+" below "${row}")
  list(POP_FRONT below folder)
  string(APPEND any_folder "|${folder}")
  set(sees_${folder} ${folder})
  foreach(lower IN LISTS below)
    list(APPEND sees_${folder} ${sees_${lower}})
  endforeach()
endforeach()

# Reports each include in `file` that none of `folders` may have.
function(check_includes file folders)
  set(visible)
  foreach(folder IN LISTS folders)
    list(APPEND visible ${sees_${folder}})
  endforeach()
  file(STRINGS ${root}/${file} lines REGEX "^ *# *include")
  foreach(line IN LISTS lines)
    if(line MATCHES "[<\"]backflow/([^>\"]+)")
      set(owners ${owners_${CMAKE_MATCH_1}})
    elseif(file MATCHES "/eigen.h$" AND line MATCHES "<Eigen/")
      continue() # Only those who have Eigen include this one.
    elseif(file MATCHES "^include/" AND NOT line MATCHES "<[a-z_]+>")
      set(owners) # A public header includes only its like and the standard library.
    elseif(line MATCHES "[<\"](${any_folder}|\\.\\.)/")
      set(owners ${CMAKE_MATCH_1})
    else()
      continue()
    endif()
    set(hidden ${owners})
    list(REMOVE_ITEM hidden ${visible})
    if("${hidden}" STREQUAL "${owners}")
      message(SEND_ERROR "${file} may not have: ${line}")
    endif()
  endforeach()
endfunction()

file(GLOB folders RELATIVE ${root} ${root}/[a-z]*)
list(FILTER folders EXCLUDE REGEX "^build")
list(REMOVE_ITEM folders ${unrestricted})
set(count 0)
foreach(folder IN LISTS folders)
  file(GLOB_RECURSE files RELATIVE ${root} ${root}/${folder}/*.cc ${root}/${folder}/*.h)
  list(REMOVE_ITEM files include/backflow/backflow.h)
  foreach(file IN LISTS files)
    cmake_path(GET file FILENAME name)
    if(folder STREQUAL "include" AND DEFINED owners_${name})
      check_includes(${file} "${owners_${name}}")
    elseif(DEFINED sees_${folder})
      check_includes(${file} ${folder})
    else()
      message(SEND_ERROR "${file} has no place in the tables of tests/layering.cmake")
    endif()
    math(EXPR count "${count} + 1")
  endforeach()
endforeach()
if(count EQUAL 0)
  message(FATAL_ERROR "no source file was found under ${root}")
endif()
message(STATUS "checked the includes of ${count} files")

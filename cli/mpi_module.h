// What the module that links MPI offers to the binary, under the name `backflow_mpi`.
#pragma once

#include <cstddef>

namespace backflow::cli {

struct MpiModule {
  bool is_open_mpi;  ///< Or else MPICH, or one of the libraries that derive from it.
  void (*start)(int* rank, int* count);
  /// In place, over all processes. Elements of 4 or 8 bytes are floats, and others are unsigned bytes.
  void (*sum)(void* elements, size_t count, size_t element_size);
  void (*finish)();
};

}  // namespace backflow::cli

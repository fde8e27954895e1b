// MPI's own handler ends all processes on any error, so no result needs checking.
#include "cli/mpi_module.h"

#include <mpi.h>

#include <algorithm>

namespace {

#ifdef OPEN_MPI
constexpr bool kIsOpenMpi = true;
#else
constexpr bool kIsOpenMpi = false;
#endif

void start(int* rank, int* count) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, count);
}

void sum(void* elements, size_t count, size_t element_size) {
  constexpr size_t kMostAtOnce = size_t{1} << 26;  // MPI counts in an int.
  MPI_Datatype type = element_size == 4 ? MPI_FLOAT : element_size == 8 ? MPI_DOUBLE : MPI_UINT8_T;
  for (size_t done = 0; done < count; done += kMostAtOnce) {
    MPI_Allreduce(MPI_IN_PLACE, static_cast<char*>(elements) + done * element_size,
                  static_cast<int>(std::min(count - done, kMostAtOnce)), type, MPI_SUM, MPI_COMM_WORLD);
  }
}

}  // namespace

extern "C" const backflow::cli::MpiModule backflow_mpi{kIsOpenMpi, start, sum, [] { MPI_Finalize(); }};

// What a launcher of several processes tells each of them in its environment.
#pragma once

#include <string_view>

namespace backflow::cli {

inline constexpr std::string_view kOpenMpiLauncher = "mpirun";

struct Launch {
  std::string_view launcher;
  int processes = 1;
  int processes_here = 1;  ///< On this machine.
  // The two families of MPI find their peers by different protocols: PMIx and PMI.
  bool serves_open_mpi = false;
  bool serves_mpich = false;
};

Launch find_launch();

}  // namespace backflow::cli

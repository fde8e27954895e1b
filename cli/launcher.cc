#include "cli/launcher.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

namespace backflow::cli {
namespace {

bool is_in_environment(const char* name) { return std::getenv(name) != nullptr; }

// The number that the variable starts with, or 0.
int number_in_environment(const char* name) {
  int number = 0;
  if (const char* text = std::getenv(name)) std::from_chars(text, text + std::strlen(text), number);
  return number;
}

int tasks_of_srun() {
  if (const int tasks = number_in_environment("SLURM_STEP_NUM_TASKS"); tasks > 0) return tasks;
  // A batch script is told the size of its whole job too, but it is task 0 and no step.
  const bool is_task = is_in_environment("SLURM_STEP_ID") || number_in_environment("SLURM_PROCID") > 0;
  return is_task ? number_in_environment("SLURM_NTASKS") : 0;
}

}  // namespace

// Inside a Slurm job, MPI's own launchers pass on the variables of the step that started their helpers. So they go
// first.
Launch find_launch() {
  if (const int processes = number_in_environment("OMPI_COMM_WORLD_SIZE"); processes > 0) {
    return {kOpenMpiLauncher, processes, number_in_environment("OMPI_COMM_WORLD_LOCAL_SIZE"), true};
  }
  Launch launch{.launcher = "mpiexec",
                .processes_here = number_in_environment("MPI_LOCALNRANKS"),
                .serves_open_mpi = is_in_environment("PMIX_RANK"),
                .serves_mpich = is_in_environment("PMI_FD") || is_in_environment("PMI_PORT")};
  // With -pmi-port, Hydra gives only the number on this machine.
  for (const char* name : {"PMI_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"}) {
    launch.processes = number_in_environment(name);
    if (launch.processes > 0) break;
  }
  if (const int tasks = tasks_of_srun(); tasks > 0 && launch.processes_here == 0) {
    launch.launcher = "srun";
    if (launch.processes == 0) launch.processes = tasks;
    // Such as "4(x2),3". The first machine stands for all, so that ranks have equal numbers of threads.
    launch.processes_here = number_in_environment("SLURM_STEP_TASKS_PER_NODE");
  }
  return launch;
}

}  // namespace backflow::cli

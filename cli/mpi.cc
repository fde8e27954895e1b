#include "cli/mpi.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <utility>

#include "cli/launcher.h"
#include "cli/messages.h"
#include "cli/mpi_module.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

const MpiModule* started = nullptr;

// It lies beside the binary in a build, and among the libraries once installed. Null for a build without MPI.
const MpiModule* load_module() {
  std::string folder(PATH_MAX, '\0');
  folder.resize(std::max<ssize_t>(::readlink("/proc/self/exe", folder.data(), folder.size()), 0));
  folder.resize(folder.rfind('/') + 1);
  for (const char* place : {"", BACKFLOW_MODULE_DIR "/"}) {
    const std::string path = folder + place + "backflow_mpi.so";
    if (folder.empty() || ::access(path.c_str(), F_OK) != 0) continue;
    // Open MPI's own plug-ins look for its symbols.
    void* const library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    const void* const module = library == nullptr ? nullptr : ::dlsym(library, "backflow_mpi");
    if (module == nullptr) fail("cannot load MPI: {}", ::dlerror());
    return static_cast<const MpiModule*>(module);
  }
  return nullptr;
}

// Why the processes cannot be joined, or nothing. MPI itself would abort, or would let each think that it is alone.
std::string obstacle(const Launch& launch, const MpiModule* module) {
  if (!launch.serves_open_mpi && !launch.serves_mpich) return "it offers no way to start MPI";
  if (module == nullptr) return "this backflow was built without MPI";
  if (module->is_open_mpi ? launch.serves_open_mpi : launch.serves_mpich) return {};
  return fmt::format("this backflow was built with {}, which needs another launcher",
                     module->is_open_mpi ? "Open MPI" : "MPICH");
}

}  // namespace

Peers join_peers() {
  const Launch launch = find_launch();
  if (launch.processes < 2) return {};
  const MpiModule* module = launch.serves_open_mpi || launch.serves_mpich ? load_module() : nullptr;
  if (module == nullptr && launch.launcher == kOpenMpiLauncher) {
    fail(
        "this backflow was built without MPI, so it cannot train under mpirun. Install libopenmpi-dev, and build it "
        "again.");
  }
  std::string cause = obstacle(launch, module);
  if (cause.empty()) {
    started = module;
    Peers peers{
        .sum = [](Tensor& tensor) { started->sum(tensor.mutable_bytes(), tensor.size(), size_of(tensor.dtype())); }};
    started->start(&peers.rank, &peers.count);
    if (peers.count > 1) return peers;
    cause = "MPI finds no other";
  }
  // No error, since a launcher may also start runs that are meant to be apart, each with its own seed and files.
  warn(fmt::format(
      "{} started {} processes, but their ranks are not joined: {}. Each trains a copy of its own on all the data, and "
      "they overwrite any file that they share. To train one model, use the mpirun of the MPI that backflow was built "
      "with, or srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH.",
      launch.launcher, launch.processes, cause));
  return {};
}

void leave_peers() {
  if (started != nullptr) std::exchange(started, nullptr)->finish();
}

// mpirun ends every process as soon as one has exited, so the wait is nearly always cut short.
void end_after_first_peer() {
  constexpr unsigned kSeconds = 5;
  ::sleep(kSeconds);
  std::_Exit(1);
}

}  // namespace backflow::cli

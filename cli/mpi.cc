#include "cli/mpi.h"

#include <dlfcn.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>

#include "cli/mpi_module.h"
#include "cli/readers.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

const MpiModule* started = nullptr;

int number_in_environment(const char* name) {
  const char* text = std::getenv(name);
  int number = 0;
  return text != nullptr && parse_number(text, number) ? number : 0;
}

// It lies beside the binary in a build, and among the libraries once installed.
const MpiModule& load_module() {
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
    return *static_cast<const MpiModule*>(module);
  }
  fail(
      "this backflow was built without MPI, so it cannot train under mpirun. Install libopenmpi-dev, and build it "
      "again.");
}

}  // namespace

Peers join_peers() {
  if (number_in_environment("OMPI_COMM_WORLD_SIZE") < 2) return {};
  started = &load_module();
  Peers peers{
      .sum = [](Tensor& tensor) { started->sum(tensor.mutable_bytes(), tensor.size(), size_of(tensor.dtype())); }};
  started->start(&peers.rank, &peers.count);
  return peers;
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

int fair_share_of_cores() {
  const int processes = number_in_environment("OMPI_COMM_WORLD_LOCAL_SIZE");
  return processes < 2 ? 0 : std::max(1, static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN)) / processes);
}

}  // namespace backflow::cli

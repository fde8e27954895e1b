// Running under mpirun, mpiexec or srun. Anywhere else none of this loads or calls MPI.
#pragma once

#include <backflow/train.h>

namespace backflow::cli {

/// The processes that the launcher started, or else this one alone. Warns if there are others that it cannot join.
Peers join_peers();
/// For a run that has gone well. One that fails just exits, and mpirun then ends the others.
void leave_peers();
/// For a fault that the first process reports: exits without a word, but not before that one has had its say.
[[noreturn]] void end_after_first_peer();

}  // namespace backflow::cli

#pragma once

#include <string>

// The one seam between the core and the operating system. All else is C++20 and POSIX.
namespace mg::cpu {

// The cores that this process should use: on Linux those of its affinity mask, and on macOS the
// performance cores, since a step would wait for the tasks that slower ones have claimed.
int visible_cores();

// The cores that a launcher's ranks have between them. A rank's own mask does not tell whether it
// is shared.
int launcher_cores();

// `cores`, cut down to the tightest CPU quota of the process's control group (version 1 or 2) and
// its ancestors, rounded up. /proc and /sys are looked for under `root`; only Linux has them.
int cores_within_quota(int cores, const std::string& root = "");

// Launchers set one of these to the number of ranks on this machine.
inline constexpr const char* kRankCounts[] = {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                                              "MPI_LOCALNRANKS"};

}  // namespace mg::cpu

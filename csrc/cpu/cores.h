#pragma once

#include <string>

namespace mg::cpu {

// The cores that the affinity mask lets this process run on.
int visible_cores();

// `cores`, cut down to the tightest CPU quota of the process's control group (version 1 or 2) and
// its ancestors, rounded up. /proc and /sys are looked for under `root`.
int cores_within_quota(int cores, const std::string& root = "");

// This process's part of `cores`, if a launcher has started several ranks on this machine. One that
// is bound to `bound` cores of its own keeps as many of those as its part allows.
int share_of_cores(int cores, int bound);

// What the affinity, the quota and the other ranks leave for this process.
int available_cores();

}  // namespace mg::cpu

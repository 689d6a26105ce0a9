#pragma once

#include <string>

namespace mg::cpu {

// The cores that the affinity mask lets this process run on.
int visible_cores();

// `cores`, cut down to the tightest CPU quota of the process's control group (version 1 or 2) and
// its ancestors, rounded up. /proc and /sys are looked for under `root`.
int cores_within_quota(int cores, const std::string& root = "");

}  // namespace mg::cpu

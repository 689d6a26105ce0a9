#include "cpu/system.h"

#include <sched.h>
#include <unistd.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <cstdint>
#include <fstream>

namespace mg::cpu {
namespace {

// Version 2 writes "max" for no quota and version 1 writes -1. Missing files mean the same.
int within_group_quota(int cores, const std::string& group) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(group + "/cpu.max") >> quota >> period)) {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return cores;
  return static_cast<int>(std::min<int64_t>(cores, (quota - 1) / period + 1));
}

int online_cores() {
#if defined(__APPLE__)
  int cores = 0;
  size_t bytes = sizeof cores;
  if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &bytes, nullptr, 0) == 0 && cores > 0)
    return cores;
#endif
  return static_cast<int>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
}

#if defined(__linux__)
int cores_of(pid_t process) {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(process, sizeof allowed, &allowed) == 0;
  return known ? CPU_COUNT(&allowed) : online_cores();
}
#else
int cores_of(pid_t) { return online_cores(); }
#endif

// Whether a launcher started this process, which may be a script around a rank.
bool was_launched(const std::string& folder) {
  std::ifstream environment(folder + "/environ");
  for (std::string entry; std::getline(environment, entry, '\0');) {
    entry = entry.substr(0, entry.find('='));
    if (entry == "SLURM_LOCALID" || std::ranges::count(kRankCounts, entry)) return true;
  }
  return false;
}

}  // namespace

int visible_cores() { return cores_of(0); }

int launcher_cores() {
  for (pid_t process = getppid(); process > 0;) {
    const std::string folder = "/proc/" + std::to_string(process);
    if (!was_launched(folder)) return cores_of(process);
    std::ifstream status(folder + "/status");
    for (std::string word; status >> word && word != "PPid:";) continue;
    if (!(status >> process)) break;
  }
  return online_cores();
}

int cores_within_quota(int cores, const std::string& root) {
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "id:controllers:path", and version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool version1 = !controllers.empty();
    if (version1 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (version1 ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup");
    // A container may be told its path on the host, yet have its own group at the mount point.
    path += '/';
    for (size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
      cores = within_group_quota(cores, mount + path.substr(0, end));
    }
  }
  return cores;
}

}  // namespace mg::cpu

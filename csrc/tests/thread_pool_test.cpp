#include "cpu/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cpu/cores.h"
#include "cpu/system.h"
#include "tests/check.h"

namespace mg::cpu {
namespace {

class ThreadCount {
 public:
  explicit ThreadCount(int count) { set_num_threads(count); }
  ~ThreadCount() { set_num_threads(previous_); }

 private:
  int previous_ = num_threads();
};

// Whether each task runs once, under a worker number that is in range and that nobody else holds.
bool runs_each_task_once(int tasks, int workers) {
  std::vector<int> runs(tasks);
  std::vector<std::atomic<bool>> held(workers);
  std::atomic<bool> ok = true;
  parallel_tasks(tasks, workers, [&](int64_t task, int worker) {
    if (worker >= workers || held[worker].exchange(true)) {
      ok = false;
      return;
    }
    ++runs[task];
    held[worker] = false;
  });
  return ok && std::ranges::count(runs, 1) == tasks;
}

// Whether `threads` tasks are ever under way at once, after the workers have had time to fall
// asleep. The pool does not promise it of each job: on a busy machine, a worker that is late from
// the job before may take another's task, and leave its own.
bool threads_meet(int threads) {
  for (int attempt = 0; attempt < 60; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    std::atomic<int> arrived = 0, met = 0;
    parallel_tasks(threads, threads, [&](int64_t, int) {
      ++arrived;
      while (arrived < threads && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      met += arrived == threads;
    });
    if (met == threads) return true;
  }
  return false;
}

TEST(pool_runs_each_task_once_as_jobs_change_width) {
  const ThreadCount threads(6);
  for (int job = 0; job < 20000; ++job) CHECK(runs_each_task_once(job % 37, 1 + job % 8));
}

TEST(pool_wakes_sleeping_workers) {
  const ThreadCount threads(5);
  for (int round = 0; round < 3; ++round) CHECK(threads_meet(5));
}

TEST(caller_waits_for_a_slow_worker) {
  const ThreadCount threads(2);
  std::atomic<int> started = 0, finished = 0;
  parallel_tasks(2, 2, [&](int64_t, int worker) {
    for (++started; started < 2;) std::this_thread::yield();
    if (worker != 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ++finished;
  });
  CHECK(finished == 2);
}

TEST(parallel_for_splits_by_size_alone) {
  for (int count : {1, 2, 7}) {
    const ThreadCount threads(count);
    std::vector<int64_t> ends(4);
    parallel_for(100, 30, [&](int64_t begin, int64_t end) { ends[begin / 30] = end; });
    CHECK(ends == std::vector<int64_t>{30, 60, 90, 100});
  }
}

TEST(pool_serves_nested_and_concurrent_callers) {
  const ThreadCount threads(3);
  std::atomic<int> passed = 0;
  std::vector<std::thread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&] {
      for (int job = 0; job < 500; ++job) {
        parallel_tasks(5, 3, [&](int64_t, int) { passed += runs_each_task_once(9, 3); });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  CHECK(passed == 4 * 500 * 5);
}

TEST(forked_child_gets_workers_of_its_own) {
  const ThreadCount threads(3);
  CHECK(threads_meet(3));
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) _exit(threads_meet(3) && runs_each_task_once(100, 3) ? 0 : 1);
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK(threads_meet(3));
}

TEST(bad_thread_count_is_rejected) {
  const int before = num_threads();
  for (int count : {0, -1, 1 << 20}) {
    CHECK(testing::raises(ErrorKind::Runtime, "positive", [&] { set_num_threads(count); }));
  }
  CHECK(num_threads() == before);
}

// The threads for 64 visible cores, given /proc/self/cgroup and files under /sys/fs/cgroup.
int threads_under(const char* groups, std::vector<std::pair<std::string, const char*>> files) {
  std::string root = std::filesystem::temp_directory_path() / "minigrad-cgroup-XXXXXX";
  CHECK(mkdtemp(root.data()) != nullptr);
  const auto write = [](const std::filesystem::path& path, const char* text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  };
  write(root + "/proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write(root + "/sys/fs/cgroup/" + name, text);
  const int threads = cores_within_quota(64, root);
  std::filesystem::remove_all(root);
  return threads;
}

TEST(cgroup_v2_quota_limits_threads) {
  CHECK(threads_under("0::/\n", {{"cpu.max", "200000 100000\n"}}) == 2);
  CHECK(threads_under("0::/\n", {{"cpu.max", "250000 100000\n"}}) == 3);
  CHECK(threads_under("0::/\n", {{"cpu.max", "1000 100000\n"}}) == 1);
  CHECK(threads_under("0::/\n", {{"cpu.max", "9900000 100000\n"}}) == 64);
  CHECK(threads_under("0::/a/b\n", {{"a/b/cpu.max", "300000 100000\n"}}) == 3);
  CHECK(threads_under("0::/a/b\n",
                      {{"a/cpu.max", "400000 100000\n"}, {"a/b/cpu.max", "800000 100000\n"}}) == 4);
}

TEST(ranks_share_the_quota) {
  const int quota = threads_under("0::/\n", {{"cpu.max", "200000 100000\n"}});
  setenv("LOCAL_WORLD_SIZE", "2", 1);
  CHECK(share_of_cores(quota, 64) == 1);
  CHECK(share_of_cores(64, 64) == 32);
  CHECK(share_of_cores(64, 8) == 8);
  CHECK(share_of_cores(1, 1) == 1);
  unsetenv("LOCAL_WORLD_SIZE");
}

TEST(cgroup_v1_quota_limits_threads) {
  const auto under = [](const char* groups, const std::string& folder, const char* quota) {
    return threads_under(groups, {{folder + "/cpu.cfs_quota_us", quota},
                                  {folder + "/cpu.cfs_period_us", "100000\n"}});
  };
  CHECK(under("5:memory:/m\n4:cpu,cpuacct:/job\n0::/\n", "cpu/job", "200000\n") == 2);
  CHECK(under("4:cpu,cpuacct:/path/on/the/host\n", "cpu", "200000\n") == 2);
  CHECK(under("4:cpu:/\n", "cpu", "-1\n") == 64);
  CHECK(under("4:cpuset:/job\n", "cpu/job", "200000\n") == 64);
}

TEST(missing_or_malformed_quota_limits_nothing) {
  CHECK(threads_under("", {}) == 64);
  for (const char* text : {"max 100000\n", "", "200000\n", "200000 0\n", "many\n"}) {
    CHECK(threads_under("0::/\n", {{"cpu.max", text}}) == 64);
  }
}

}  // namespace
}  // namespace mg::cpu

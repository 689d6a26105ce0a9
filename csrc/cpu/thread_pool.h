#pragma once

#include <cstdint>

namespace mg::cpu {

// Threads that parallel work may use, the caller included. At first this is MINIGRAD_NUM_THREADS,
// or else the cores that affinity and the cgroup quota leave to the process.
int num_threads();
void set_num_threads(int count);

void run_tasks(int64_t tasks, int workers, void (*run)(const void*, int64_t, int),
               const void* body);

// Calls body(task, worker) for each task in [0, tasks), and returns when all are done. `worker` is
// below `workers`, and no two threads hold the same one, so it can index scratch. Tasks are claimed
// rather than assigned: a result must not depend on who ran what. Bodies do not throw. A nested
// call, or one made while another thread has the pool, runs inline.
template <class Body>
void parallel_tasks(int64_t tasks, int workers, const Body& body) {
  if (tasks <= 1 || workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto run = [](const void* erased, int64_t task, int worker) {
    (*static_cast<const Body*>(erased))(task, worker);
  };
  run_tasks(tasks, workers, run, &body);
}

// Calls body(begin, end) on [0, count) in pieces of `grain`, whatever the number of threads.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= grain) {
    if (count > 0) body(int64_t{0}, count);
    return;
  }
  parallel_tasks((count + grain - 1) / grain, num_threads(), [&](int64_t task, int) {
    const int64_t begin = task * grain;
    body(begin, count - begin < grain ? count : begin + grain);
  });
}

}  // namespace mg::cpu

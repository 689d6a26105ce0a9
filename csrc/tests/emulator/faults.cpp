#include <dlfcn.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "tests/emulator/emulator.h"

// Says what went wrong and where, and aborts.
namespace mg::emulator {
namespace {

struct sigaction previous[NSIG];
const void* faulting_instruction;

void print_place(const char* what, const void* code) {
  Dl_info module;
  if (!code || !dladdr(code, &module)) return;
  std::fprintf(stderr, "  %s: addr2line -Cfipe %s %#zx\n", what, module.dli_fname,
               uintptr_t(code) - uintptr_t(module.dli_fbase));
}

void on_signal(int number, siginfo_t* info, [[maybe_unused]] void* context) {
#ifdef __x86_64__
  faulting_instruction =
      reinterpret_cast<void*>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]);
#endif
  sigaction(number, &previous[number], nullptr);
  const char* const memory = number == SIGSEGV ? describe_address(info->si_addr) : nullptr;
  if (memory) die("%s touched %s", running_kernel ? "a kernel" : "the host", memory);
  if (!running_kernel) return void(raise(number));
  if (number == SIGFPE) die("an integer division by zero");
  if (number != SIGSEGV) die("a misaligned access, or another trap");
  if (info->si_code == SI_KERNEL) die("a misaligned access, or a wild index from fresh memory");
  if (uintptr_t(info->si_addr) - uintptr_t(shared_memory) < 2 * kMaxSharedBytes)
    die("an access outside the block's %zu bytes of shared memory", running_kernel->shared_bytes);
  die("a kernel touched the invalid address %p", info->si_addr);
}

}  // namespace

void die(const char* format, ...) {
  std::fputs("\nCUDA emulator: ", stderr);
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::fputs("\n", stderr);
  if (running_kernel) {
    std::fprintf(stderr, "  in thread (%u, %u, %u) of block (%u, %u, %u)\n", threadIdx.x,
                 threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
    print_place("the kernel", running_kernel->address);
  }
  print_place("the instruction", faulting_instruction);
  std::abort();
}

// -fsanitize=alignment traps with SIGILL or SIGTRAP, by processor.
void catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int number : {SIGSEGV, SIGILL, SIGTRAP, SIGFPE})
    sigaction(number, &action, &previous[number]);
}

}  // namespace mg::emulator

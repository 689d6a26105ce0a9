#pragma once

#include <ucontext.h>

#include <cstddef>

// Switching between stacks. swapcontext makes a system call each time, so x86-64 does without it.
// Only one file may include this.
namespace mg::emulator {

#ifdef __x86_64__
struct Context {
  void* stack_pointer;
};

// `entry` never returns.
inline void prepare(Context& context, char* stack, size_t bytes, void (*entry)()) {
  void** const top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;  // the entry's return address, where debuggers stop
  top[-2] = reinterpret_cast<void*>(entry);
  context.stack_pointer = top - 8;  // below the six saved registers
}

extern "C" void minigrad_switch_context(Context* from, Context* to);
asm(R"(
  .pushsection .text
  .type minigrad_switch_context, @function
minigrad_switch_context:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
inline void switch_context(Context& from, Context& to) { minigrad_switch_context(&from, &to); }
#else
using Context = ucontext_t;

inline void prepare(Context& context, char* stack, size_t bytes, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, bytes};
  makecontext(&context, entry, 0);
}

inline void switch_context(Context& from, Context& to) { swapcontext(&from, &to); }
#endif

}  // namespace mg::emulator

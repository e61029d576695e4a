// Switching between stacks. swapcontext makes a system call each time, so it is only the fallback.
#pragma once
#include <stddef.h>

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(PORTABLE_FIBERS)

struct Context {
  void** stack_pointer;
};

// Saves the registers that a callee must keep on the current stack, and loads them from another.
extern "C" void switch_stack(void*** save, void** load) asm("gpugraph_switch_stack");

#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
  .text
  .p2align 4
gpugraph_switch_stack:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
)");
#else
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
  .text
  .p2align 4
gpugraph_switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp, #0]
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0]
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#endif

// `entry` must not return. The stack's end is aligned to 16 bytes.
inline void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  context.stack_pointer = reinterpret_cast<void**>(stack + size) - FRAME_WORDS;
  context.stack_pointer[RETURN_WORD] = reinterpret_cast<void*>(entry);
}

inline void switch_context(Context& from, Context& to) {
  switch_stack(&from.stack_pointer, to.stack_pointer);
}

#else
#include <ucontext.h>

using Context = ucontext_t;

inline void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = size;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
}

inline void switch_context(Context& from, Context& to) { swapcontext(&from, &to); }

#endif

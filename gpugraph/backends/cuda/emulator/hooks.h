// Checked mode, on the kernel's side. The compiler instruments the kernel for ThreadSanitizer and
// UndefinedBehaviorSanitizer, and these functions take the place of their runtimes.
#pragma once
#include "checks.h"

namespace emulator {
static void start_copy(const void* target, Size size);
}
#define NOTE_COPY emulator::start_copy

#include "simt.h"

#define UNCHECKED __attribute__((no_sanitize("thread", "undefined")))
#define HOOK extern "C" UNCHECKED __attribute__((used, noinline, visibility("hidden")))

namespace emulator {

static const Checks* checks;

UNCHECKED __attribute__((noinline)) static void start_copy(const void* target, Size size) {
  checks->start_copy(target, size);
}

UNCHECKED __attribute__((noinline)) static void* shared(Size size, const char* name) {
  return checks->shared(size, name);
}

UNCHECKED __attribute__((noinline)) static void order_warp() { checks->order_warp(); }

struct Location {
  const char* file;
  unsigned line, column;
};

}  // namespace emulator

// Shared memory comes from the checker, which leaves room around it.
#undef SHARED
#define SHARED(Type, name) Type& name = *static_cast<Type*>(emulator::shared(sizeof(Type), #name))

// Unlike a shuffle, this orders the warp's accesses to memory.
#undef __syncwarp
#define __syncwarp() (emulator::shuffle(~0u, 0, -1, __LINE__), emulator::order_warp())

extern "C" UNCHECKED __attribute__((visibility("default"))) void attach(
    const emulator::Checks* checks) {
  emulator::checks = checks;
}

#define ACCESS(name, size, writes) \
  HOOK void __tsan_##name(void* address) { emulator::checks->access(address, size, writes); }
#define ACCESSES(size)                                             \
  ACCESS(read##size, size, false) ACCESS(write##size, size, true)  \
  ACCESS(unaligned_read##size, size, false) ACCESS(unaligned_write##size, size, true)
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
#undef ACCESSES
#undef ACCESS

HOOK void __tsan_read_range(void* address, long size) {
  emulator::checks->access(address, size, false);
}
HOOK void __tsan_write_range(void* address, long size) {
  emulator::checks->access(address, size, true);
}
HOOK void __tsan_init() {}
HOOK void __tsan_func_entry(void*) {}
HOOK void __tsan_func_exit(void*) {}

// The compiler leaves long copies to the runtime.
HOOK void* __tsan_memcpy(void* target, const void* source, emulator::Size size) {
  return emulator::checks->copy(target, source, size);
}
HOOK void* __tsan_memset(void* target, int byte, emulator::Size size) {
  return emulator::checks->fill(target, byte, size);
}
HOOK void* memcpy(void* target, const void* source, emulator::Size size) {
  return emulator::checks->copy(target, source, size);
}
HOOK void* memset(void* target, int byte, emulator::Size size) {
  return emulator::checks->fill(target, byte, size);
}

// Each handler's first argument starts with the place in the source.
#define UNDEFINED(name, what)                                                 \
  HOOK void handle_##name(const emulator::Location* at) asm(                  \
      LABEL(__USER_LABEL_PREFIX__) "__ubsan_handle_" #name "_abort");         \
  HOOK void handle_##name(const emulator::Location* at) {                     \
    emulator::checks->undefined(what, at->file, at->line);                    \
  }
#define LABEL(prefix) QUOTED(prefix)
#define QUOTED(text) #text
UNDEFINED(add_overflow, "a signed sum overflows")
UNDEFINED(sub_overflow, "a signed difference overflows")
UNDEFINED(mul_overflow, "a signed product overflows")
UNDEFINED(negate_overflow, "a signed negation overflows")
UNDEFINED(divrem_overflow, "an integer division overflows or is by zero")
UNDEFINED(out_of_bounds, "an index is outside its array")
UNDEFINED(type_mismatch_v1, "an access is misaligned")
#undef QUOTED
#undef LABEL
#undef UNDEFINED
#undef HOOK

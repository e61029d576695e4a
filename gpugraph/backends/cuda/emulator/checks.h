// What the checker offers to the hooks in a kernel. A call that finds a fault does not return.
#pragma once

namespace emulator {

using Size = __SIZE_TYPE__;

struct Checks {
  void (*access)(const void* address, Size size, bool writes);
  void* (*copy)(void* target, const void* source, Size size);
  void* (*fill)(void* target, int byte, Size size);
  void* (*shared)(Size size, const char* name);
  void (*order_warp)();
  void (*start_copy)(const void* target, Size size);
  void (*undefined)(const char* what, const char* file, unsigned line);
};

}  // namespace emulator

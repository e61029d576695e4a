// The one thread pool of the process.
#pragma once

#include "kernels.h"

namespace gpugraph {

void set_thread_count(int count);
int thread_count();

// A loop of independent tasks, whose results must not depend on which thread runs them.
struct Loop {
  Int tasks;
  Int cycles;   // a rough total, which decides how many threads are worth using
  Int scratch;  // floats that each thread needs
  // Each thread walks its tasks from the last, whose data the loop before left in its cache.
  bool backwards = false;
};

// How many threads a loop of this many cycles will get.
int threads_for(Int cycles);

using LoopBody = void (*)(const void* context, Int task, Worker&);
void run_loop(const Loop& loop, LoopBody body, const void* context);

// Calls body(task, worker) for every task and returns when all are done. It must not throw. It may
// start other loops only under an `Alone`.
template <class Body>
void parallel_for(const Loop& loop, const Body& body) {
  auto call = [](const void* context, Int task, Worker& worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_loop(loop, call, &body);
}

// While one exists, the loops that its thread starts use no other thread.
struct Alone {
  Alone();
  ~Alone();
};

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  // Growing loses the contents.
  float* reserve(Int floats);

 private:
  float* data_ = nullptr;
  Int size_ = 0;
};

}  // namespace gpugraph

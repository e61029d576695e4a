#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "memory.h"

namespace gpugraph {
namespace {

constexpr Int kCyclesPerThread = 10'000;
// Long enough to bridge the Python between two eager kernels.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// Spins until `ready()`, or for kSpinTime. It yields now and then, in case the thread it waits
// for needs this very core.
template <class Ready>
bool spin_until(Ready ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 256; ++i) {
      if (ready()) return true;
#if defined(__SSE2__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Each thread starts with a run of neighbouring tasks, so it tends to meet the same pixels in one
// layer after another and can prefetch for its next task. An idle thread takes from the far end of
// another's run.
struct alignas(128) Seat {
  std::atomic<std::uint64_t> run{0};  // the first task in the low half, the end in the high half
  Buffer buffer;
  float* scratch = nullptr;

  // A task, or -1.
  Int take(bool from_front) {
    std::uint64_t old = run.load(std::memory_order_relaxed);
    while (true) {
      const std::uint32_t first = std::uint32_t(old), end = std::uint32_t(old >> 32);
      if (first >= end) return -1;
      const std::uint64_t rest = from_front ? old + 1 : old - (std::uint64_t(1) << 32);
      if (run.compare_exchange_weak(old, rest, std::memory_order_relaxed)) {
        return from_front ? first : end - 1;
      }
    }
  }
};

class Pool {
 public:
  // False if another thread has the pool.
  bool try_run(const Loop& loop, int wanted, LoopBody body, const void* context, float* scratch) {
    std::unique_lock owner(in_use_, std::try_to_lock);
    if (!owner) return false;
    if (const int size = thread_count(); size != size_) resize(size);

    seated_ = std::min(wanted, int(threads_.size()) + 1);
    for (int i = 0; i < seated_; ++i) {
      Seat& seat = seats_[i];
      seat.scratch = i ? seat.buffer.reserve(loop.scratch) : scratch;
      const std::uint64_t first = loop.tasks * i / seated_, end = loop.tasks * (i + 1) / seated_;
      seat.run.store(end << 32 | first, std::memory_order_relaxed);
    }
    body_ = body;
    context_ = context;
    backwards_ = loop.backwards;

    ++round_;
    if (sleepers_) wake_all();
    work(0);
    // Only threads that have joined are waited for: one that is slow to wake delays nothing.
    ++round_;
    while (!spin_until([&] { return joined_ == 0; })) {
    }
    return true;
  }

 private:
  static bool is_open(std::uint64_t round) { return round & 1; }

  void work(int index) {
    Worker worker{seats_[index].scratch, -1};
    for (int i = 0; i < seated_; ++i) {
      Seat& seat = seats_[(index + i) % seated_];
      const bool from_front = (i == 0) != backwards_;
      for (Int task; (task = seat.take(from_front)) >= 0;) body_(context_, task, worker);
    }
  }

  void serve(int index) {
    std::uint64_t seen = 0;
    auto changed = [&] { return round_ != seen || stopping_; };
    while (!stopping_) {
      if (!spin_until(changed)) {
        std::unique_lock lock(bed_);
        ++sleepers_;
        alarm_.wait(lock, changed);
        --sleepers_;
      }
      seen = round_;
      if (!is_open(seen)) continue;
      ++joined_;
      if (round_ == seen && index < seated_) work(index);
      --joined_;
    }
  }

  void wake_all() {
    {
      std::lock_guard lock(bed_);
    }
    alarm_.notify_all();
  }

  void resize(int size) {
    stopping_ = true;
    wake_all();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    stopping_ = false;
    threads_.reserve(size);
    seats_ = std::make_unique<Seat[]>(size);
    size_ = size;
    try {
      for (int i = 1; i < size; ++i) threads_.emplace_back([this, i] { serve(i); });
    } catch (const std::system_error&) {
      // The system allows no more threads; those that started do the work.
    }
  }

  // Written between rounds, by the thread that holds in_use_.
  std::mutex in_use_;
  std::vector<std::thread> threads_;
  std::unique_ptr<Seat[]> seats_;
  int size_ = 0, seated_ = 0;
  LoopBody body_ = nullptr;
  const void* context_ = nullptr;
  bool backwards_ = false;

  alignas(128) std::atomic<std::uint64_t> round_{0};  // odd while threads may join a loop
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> joined_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex bed_;
  std::condition_variable alarm_;
};

std::atomic<int> chosen_threads{1};
thread_local int alone = 0;

// Never destroyed: its threads may outlive the interpreter. A forked child has none of them, and
// may have inherited held locks, so it abandons the pool for a new one.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void set_thread_count(int count) { chosen_threads = std::max(count, 1); }

int thread_count() { return chosen_threads.load(std::memory_order_relaxed); }

Alone::Alone() { ++alone; }
Alone::~Alone() { --alone; }

int threads_for(Int cycles) {
  if (cycles < 2 * kCyclesPerThread || alone) return 1;
  return int(std::clamp<Int>(cycles / kCyclesPerThread, 1, thread_count()));
}

void run_loop(const Loop& loop, LoopBody body, const void* context) {
  thread_local Buffer buffer;
  Worker worker{buffer.reserve(loop.scratch), -1};
  const int threads = int(smaller(threads_for(loop.cycles), loop.tasks));
  if (threads > 1 && loop.tasks <= Int(UINT32_MAX) &&
      pool->try_run(loop, threads, body, context, worker.scratch)) {
    return;
  }
  // A caller that finds the pool busy works alone rather than wait.
  for (Int i = 0; i < loop.tasks; ++i) {
    body(context, loop.backwards ? loop.tasks - 1 - i : i, worker);
  }
}

Buffer::~Buffer() { give_memory(data_, size_ * sizeof(float)); }

float* Buffer::reserve(Int floats) {
  if (floats > size_) {
    void* grown = take_memory(floats * sizeof(float));
    give_memory(data_, size_ * sizeof(float));
    data_ = static_cast<float*>(grown);
    size_ = floats;
  }
  return data_;
}

}  // namespace gpugraph

// Large blocks are cut from segments that stay mapped, since touching a fresh page costs more than
// most kernels spend on it. Best fit, with neighbouring gaps merged, keeps the total near the peak.

#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>
#include <set>

namespace gpugraph {
namespace {

using Clock = std::chrono::steady_clock;
using Size = std::size_t;

#if defined(GPUGRAPH_SANITIZE)
constexpr Size kLeastPooled = Size(-1);  // a sanitizer must see where each block ends
#else
constexpr Size kLeastPooled = 32 << 10;
#endif
constexpr Size kSegment = 64 << 20;
constexpr Size kMostIdle = Size(4) << 30;  // in segments that are wholly free
constexpr auto kIdleTime = std::chrono::seconds(10);

// Whole cache lines, and an odd number, so that equal arrays start in different sets of the cache.
Size padded(Size bytes) { return ((bytes + 63) / 64 | 1) * 64; }

class Heap {
 public:
  std::mutex mutex;
  Size reserved = 0;

  char* take(Size bytes) {
    auto fit = by_size_.lower_bound({bytes, nullptr});
    if (fit == by_size_.end()) {
      release(Clock::time_point::max());  // every idle segment is too small
      map_segment(std::max(bytes + 64, kSegment));
      fit = by_size_.lower_bound({bytes, nullptr});
    }
    const auto [size, start] = *fit;
    if (size > bytes) add_gap(start + bytes, size - bytes);
    remove_gap(start, size);
    if (const auto whole = segments_.find(start); whole != segments_.end()) {
      if (whole->second.size == size) idle_ -= size;
    }
    return start;
  }

  void give(char* start, Size bytes) {
    const auto segment = std::prev(segments_.upper_bound(start));
    char* end = start + bytes;
    if (end != segment->first + segment->second.size) {
      if (const auto next = gaps_.find(end); next != gaps_.end()) {
        end += next->second;
        remove_gap(next->first, next->second);
      }
    }
    if (auto before = gaps_.lower_bound(start);
        start != segment->first && before != gaps_.begin()) {
      if (--before; before->first + before->second == start) {
        start = before->first;
        remove_gap(start, before->second);
      }
    }
    add_gap(start, end - start);

    const auto now = Clock::now();
    if (Size(end - start) == segment->second.size) {
      segment->second.used = now;
      idle_ += end - start;
    }
    if (idle_ > kMostIdle) {
      release(Clock::time_point::max());
    } else if (now - swept_ > kIdleTime) {
      release(now - kIdleTime);
      swept_ = now;
    }
  }

  void trim() {
    release(Clock::time_point::max());
    const Size page = sysconf(_SC_PAGESIZE);
    for (const auto& [start, size] : gaps_) {
      const Size skip = -reinterpret_cast<std::uintptr_t>(start) % page;
      if (size >= skip + page) madvise(start + skip, (size - skip) / page * page, MADV_DONTNEED);
    }
  }

 private:
  struct Segment {
    Size size;
    Clock::time_point used;
  };

  void add_gap(char* start, Size size) {
    gaps_[start] = size;
    by_size_.insert({size, start});
  }

  void remove_gap(char* start, Size size) {
    gaps_.erase(start);
    by_size_.erase({size, start});
  }

  void map_segment(Size size) {
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(mapped, size, MADV_HUGEPAGE);
#endif
    segments_[static_cast<char*>(mapped)] = {size, Clock::now()};
    add_gap(static_cast<char*>(mapped), size);
    reserved += size, idle_ += size;
  }

  // Unmaps the segments that have been wholly free since before `time`.
  void release(Clock::time_point time) {
    std::erase_if(segments_, [&](const auto& entry) {
      const auto& [start, segment] = entry;
      if (segment.used >= time || !by_size_.contains({segment.size, start})) return false;
      remove_gap(start, segment.size);
      munmap(start, segment.size);
      reserved -= segment.size, idle_ -= segment.size;
      return true;
    });
  }

  std::map<char*, Segment> segments_;
  std::map<char*, Size> gaps_;
  std::set<std::pair<Size, char*>> by_size_;
  Size idle_ = 0;
  Clock::time_point swept_;
};

// Never destroyed, since arrays and threads may outlive the interpreter.
Heap* const heap = [] {
  auto unlock = [] { heap->mutex.unlock(); };
  pthread_atfork([] { heap->mutex.lock(); }, unlock, unlock);
  return new Heap;
}();

}  // namespace

void* take_memory(Size bytes) {
  if (bytes < kLeastPooled) {
    void* block;
    if (posix_memalign(&block, 64, bytes)) throw std::bad_alloc();
    return block;
  }
  if (bytes > Size(-1) / 2) throw std::bad_alloc();
  std::lock_guard lock(heap->mutex);
  return heap->take(padded(bytes));
}

void give_memory(void* block, Size bytes) noexcept {
  if (bytes < kLeastPooled) return std::free(block);
  std::lock_guard lock(heap->mutex);
  try {
    heap->give(static_cast<char*>(block), padded(bytes));
  } catch (const std::bad_alloc&) {
    // With no room to note the gap, it stays unused.
  }
}

void trim_memory() {
  std::lock_guard lock(heap->mutex);
  heap->trim();
}

Size reserved_memory() {
  std::lock_guard lock(heap->mutex);
  return heap->reserved;
}

}  // namespace gpugraph

// Checked mode, on the scheduler's side: every access of a kernel meets the bounds of its buffer
// and a shadow of the accesses before it, so that a race is found in whatever order threads run.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checks.h"
#include "scheduler.cpp"

// As checked.py lays it out.
struct Buffer {
  uintptr_t start;
  size_t size;
  const char* name;
  bool on_host;  // a mailbox, which any thread may write at any time
};

namespace {

// The most that a block may have on any GPU, and the room left around each variable.
constexpr size_t MOST_SHARED = 227 * 1024, MARGIN = 16 * 1024, MOST_VARIABLES = 16;
constexpr uintptr_t PAGE = 4096, REMEMBERED_PAGES = 256;

// Time advances at the start of a block and at each barrier. Zero is never.
struct Stamp {
  uint32_t time;
  uint16_t thread;
  bool in_flight;  // an asynchronous copy that has not landed
};

// Two reads are enough: if they are not ordered, no one write can follow both.
struct Cell {
  Stamp write, read, other_read;
};

struct Region : Buffer {
  Cell* cells;
  unsigned shift;  // a cell covers 4 bytes, until an access is narrower
  bool shared;
};

emulator::Checks offered;
Region *regions, *latest;
size_t region_count, shared_used, arguments_size;
alignas(1024) char shared_pool[MOST_SHARED + (MOST_VARIABLES + 1) * (MARGIN + 1024)];
size_t shared_total, variables;
uint32_t now, block_start, barrier_time, warp_times[MAX_THREADS / WARP];
u64 seen_blocks, seen_barriers;
uintptr_t own_pages[REMEMBERED_PAGES];
char message[512];

// Abandons the launch before the faulty access is made.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  const int used =
      snprintf(message, sizeof message, "thread %u of block %u ", state.thread, state.block);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  state.fault = message;
  for (;;) wait(DONE, 0);
}

void catch_up() {
  if (seen_blocks != state.blocks_started) {
    block_start = barrier_time = ++now;
    for (size_t i = region_count - variables; i < region_count; ++i)
      memset(reinterpret_cast<void*>(regions[i].start), 0xff, regions[i].size);
  } else if (seen_barriers != barriers_passed) {
    barrier_time = ++now;
  }
  seen_blocks = state.blocks_started;
  seen_barriers = barriers_passed;
}

bool inside(uintptr_t address, const void* start, size_t size) {
  return address - reinterpret_cast<uintptr_t>(start) < size;
}

// Constants, and the statics of the emulated intrinsics.
bool in_kernel_library(uintptr_t address) {
  Dl_info kernel, found;
  return dladdr(reinterpret_cast<void*>(address), &found) &&
         dladdr(reinterpret_cast<void*>(entry), &kernel) && found.dli_fbase == kernel.dli_fbase;
}

[[noreturn]] void out_of_bounds(uintptr_t address, size_t size, const char* verb) {
  const Region* nearest = nullptr;
  size_t least = 1 << 20;
  for (const Region* region = regions; region < regions + region_count; ++region) {
    const uintptr_t end = region->start + region->size;
    const size_t distance = address < region->start ? region->start - address
                            : address < end         ? 0
                                                    : address - end;
    if (distance < least) least = distance, nearest = region;
  }
  if (!nearest)
    fail("%s out of bounds: address %#zx is in no buffer that it was given, or in a freed one",
         verb, size_t(address));
  fail("%s out of bounds: %zu bytes at offset %td of %s`%s`, which has %zu", verb, size,
       ptrdiff_t(address - nearest->start), nearest->shared ? "shared " : "", nearest->name,
       nearest->size);
}

// Null for memory that is private to a thread or to the emulator.
Region* find(uintptr_t address, size_t size, const char* verb) {
  if (inside(address, stacks, sizeof stacks) || inside(address, &state, sizeof state) ||
      inside(address, arguments, arguments_size) || inside(address, &offered, sizeof offered))
    return nullptr;
  uintptr_t& page = own_pages[address / PAGE % REMEMBERED_PAGES];
  if (page == address / PAGE + 1) return nullptr;
  const auto holds = [&](const Region* region) {
    return address >= region->start && address + size <= region->start + region->size;
  };
  if (latest && holds(latest)) return latest;
  for (latest = regions + region_count; latest-- > regions;)
    if (holds(latest)) return latest;
  latest = nullptr;
  if (!in_kernel_library(address)) out_of_bounds(address, size, verb);
  page = address / PAGE + 1;
  return nullptr;
}

void make_shadow(Region& region, unsigned shift) {
  const size_t count = (region.size >> shift) + 1;
  Cell* cells = static_cast<Cell*>(calloc(count, sizeof(Cell)));
  if (!cells) fail("needs more memory for checking than the host has");
  for (size_t i = 0; region.cells && i < count; ++i) {
    const Cell& wider = region.cells[i >> (region.shift - shift)];
    // Untouched pages cost no memory, which matters for the arena of a compiled model.
    if (wider.write.time || wider.read.time) cells[i] = wider;
  }
  free(region.cells);
  region.cells = cells;
  region.shift = shift;
}

// Whether an earlier access is sure to come before what this thread does now.
bool ordered(const Region& region, Stamp earlier) {
  if (earlier.time < block_start) return earlier.time == 0 || region.shared;
  return earlier.thread == state.thread || earlier.time < barrier_time ||
         (earlier.thread / WARP == state.thread / WARP &&
          earlier.time < warp_times[state.thread / WARP]);
}

void require_order(const Region& region, size_t offset, const char* verb, Stamp earlier,
                   const char* earlier_verb) {
  if (ordered(region, earlier)) return;
  if (earlier.time < block_start)
    fail("is in a race between blocks: it %s offset %zu of `%s`, which another block %s", verb,
         offset, region.name, earlier_verb);
  fail("is in a race: it %s offset %zu of %s`%s`, which thread %u %s with no barrier between", verb,
       offset, region.shared ? "shared " : "", region.name, earlier.thread, earlier_verb);
}

void note_read(const Region& region, Cell& cell, Stamp stamp) {
  if (ordered(region, cell.read)) cell.read = stamp;
  // A reader in another warp is kept, since a warp can order its own accesses.
  else if (ordered(region, cell.other_read) || stamp.thread / WARP != cell.read.thread / WARP)
    cell.other_read = stamp;
}

void check(const void* pointer, size_t size, bool writes, bool in_flight) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const char* verb = writes ? "writes" : "reads";
  Region* region = size ? find(address, size, verb) : nullptr;
  if (!region || region->on_host) return;
  catch_up();
  const size_t offset = address - region->start;
  const unsigned shift = __builtin_ctzll(offset | size | 4);
  if (!region->cells || shift < region->shift) make_shadow(*region, shift);
  const Stamp stamp{now, uint16_t(state.thread), in_flight};
  bool written = false;  // in any part: a struct may be read with its padding
  for (size_t at = offset; at < offset + size; at += size_t(1) << region->shift) {
    Cell& cell = region->cells[at >> region->shift];
    const bool by_this_block = cell.write.time >= block_start;
    if (!writes && by_this_block && cell.write.in_flight)
      fail("reads offset %zu of shared `%s` before the wait for its asynchronous copy", at,
           region->name);
    require_order(*region, at, verb, cell.write, "wrote");
    written |= by_this_block;
    if (writes) {
      require_order(*region, at, verb, cell.read, "read");
      require_order(*region, at, verb, cell.other_read, "read");
      cell.write = stamp;
    } else {
      note_read(*region, cell, stamp);
    }
  }
  if (!writes && region->shared && !written)
    fail("reads offset %zu of shared `%s`, which no thread has written: a barrier may be missing",
         offset, region->name);
}

void access(const void* address, size_t size, bool writes) { check(address, size, writes, false); }

void start_copy(const void* target, size_t size) { check(target, size, true, true); }

void* copy(void* target, const void* source, size_t size) {
  access(source, size, false);
  access(target, size, true);
  return memmove(target, source, size);
}

void* fill(void* target, int byte, size_t size) {
  access(target, size, true);
  return memset(target, byte, size);
}

void* shared(size_t size, const char* name) {
  catch_up();
  for (size_t i = region_count - variables; i < region_count; ++i)
    if (regions[i].size == size && !strcmp(regions[i].name, name))
      return reinterpret_cast<void*>(regions[i].start);
  shared_total += size;
  if (shared_total > MOST_SHARED || variables == MOST_VARIABLES)
    fail("declares more shared memory than any GPU has, with `%s`", name);
  char* start = shared_pool + shared_used + MARGIN;
  shared_used += MARGIN + (size + 1023) / 1024 * 1024;
  regions[region_count++] = {{reinterpret_cast<uintptr_t>(start), size, name}, nullptr, 0, true};
  ++variables;
  return memset(start, 0xff, size);
}

// Every lane calls this once all have arrived. The first to resume speaks for those that have not.
void order_warp() {
  static unsigned waiting[MAX_THREADS / WARP];
  static u64 block;
  if (block != state.blocks_started) memset(waiting, 0, sizeof waiting);
  block = state.blocks_started;
  const unsigned warp = state.thread / WARP;
  if (!waiting[warp]) {
    waiting[warp] = WARP;
    warp_times[warp] = ++now;
  }
  --waiting[warp];
}

void undefined(const char* what, const char* file, unsigned line) {
  fail("is stopped at %s:%u, where %s", file, line, what);
}

}  // namespace

// Like `launch`, for a kernel built with hooks.h, which may touch only `buffers`.
extern "C" __attribute__((visibility("default"))) const char* launch_checked(
    Entry kernel, void (*attach)(const emulator::Checks*), const void* packed, size_t packed_size,
    unsigned blocks, unsigned threads, u64 seed, const Buffer* buffers, size_t count) {
  regions = static_cast<Region*>(calloc(count + MOST_VARIABLES, sizeof(Region)));
  if (!regions) return "the host is out of memory";
  for (size_t i = 0; i < count; ++i) regions[i] = {buffers[i]};
  region_count = count;
  arguments_size = packed_size;
  latest = nullptr;
  now = shared_used = shared_total = variables = 0;
  memset(warp_times, 0, sizeof warp_times);
  memset(own_pages, 0, sizeof own_pages);
  offered = {access, copy, fill, shared, order_warp, start_copy, undefined};
  attach(&offered);
  const char* fault = launch(kernel, packed, blocks, threads, true, seed);
  for (size_t i = 0; i < region_count; ++i) free(regions[i].cells);
  free(regions);
  return fault;
}

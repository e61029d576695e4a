// Runs the threads of a kernel one at a time, in a seeded random order.
//
// A thread that can wait is a fiber, which runs until it reaches a barrier or a warp operation.
// The caller makes one launch at a time.
#include "fiber.h"
#include "state.h"

namespace {

using u64 = unsigned long long;
using Entry = void (*)(emulator::State*, const void* arguments);

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t STACK_SIZE = 64 * 1024 + 1088;

enum Status { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fiber {
  Context context;
  Status status;
  int site, lane;
  unsigned mask;
  u64 offered, received;
};

emulator::State state;
Entry entry;
const void* arguments;
u64 random_state, barriers_passed;
Context scheduler;
Fiber fibers[MAX_THREADS];
unsigned order[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_SIZE];

unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * limit >> 32;
}

void reorder_threads() {
  for (unsigned i = 0; i < state.threads; ++i) {
    const unsigned other = random_below(i + 1);
    order[i] = order[other];
    order[other] = i;
  }
}

void wait(Status status, int site) {
  Fiber& fiber = fibers[state.thread];
  fiber.status = status;
  fiber.site = site;
  switch_context(fiber.context, scheduler);
}

void barrier(int site) { wait(AT_BARRIER, site); }

u64 shuffle(unsigned mask, u64 bits, int lane, int site) {
  Fiber& fiber = fibers[state.thread];
  fiber.mask = mask;
  fiber.offered = bits;
  fiber.lane = lane;
  wait(AT_SHUFFLE, site);
  return fiber.received;
}

void run_fiber() {
  entry(&state, arguments);
  wait(DONE, 0);
}

// Completes the warp operation at which `thread` waits, if every lane of its mask is there too.
bool release_warp(unsigned thread) {
  const unsigned first = thread / WARP * WARP, mask = fibers[thread].mask;
  if (!(mask >> thread % WARP & 1)) return false;
  Fiber* warp = fibers + first;
  for (unsigned lane = 0; lane < WARP; ++lane) {
    if (!(mask >> lane & 1)) continue;
    if (first + lane >= state.threads || warp[lane].status != AT_SHUFFLE ||
        warp[lane].mask != mask || warp[lane].site != fibers[thread].site)
      return false;
  }
  for (unsigned lane = 0; lane < WARP; ++lane) {
    if (!(mask >> lane & 1)) continue;
    const int source = warp[lane].lane;
    warp[lane].received = mask >> source & 1 ? warp[source].offered : ~0ull;
    warp[lane].status = READY;
  }
  return true;
}

// With every thread waiting or done, makes some ready. Returns false if the block is over.
bool release() {
  bool shuffling = false, released = false, together = true;
  for (unsigned thread = 0; thread < state.threads; ++thread) {
    const Fiber& fiber = fibers[thread];
    together &= fiber.status == fibers[0].status && fiber.site == fibers[0].site;
    if (fiber.status != AT_SHUFFLE) continue;
    shuffling = true;
    released |= release_warp(thread);
  }
  if (released) return true;
  if (shuffling) state.fault = "a warp operation is not reached by every lane of its mask";
  else if (!together) state.fault = "a barrier is not reached by every thread of the block";
  if (state.fault || fibers[0].status == DONE) return false;
  for (unsigned thread = 0; thread < state.threads; ++thread) fibers[thread].status = READY;
  ++barriers_passed;
  return true;
}

void run_block_on_fibers() {
  for (unsigned thread = 0; thread < state.threads; ++thread) {
    prepare(fibers[thread].context, stacks[thread], STACK_SIZE, run_fiber);
    fibers[thread].status = READY;
  }
  do {
    reorder_threads();
    for (unsigned i = 0; i < state.threads; ++i) {
      state.thread = order[i];
      Fiber& fiber = fibers[state.thread];
      if (fiber.status == READY) switch_context(scheduler, fiber.context);
      if (state.fault) return;
    }
  } while (release());
}

void run_block_directly() {
  for (unsigned i = 0; i < state.threads; ++i) {
    state.thread = order[i];
    entry(&state, arguments);
  }
}

}  // namespace

// Returns what went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* launch(
    Entry kernel, const void* packed, unsigned blocks, unsigned threads, bool waits, u64 seed) {
  entry = kernel;
  arguments = packed;
  random_state = seed;
  state = {0, threads, 0, blocks, state.blocks_started, nullptr, barrier, shuffle};
  reorder_threads();
  // Blocks start anywhere and run in either direction, which keeps the host's caches useful.
  const u64 start = random_below(blocks), backwards = random_below(2);
  for (unsigned i = 0; i < blocks && !state.fault; ++i) {
    state.block = (start + (backwards ? blocks - i : i)) % blocks;
    ++state.blocks_started;
    if (waits) run_block_on_fibers();
    else run_block_directly();
  }
  return state.fault;
}

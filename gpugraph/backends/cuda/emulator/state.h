// What the scheduler shares with the kernel that it runs.
#pragma once

namespace emulator {

struct State {
  unsigned thread, threads, block, blocks;
  unsigned long long blocks_started;  // over all launches: tells shared memory when it is new
  const char* fault;
  // `site` is a line number, by which threads that wait in different places are told apart.
  void (*barrier)(int site);
  unsigned long long (*shuffle)(unsigned mask, unsigned long long bits, int lane, int site);
};

}  // namespace emulator

// Stands in for the wrappers of cuda/intrinsics.cuh that serve tensor cores.
#pragma once

struct half;
struct bfloat;

#define DYNAMIC_SHARED SHARED
#ifndef NOTE_COPY  // to the checked mode
#define NOTE_COPY(target, size)
#endif

inline unsigned short to_bfloat_bits(float x) {
  unsigned bits;
  __builtin_memcpy(&bits, &x, sizeof x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> __forceinline__ T settled(T x) { return x; }

inline float rough_exp(float x) { return exp(x); }

inline unsigned to_tf32(unsigned bits) {
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fffe000;
  return (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
}

namespace emulator {

// The emulator's own records are no memory of the kernel's, so the checked mode must not see them.
#define BOOKKEEPING inline __attribute__((noinline, no_sanitize("thread")))

struct Chunk {
  unsigned words[4];
};

struct Copy {
  void* target;
  Chunk data;
  unsigned bytes, group;
};

struct Lane {
  static constexpr unsigned CAPACITY = 256;
  unsigned long long block;
  unsigned turn, groups, started, landed;
  Copy copies[CAPACITY];
};

// What the lanes of a warp show each other.
struct Table {
  Chunk rows[32];
  float a[16][16], b[8][16];
};

BOOKKEEPING Lane& own_lane() {
  static Lane lanes[1024];
  Lane& lane = lanes[state->thread];
  if (lane.block != state->blocks_started) {
    lane.block = state->blocks_started;
    lane.turn = lane.groups = lane.started = lane.landed = 0;
  }
  return lane;
}

// Two take turns, since a lane can be one operation ahead of those that still read the last.
BOOKKEEPING Table& next_table() {
  static Table tables[32][2];
  return tables[state->thread / 32][own_lane().turn++ % 2];
}

BOOKKEEPING void queue_copy(void* target, Chunk data, unsigned bytes) {
  Lane& lane = own_lane();
  if (lane.started - lane.landed == Lane::CAPACITY) state->fault = "too many copies are in flight";
  else lane.copies[lane.started++ % Lane::CAPACITY] = {target, data, bytes, lane.groups};
}

BOOKKEEPING void close_group() { ++own_lane().groups; }

// The oldest copy outside the newest `pending` groups, or one without a target.
BOOKKEEPING Copy take_copy(unsigned pending) {
  Lane& lane = own_lane();
  const Copy& copy = lane.copies[lane.landed % Lane::CAPACITY];
  if (lane.landed == lane.started || copy.group + pending >= lane.groups) return {};
  ++lane.landed;
  return copy;
}

BOOKKEEPING Chunk spread_rows(Chunk row, bool transposed) {
  Table& table = next_table();
  const unsigned lane = OWN_LANE, group = lane / 4, member = lane % 4;
  table.rows[lane] = row;
  __syncwarp();
  Chunk result;
  for (unsigned i = 0; i < 4; ++i) {
    const Chunk* matrix = table.rows + 8 * i;
    const unsigned first = matrix[2 * member].words[group / 2] >> group % 2 * 16;
    const unsigned second = matrix[2 * member + 1].words[group / 2] >> group % 2 * 16;
    result.words[i] = transposed ? (first & 0xffff) | second << 16 : matrix[group].words[member];
  }
  return result;
}

enum Format { TF32, FLOAT16, BFLOAT16 };

// A register holds one TF32 number, of which the hardware ignores 13 bits, or two of 16 bits.
BOOKKEEPING void unpack(Format format, unsigned word, float* line, unsigned position) {
  union {
    unsigned bits;
    float value;
  } number;
  if (format == TF32) {
    number.bits = word & ~0x1fffu;
    line[position] = number.value;
    return;
  }
  for (unsigned i = 0; i < 2; ++i, word >>= 16) {
    number.bits = word << 16;
    line[2 * position + i] = format == FLOAT16 ? half_bits_to_float(word) : number.value;
  }
}

struct Quad {
  float items[4];
};

BOOKKEEPING Quad multiply_in_warp(Format format, Quad sums, Chunk a, unsigned b0, unsigned b1) {
  Table& table = next_table();
  const unsigned group = OWN_LANE / 4, member = OWN_LANE % 4;
  for (unsigned i = 0; i < 4; ++i)
    unpack(format, a.words[i], table.a[group + i % 2 * 8], member + i / 2 * 4);
  unpack(format, b0, table.b[group], member);
  unpack(format, b1, table.b[group], member + 4);
  __syncwarp();
  for (unsigned k = 0; k < (format == TF32 ? 8 : 16); ++k) {
    _Pragma("GCC unroll 4") for (unsigned i = 0; i < 4; ++i)
      sums.items[i] += table.a[group + i / 2 * 8][k] * table.b[2 * member + i % 2][k];
  }
  return sums;
}

template <class T> constexpr Format format_of = TF32;
template <> constexpr Format format_of<half> = FLOAT16;
template <> constexpr Format format_of<bfloat> = BFLOAT16;

template <int BYTES> struct alignas(BYTES) Words {
  unsigned items[BYTES / 4];
};

}  // namespace emulator

// On a GPU the data may land at any time before the wait. So the target is spoilt at once, and is
// filled only by the wait.
template <int BYTES>
__attribute__((noinline)) void copy_async(void* target, const void* source, bool present) {
  const auto* from = aligned_cast<const emulator::Words<BYTES>>(source);
  auto* to = aligned_cast<emulator::Words<BYTES>>(target);
  emulator::Chunk data = {};
  for (int i = 0; i < BYTES / 4; ++i) {
    if (present) data.words[i] = from->items[i];
    to->items[i] = ~0u;
  }
  NOTE_COPY(to, BYTES);
  emulator::queue_copy(to, data, BYTES);
}

inline void commit_copies() { emulator::close_group(); }

template <int PENDING> __attribute__((noinline)) void await_copies() {
  for (;;) {
    const emulator::Copy copy = emulator::take_copy(PENDING);
    if (!copy.target) return;
    for (unsigned i = 0; i < copy.bytes / 4; ++i)
      static_cast<unsigned*>(copy.target)[i] = copy.data.words[i];
  }
}

template <bool TRANSPOSED>
__attribute__((noinline)) void load_matrices(unsigned (&words)[4], const void* row) {
  const unsigned* from = aligned_cast<const emulator::Words<16>>(row)->items;
  const auto result = emulator::spread_rows({from[0], from[1], from[2], from[3]}, TRANSPOSED);
  for (int i = 0; i < 4; ++i) words[i] = result.words[i];
}

template <class T>
__attribute__((noinline)) void multiply_fragments(float (&sums)[4], const unsigned (&a)[4],
                                                  unsigned b0, unsigned b1) {
  const auto result = emulator::multiply_in_warp(
      emulator::format_of<T>, {sums[0], sums[1], sums[2], sums[3]}, {a[0], a[1], a[2], a[3]}, b0, b1);
  for (int i = 0; i < 4; ++i) sums[i] = result.items[i];
}

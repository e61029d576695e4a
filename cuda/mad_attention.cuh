// The multiply-add engine of attention.cu, in float32 throughout. Eight lanes share four rows: each
// takes every eighth key in the first product, and every eighth pack of columns in the second.
#pragma once

constexpr int OWN_ROWS = 4, OWN_KEYS = WARP_KEYS / 8, ROW_LANES = 8;
using Scores = float[OWN_ROWS][OWN_KEYS];
using Four = Pack<float, 4>;

// For each team of eight lanes, the weights of its four rows by key.
struct Relay {
  Four weights[THREADS / 8][WARP_KEYS];
};

struct Warp {
  const Tile<TILE_ROWS>& q;
  Four sums[OWN_ROWS][HEAD / 32] = {};
  float totals[OWN_ROWS] = {};

  INLINE static int row(int i) { return threadIdx.x % 32 / 8 + 4 * i; }
  INLINE static int key(int j) { return threadIdx.x % 8 + 8 * j; }
  INLINE static float exp(float x) { return fn::exp(x); }

  INLINE static Four read(const u8* tile, u32 line, u32 column) {
    return load<4>(aligned_cast<const float>(tile + Lines::at(line, column * 4)));
  }

  INLINE explicit Warp(const Tile<TILE_ROWS>& q) : q(q) {}

  INLINE void score(const Tile<TILE_KEYS>& k, Scores& scores) const {
#pragma unroll 4
    for (int d = 0; d < HEAD; d += 4) {
      Four queries[OWN_ROWS];
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i)
        queries[i] = read(q.bytes, warp_row(threadIdx.x) + row(i), d);
#pragma unroll
      for (int j = 0; j < OWN_KEYS; ++j) {
        const Four keys = read(k.bytes, warp_key(threadIdx.x) + key(j), d);
        UNROLL_EVERYWHERE
        for (int n = 0; n < 4 * OWN_ROWS; ++n)
          scores[n % 4][j] = mad(queries[n % 4][n / 4], keys[n / 4], scores[n % 4][j]);
      }
    }
  }

  INLINE void shrink(int i, float factor) {
    totals[i] *= factor;
#pragma unroll
    for (int c = 0; c < HEAD / 8; ++c) sums[i][c / 4][c % 4] *= factor;
  }

  INLINE void take(const Scores& scores, Relay& relay) {
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j) {
      Four weights;
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i) totals[i] += weights[i] = scores[i][j];
      relay.weights[threadIdx.x / 8][key(j)] = weights;
    }
  }

  INLINE void add_values(const Tile<TILE_KEYS>& v, const Relay& relay) {
#pragma unroll 8
    for (int j = 0; j < WARP_KEYS; ++j) {
      const Four weights = relay.weights[threadIdx.x / 8][j];
#pragma unroll
      for (int c = 0; c < HEAD / 32; ++c) {
        const Four values = read(v.bytes, warp_key(threadIdx.x) + j, threadIdx.x % 8 * 4 + 32 * c);
        UNROLL_EVERYWHERE
        for (int n = 0; n < 4 * OWN_ROWS; ++n)
          sums[n / 4][c][n % 4] = mad(weights[n / 4], values[n % 4], sums[n / 4][c][n % 4]);
      }
    }
  }

  INLINE float total(int i) const {
    float x = totals[i];
#pragma unroll
    for (int bit = 1; bit < ROW_LANES; bit *= 2) x += __shfl_xor_sync(~0u, x, bit);
    return x;
  }

  INLINE void write(Board& board) const {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
      for (int c = 0; c < HEAD / 32; ++c) {
        const u32 offset = Board::at(threadIdx.x / 32 * 16 + row(i), threadIdx.x % 8 * 4 + 32 * c);
        store(board.place(offset), sums[i][c]);
      }
    }
  }
};

// A team reads one pack of queries or weights together. These are its other accesses.
static_assert(conflict_free<16>([](u32 t) { return Lines::at(t % 8, 0); }), "keys");
static_assert(conflict_free<16>([](u32 t) { return Lines::at(1, t % 8 * 16); }), "values");
static_assert(conflict_free<16>([](u32 t) { return (t / 8 * WARP_KEYS + t % 8) * 16; }), "weights");
static_assert(conflict_free<16>([](u32 t) { return Board::at(t / 8, t % 8 * 4); }), "sums");

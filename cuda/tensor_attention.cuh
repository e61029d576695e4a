// The tensor-core engine of attention.cu, for float16 and bfloat16 from sm_80. The first product
// leaves its sums in the very lanes that the second wants its weights from.
#pragma once

constexpr int OWN_ROWS = 2, OWN_KEYS = WARP_KEYS / 4, ROW_LANES = 4;
using Scores = float[OWN_ROWS][OWN_KEYS];
struct Relay {};

struct Warp {
  Pack<u32, 4> queries[HEAD / 16], weights[WARP_KEYS / 16];
  float sums[HEAD / 8][4] = {}, totals[4] = {};

  INLINE static int row(int i) { return threadIdx.x % 32 / 4 + 8 * i; }
  INLINE static int key(int j) { return threadIdx.x % 4 * 2 + j / 2 * 8 + j % 2; }
  INLINE static float exp(float x) { return rough_exp(x); }

  // 16 lines by 16 columns are four matrices, taken with the lines changing first or last.
  template <bool LINES_FIRST> INLINE static constexpr u32 source(u32 thread, u32 first) {
    const u32 low = thread / 8 % 2, high = thread / 16 % 2;
    return Lines::at(first + (LINES_FIRST ? low : high) * 8 + thread % 8,
                     (LINES_FIRST ? high : low) * 16);
  }

  template <bool LINES_FIRST, bool TRANSPOSED>
  INLINE static Pack<u32, 4> fragment(const u8* tile, u32 first, int down, int across) {
    static_assert(conflict_free<16>([](u32 thread) { return source<LINES_FIRST>(thread, 0); }));
    Pack<u32, 4> words;
    const u32 start = source<LINES_FIRST>(threadIdx.x, first);
    load_matrices<TRANSPOSED>(words.items, tile + Lines::moved(start, 16 * down, 32 * across));
    return words;
  }

  INLINE static u32 pair(float low, float high) {
    return convert<Value>(low).bits | u32(convert<Value>(high).bits) << 16;
  }

  INLINE explicit Warp(const Tile<TILE_ROWS>& q) {
#pragma unroll
    for (int d = 0; d < HEAD / 16; ++d)
      queries[d] = fragment<true, false>(q.bytes, warp_row(threadIdx.x), 0, d);
  }

  INLINE void score(const Tile<TILE_KEYS>& k, Scores& scores) const {
    float found[WARP_KEYS / 8][4] = {};
#pragma unroll
    for (int d = 0; d < HEAD / 16; ++d) {
#pragma unroll
      for (int j = 0; j < WARP_KEYS / 16; ++j) {
        const auto keys = fragment<false, false>(k.bytes, warp_key(threadIdx.x), j, d);
        multiply_fragments<Value>(found[2 * j], queries[d].items, keys[0], keys[1]);
        multiply_fragments<Value>(found[2 * j + 1], queries[d].items, keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j) {
      scores[0][j] = found[j / 2][j % 2];
      scores[1][j] = found[j / 2][2 + j % 2];
    }
  }

  INLINE void shrink(int i, float factor) {
    totals[2 * i] *= factor;
#pragma unroll
    for (int c = 0; c < HEAD / 4; ++c) sums[c / 2][2 * i + c % 2] *= factor;
  }

  INLINE void take(const Scores& scores, Relay&) {
#pragma unroll
    for (int j = 0; j < OWN_KEYS; j += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[j / 4][j % 4 + i] = pair(scores[i][j], scores[i][j + 1]);
    }
  }

  // A column of ones adds up the weights as they were rounded, so a result stays among its values.
  INLINE void add_values(const Tile<TILE_KEYS>& v, const Relay&) {
    constexpr u32 ONES = is_same<Value, half> ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 16; ++j) {
      multiply_fragments<Value>(totals, weights[j].items, ONES, ONES);
#pragma unroll
      for (int c = 0; c < HEAD / 16; ++c) {
        const auto values = fragment<true, true>(v.bytes, warp_key(threadIdx.x), j, c);
        multiply_fragments<Value>(sums[2 * c], weights[j].items, values[0], values[1]);
        multiply_fragments<Value>(sums[2 * c + 1], weights[j].items, values[2], values[3]);
      }
    }
  }

  INLINE float total(int i) const { return totals[2 * i]; }

  INLINE static constexpr u32 target(u32 thread, u32 rows, u32 columns) {
    return Board::at(thread / 32 * 16 + thread % 32 / 4 + rows, thread % 4 * 2 + columns);
  }

  INLINE void write(Board& board) const {
#pragma unroll
    for (int c = 0; c < HEAD / 8; ++c) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store(board.place(target(threadIdx.x, 8 * i, 8 * c)),
              Pack<float, 2>{sums[c][2 * i], sums[c][2 * i + 1]});
    }
  }
};
static_assert(conflict_free<8>([](u32 thread) { return Warp::target(thread, 0, 0); }));

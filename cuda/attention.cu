// softmax(scale * q k' + mask) v, with the scores only in registers.
//
// A block takes some rows of one head, and walks along the keys. Each row keeps its largest score
// so far, and its sums are scaled down when that rises. The four warps have 16 rows each, or they
// share 16 rows and divide the keys, which makes more blocks of a small problem.
//
// Scaling down can take an earlier weight below the floor, as after padding on the left. The block
// then walks again, knowing the largest scores. The floor must be low enough that its weight is 0
// in float16, and is lost in a float32 sum with 1.
//
// ENGINE               "tensor_attention.cuh" or "mad_attention.cuh"
// Value, Mask, Result  the types of q, k and v; of the mask; and of the result
// Stored               that of q, k and v in shared memory
// HEAD                 a multiple of 32 that neither the depth nor the width exceeds
// KEY_WARPS            the warps that divide the keys: 1 or 4
// WARP_KEYS            the keys of a warp in one step
// MASKED               whether there is a mask
// PACKED               whether the rows of q, k, v and the result are whole, aligned packs
// ASYNC                whether `copy_async` can move those packs
// SHARED_BYTES         the shared memory that the host launches with
#include "complaint.cuh"
#include "functions.cuh"
#include "index.cuh"
#include "swizzle.cuh"

struct Args {
  const Value* q;
  const Value* k;
  const Value* v;
  const Mask* mask;
  Result* out;
  Complaint* complaint;
  int what;
  float scale, floor;
  int rows, keys, depth, width;
  Divisor row_tiles, heads;
  int q_stride, k_stride, v_stride, out_stride, mask_strides[2];  // within a head
  i64 q_heads[2], k_heads[2], v_heads[2], out_heads[2], mask_heads[2];  // by batch and by head
};

constexpr int WARPS = THREADS / 32, TILE_ROWS = WARPS / KEY_WARPS * 16;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
constexpr int COLUMNS = HEAD == 96 ? 128 : HEAD;  // a swizzle needs a power of two

INLINE constexpr u32 warp_row(u32 thread) { return thread / 32 / KEY_WARPS * 16; }
INLINE constexpr u32 warp_key(u32 thread) { return thread / 32 % KEY_WARPS * WARP_KEYS; }

// Rows of q, k or v in shared memory, with zeros beyond the ends of the array.
using Lines = Swizzled<COLUMNS * sizeof(Stored), 16>;
template <int ROWS> struct alignas(128) Tile {
  static constexpr int PACK = 16 / sizeof(Stored), ACROSS = COLUMNS / PACK, JUMP = THREADS / ACROSS;
  u8 bytes[ROWS * COLUMNS * sizeof(Stored)];

  INLINE static constexpr u32 target(u32 thread, u32 rows) {
    return Lines::at(thread / ACROSS + rows, thread % ACROSS * 16);
  }

  INLINE void fill(const Value* data, int stride, int first, int end, int length) {
    static_assert(conflict_free<16>([](u32 thread) { return target(thread, 0); }));
    static_assert(conflict_free<16>([](u32 thread) { return target(thread, JUMP); }));
    const int column = threadIdx.x % ACROSS * PACK;
    if (column >= HEAD || threadIdx.x / ACROSS >= ROWS) return;
#pragma unroll(ASYNC ? 16 : PACKED ? 4 : 1)
    for (int rows = 0; rows < ROWS; rows += JUMP) {
      const int row = first + threadIdx.x / ACROSS + rows;
      const bool present = (row < end) & (column < length);
      const Value* from = data + (present ? row * stride + column : 0);
      Stored* to = aligned_cast<Stored>(bytes + target(threadIdx.x, rows));
      if constexpr (ASYNC) {
        copy_async<16>(to, from, present);
      } else {
        auto pack = splat<PACK>(Value{});
        if constexpr (PACKED) {
          if (present) pack = load<PACK>(from);
        } else {
#pragma unroll
          for (int i = 0; i < PACK; ++i)
            if (present && column + i < length) pack[i] = from[i];
        }
        store(to, convert_all<Stored>(pack));
      }
    }
  }
};

// What each warp has found for its 16 rows.
struct alignas(128) Board {
  u8 sums[WARPS * 16 * COLUMNS * 4];
  float totals[WARPS * 16];

  INLINE static constexpr u32 at(u32 row, u32 column) {
    return Swizzled<COLUMNS * 4, 32>::at(row, column * 4);
  }
  INLINE float* place(u32 offset) { return aligned_cast<float>(sums + offset); }
};

// An engine is a `Warp`, whose threads each have the scores of OWN_ROWS rows and OWN_KEYS keys.
// ROW_LANES neighbouring lanes share a row. It may pass the weights through a `Relay`.
#include ENGINE

struct Scratch {
  union {
    struct {
      Tile<TILE_ROWS> q;
      Tile<TILE_KEYS> k, v;
      Relay relay;
    } tiles;
    Board board;
  };
  float tops[WARPS][16];
  int votes[WARPS];
};
static_assert(sizeof(Scratch) == SHARED_BYTES, "the host must launch with this much");

// Of a thread's rows, so far.
struct Extremes {
  float tops[OWN_ROWS], bottoms[OWN_ROWS];
  bool sunk;  // whether a weight has been scaled below the floor
};

INLINE void commit() {
  if constexpr (ASYNC) commit_copies();
}

template <int PENDING> INLINE void await_tiles() {
  if constexpr (ASYNC) await_copies<PENDING>();
  __syncthreads();
}

// Rows and keys past the end read the last one's.
INLINE void read_mask(const Args& a, const Mask* mask, int first_row, int first_key, Scores& to) {
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    const Mask* row = mask + lesser(first_row + Warp::row(i), a.rows - 1) * a.mask_strides[0];
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j)
      to[i][j] = widen(row[lesser(first_key + Warp::key(j), a.keys - 1) * a.mask_strides[1]]);
  }
}

// Turns products into scores, and raises `tops` to the largest that any thread has of each row.
// NaN is passed over here, and spreads through the sums.
INLINE void rank(const Args& a, int first_key, const Scores& mask, Scores& scores,
                 float (&tops)[OWN_ROWS], Scratch& scratch) {
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j) {
      float score = scores[i][j] * a.scale;
      if constexpr (MASKED) score += mask[i][j];
      // Keys past the end get the floor's weight, and their values are zero.
      scores[i][j] = first_key + Warp::key(j) < a.keys ? score : lowest<float>();
      tops[i] = ::fmax(tops[i], scores[i][j]);
    }
#pragma unroll
    for (int bit = 1; bit < ROW_LANES; bit *= 2)
      tops[i] = ::fmax(tops[i], __shfl_xor_sync(~0u, tops[i], bit));
    if (KEY_WARPS > 1 && threadIdx.x % ROW_LANES == 0)
      scratch.tops[threadIdx.x / 32][Warp::row(i)] = tops[i];
  }
  if constexpr (KEY_WARPS > 1) {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < OWN_ROWS * WARPS; ++n)
      tops[n / WARPS] = ::fmax(tops[n / WARPS], scratch.tops[n % WARPS][Warp::row(n / WARPS)]);
  }
}

// Turns scores into weights, and scales the earlier sums to match.
INLINE void weigh(const Args& a, Scores& scores, const float (&tops)[OWN_ROWS], Extremes& seen,
                  Warp& warp) {
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    // While all scores are minus infinity they must not make NaN: a later one may be finite.
    const float top = tops[i] == lowest<float>() ? 0 : tops[i];
    const auto weight = [&](float score) { return Warp::exp(fn::maximum(score - top, a.floor)); };
    warp.shrink(i, weight(seen.tops[i]));
    seen.sunk |= (tops[i] > seen.tops[i]) & (seen.bottoms[i] - top < a.floor);
    seen.tops[i] = tops[i];
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j) {
      seen.bottoms[i] = ::fmin(seen.bottoms[i], scores[i][j]);
      scores[i][j] = weight(scores[i][j]);
    }
  }
}

INLINE bool any_in_block(int vote, Scratch& scratch) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) vote |= __shfl_xor_sync(~0u, vote, bit);
  if (threadIdx.x % 32 == 0) scratch.votes[threadIdx.x / 32] = vote;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < WARPS; ++i) vote |= scratch.votes[i];
  return vote != 0;
}

// The arrays of one head, and the block's first row there.
struct Head {
  const Value *q, *k, *v;
  const Mask* mask;
  Result* out;
  int first_row;

  INLINE explicit Head(const Args& a) {
    Index batch = blockIdx.x;
    first_row = a.row_tiles.peel(batch) * TILE_ROWS;
    const Index head = a.heads.peel(batch);
    const auto start = [&](const i64* strides) { return batch * strides[0] + head * strides[1]; };
    q = a.q + start(a.q_heads), k = a.k + start(a.k_heads), v = a.v + start(a.v_heads);
    mask = a.mask + start(a.mask_heads), out = a.out + start(a.out_heads);
  }
};

// Whether it has left the sums on the board. If not, a second walk will.
INLINE bool walk(const Args& a, const Head& head, Extremes& seen, Scratch& scratch) {
  auto& tiles = scratch.tiles;
  tiles.q.fill(head.q, a.q_stride, head.first_row, a.rows, a.depth);
  tiles.k.fill(head.k, a.k_stride, 0, a.keys, a.depth);
  commit();
  tiles.v.fill(head.v, a.v_stride, 0, a.keys, a.width);
  commit();
  await_tiles<1>();

  Warp warp(tiles.q);
  seen.sunk = false;
  // The values arrive while the keys are in use, and the next keys while the values are.
#pragma unroll 1
  for (int next = TILE_KEYS;; next += TILE_KEYS) {
    const int first_key = next - TILE_KEYS + warp_key(threadIdx.x);
    Scores mask, scores = {};
    if constexpr (MASKED)
      read_mask(a, head.mask, head.first_row + warp_row(threadIdx.x), first_key, mask);
    warp.score(tiles.k, scores);
    Extremes now = seen;
    rank(a, first_key, mask, scores, now.tops, scratch);
    weigh(a, scores, now.tops, seen, warp);
    warp.take(scores, tiles.relay);
    await_tiles<0>();
    if (next < a.keys) tiles.k.fill(head.k, a.k_stride, next, a.keys, a.depth);
    commit();
    warp.add_values(tiles.v, tiles.relay);
    await_tiles<0>();
    if (next >= a.keys) break;
    tiles.v.fill(head.v, a.v_stride, next, a.keys, a.width);
    commit();
  }
  if (!is_same<Stored, half> && any_in_block(seen.sunk, scratch)) return false;

  warp.write(scratch.board);
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    // A row that is all minus infinity becomes NaN here, as in the formula.
    const float total = warp.total(i) + (seen.tops[i] - seen.tops[i]);
    if (threadIdx.x % ROW_LANES == 0)
      scratch.board.totals[threadIdx.x / 32 * 16 + Warp::row(i)] = total;
  }
  __syncthreads();
  return true;
}

// Adds the warps' parts in a fixed order, and stores whole rows.
INLINE void finish(const Args& a, Board& board, Result* out, int first_row) {
  constexpr int ACROSS = COLUMNS / 4;
  static_assert(KEY_WARPS == 1 || KEY_WARPS == WARPS, "a row's parts must lie 16 apart");
  static_assert(conflict_free<16>([](u32 t) { return Board::at(t / ACROSS, t % ACROSS * 4); }));
  const int column = threadIdx.x % ACROSS * 4, rows = lesser(TILE_ROWS, a.rows - first_row);
  if (column >= a.width) return;
  for (int row = threadIdx.x / ACROSS; row < rows; row += THREADS / ACROSS) {
    float total = 0;
    auto sums = splat<4>(0.0f);
#pragma unroll
    for (int part = 0; part < KEY_WARPS; ++part) {
      const auto own = load<4>(board.place(Board::at(row + 16 * part, column)));
      total += board.totals[row + 16 * part];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += own[i];
    }
    const float inverse = 1 / total;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] *= inverse;
    const auto results = narrowed<Result>(a, sums);
    Result* to = out + ((first_row + row) * a.out_stride + column);
    if constexpr (PACKED) {
      store(to, results);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (column + i < a.width) to[i] = results[i];
    }
  }
}

KERNEL __launch_bounds__(THREADS, 2) NAME(const Args a) {
  await_earlier_kernels();
  DYNAMIC_SHARED(Scratch, scratch);
  const Head head(a);
  Extremes seen;
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i)
    seen.tops[i] = lowest<float>(), seen.bottoms[i] = highest<float>();
  while (!walk(a, head, seen, scratch)) continue;
  finish(a, scratch.board, head.out, head.first_row);
}

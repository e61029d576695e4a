// Work on the channels of dense arrays of [outer, channels, inner], with two sums for each.
//
// A block takes a tile of channels over one chunk of the positions. One launch leaves each chunk's
// sums in `partials`. In the next, every block adds up those of its tile, always in the same order.
// The kernel's Args end in the fields from `channels` to `packs`; see batch_norm.cu.
//
// Value   the elements' type
// PLANES  whether `inner` exceeds 1, so that a tile is one channel
// WIDTH   elements per access: along `inner` for planes, else along the channels
#pragma once
#include "functions.cuh"
#include "index.cuh"

using Floats = Pack<float, WIDTH>;

constexpr int OWNED = PLANES ? 1 : WIDTH;  // channels per thread
constexpr int WARPS = THREADS / 32, WIDEST_TILE = 64, BATCH = 4;

struct alignas(16) Sums {
  double first, second;

  INLINE void operator+=(const Sums& other) { first += other.first, second += other.second; }
};

struct Board {
  Sums sums[WARPS * WIDEST_TILE];
};

// Which of a thread's channels element `i` of an access belongs to.
INLINE int owner(int i) { return PLANES ? 0 : i; }

template <class Arguments> struct Seat {
  const Arguments& a;
  int lanes, tile, slot;  // threads and channels across the tile; this thread's first in it
  Index chunk, corner;    // the tile's first channel

  INLINE explicit Seat(const Arguments& a) : a(a) {
    lanes = 1 << a.lane_bits;
    tile = lanes * OWNED;
    slot = (threadIdx.x & (lanes - 1)) * OWNED;
    chunk = blockIdx.x;
    corner = a.tiles.peel(chunk) * tile;
  }

  INLINE Index channel() const { return corner + slot; }
  INLINE bool active() const { return channel() < a.channels; }

  // The first threads of a block also keep the accounts of one channel each.
  INLINE Index account() const { return corner + Index(threadIdx.x); }
  INLINE bool keeps_account() const { return int(threadIdx.x) < tile && account() < a.channels; }

  INLINE Index offset(Index position, Index channel) const {
    if constexpr (!PLANES) return position * a.channels + channel;
    const Index pack = a.packs.peel(position);
    return ((position * a.channels + channel) * a.packs.value + pack) * WIDTH;
  }

  // A position of this thread, if it has any.
  INLINE Index nearby() const {
    return lesser(chunk * a.span + Index(threadIdx.x >> a.lane_bits), a.positions - 1);
  }

  // Calls `visit(fetch(offset, position), offset)` for this thread's positions. Going BACKWARDS
  // starts with what the launch before has left in the cache.
  template <bool BACKWARDS, class Fetch, class Visit>
  INLINE void walk(Fetch fetch, Visit visit) const {
    if (!active()) return;
    const Index begin = chunk * a.span, count = lesser(a.span, a.positions - begin);
    const int members = THREADS >> a.lane_bits;
    for (Index done = threadIdx.x >> a.lane_bits; done < count; done += BATCH * members) {
      decltype(fetch(done, done)) items[BATCH];
      Index offsets[BATCH];
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        const Index step = lesser(done + k * members, count - 1);
        const Index position = begin + (BACKWARDS ? count - 1 - step : step);
        offsets[k] = offset(position, channel());
        items[k] = fetch(offsets[k], position);
      }
#pragma unroll
      for (int k = 0; k < BATCH; ++k)
        if (done + k * members < count) visit(items[k], offsets[k]);
    }
  }

  // Adds up the threads' sums, and stores them for this chunk.
  INLINE void publish(Sums (&own)[OWNED], Board& board) const {
    for (int bit = lanes; bit < 32; bit *= 2) {
#pragma unroll
      for (int i = 0; i < OWNED; ++i) {
        own[i].first += __shfl_xor_sync(~0u, own[i].first, bit);
        own[i].second += __shfl_xor_sync(~0u, own[i].second, bit);
      }
    }
    if (int(threadIdx.x % 32) < lanes) {
#pragma unroll
      for (int i = 0; i < OWNED; ++i) board.sums[threadIdx.x / 32 * tile + slot + i] = own[i];
    }
    __syncthreads();
    if (keeps_account()) a.partials[chunk * a.channels + account()] = column(board, WARPS);
  }

  // The sums over all chunks, for the threads that keep an account.
  INLINE Sums totals(Board& board) const {
    const Index own = corner + Index(threadIdx.x & (tile - 1));
    const int parts = THREADS / tile;
    Sums sums{};
    if (own < a.channels) {
#pragma unroll 4
      for (int other = threadIdx.x / tile; other < a.chunks; other += parts)
        sums += a.partials[Index(other) * a.channels + own];
    }
    board.sums[threadIdx.x] = sums;
    __syncthreads();
    return keeps_account() ? column(board, lesser(parts, a.chunks)) : sums;
  }

  INLINE Sums column(const Board& board, int rows) const {
    Sums sums{};
    for (int row = 0; row < rows; ++row) sums += board.sums[row * tile + threadIdx.x];
    return sums;
  }
};

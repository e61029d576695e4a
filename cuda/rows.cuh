// Work on the rows of dense arrays, each served by a team of threads. The kernel's Args have
// `rows`, `length` and `team_bits`.
//
// Value  the elements' type
// WIDTH  elements per access
// LONG   whether rows are too long for their teams' registers, and are read again from the cache
#pragma once
#include "functions.cuh"
#include "index.cuh"

using Floats = Pack<float, WIDTH>;

// The accesses that a thread has in flight.
constexpr int BATCH = LONG && WIDTH == 1 ? 8 : 16 / WIDTH;

// The blocks that a processor must have room for. Left to itself, the compiler spills to fit more.
constexpr int RESIDENT = LONG ? 1 : WIDTH == 1 ? 2 : 3;

struct Board {
  float of_warp[THREADS / 32];
};

struct Team {
  int size, member;
  Index row, start, length;  // past the last row, the length is 0
  Index last;                // the column of a row's last access
  Board& board;

  template <class Arguments> INLINE Team(const Arguments& a, Board& board) : board(board) {
    size = 1 << a.team_bits;
    member = threadIdx.x & (size - 1);
    row = Index(blockIdx.x) * (THREADS >> a.team_bits) + Index(threadIdx.x >> a.team_bits);
    length = row < a.rows ? a.length : 0;
    start = row * length;
    last = a.length - WIDTH;
  }

  INLINE bool leads() const { return member == 0 && length > 0; }

  // Gives every member the same bits. All threads of the block must call it.
  template <class Join> INLINE float all(float x, Join join) const {
    for (int bit = lesser(size, 32) / 2; bit > 0; bit /= 2)
      x = join(x, __shfl_xor_sync(~0u, x, bit));
    if (size <= 32) return x;
    const int first_warp = (threadIdx.x - member) / 32;
    if (member % 32 == 0) board.of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = board.of_warp[first_warp];
    for (int warp = 1; warp < size / 32; ++warp) x = join(x, board.of_warp[first_warp + warp]);
    __syncthreads();
    return x;
  }
};

// A thread's share of a row. `fetch(column)` reads an Item: WIDTH elements of one or more arrays.
template <class Fetch> struct Share {
  const Team& team;
  Fetch fetch;
  using Item = decltype(fetch(Index()));
  Item items[BATCH];

  INLINE Share(const Team& team, Fetch fetch) : team(team), fetch(fetch) {
    if constexpr (!LONG) read(0);
  }

  INLINE Index column(Index first, int k) const {
    return first + (k * team.size + team.member) * WIDTH;
  }

  // Past the end it reads the last columns again, since a branch would hold up the next load.
  INLINE void read(Index first) {
#pragma unroll
    for (int k = 0; k < BATCH; ++k) items[k] = fetch(lesser(column(first, k), team.last));
  }

  template <class Visit> INLINE void each(Visit visit) {
    Index first = 0;
    do {
      if constexpr (LONG) read(first);
#pragma unroll
      for (int k = 0; k < BATCH; ++k)
        if (column(first, k) < team.length) visit(items[k], column(first, k));
      first += BATCH * WIDTH * team.size;
    } while (LONG && first < team.length);
  }

  // Joins `term(item, i)` over the whole row.
  template <class Term, class Join> INLINE float joined(float start, Term term, Join join) {
    Floats totals = splat<WIDTH>(start);
    each([&](const Item& item, Index) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) totals[i] = join(totals[i], term(item, i));
    });
#pragma unroll
    for (int i = 1; i < WIDTH; ++i) totals[0] = join(totals[0], totals[i]);
    return team.all(totals[0], join);
  }

  template <class Term> INLINE float sum(Term term) {
    return joined(0.f, term, [](float a, float b) { return a + b; });
  }

  // Passes over NaN, which then spreads through a sum.
  template <class Term> INLINE float largest(Term term) {
    return joined(lowest<float>(), term, [](float a, float b) { return b > a ? b : a; });
  }

  // Stores `result(item, column, i)` in the same row of `out`.
  template <class Result> INLINE void write(Value* out, Result result) {
    each([&](const Item& item, Index column) {
      Pack<Value, WIDTH> values;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values[i] = convert<Value>(result(item, column, i));
      store(out + (team.start + column), values);
    });
  }
};

template <class Fetch> INLINE Share<Fetch> share_of(const Team& team, Fetch fetch) {
  return Share<Fetch>(team, fetch);
}

// The Item of a kernel that reads two arrays.
struct Both {
  Floats x, y;
};

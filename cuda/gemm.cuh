// The multiply-add engine for product.cuh, on every GPU and for every float type.
//
// OWN_M, OWN_N              the sums of a thread, in multiples of 4
// A_ALONG_K, B_ALONG_K      whether neighbouring threads load along the depth or across lines
// A_WIDTH, B_WIDTH          elements per load in that direction: 4 or 1
// OUT_WIDTH                 elements per store: 4 or 1
#pragma once
#include "product.cuh"

// A tile in shared memory, depth by depth. Every fourth depth starts some banks later, so that
// threads which loaded along the depth can store without conflicts.
template <int LINES> struct alignas(16) Tile {
  static constexpr int SKEW = 128 / TILE_K;
  Number items[TILE_K * LINES + TILE_K / 4 * SKEW];

  INLINE Number* at(int k, int line) { return items + (k * LINES + k / 4 * SKEW + line); }
};

// Carries a thread's share of one tile from global memory, through registers, to shared memory.
template <int LINES, bool ALONG_K, int WIDTH> struct Loader {
  static constexpr int ACROSS = (ALONG_K ? TILE_K : LINES) / WIDTH;
  static constexpr int JUMP = THREADS / ACROSS;
  static constexpr int STEPS = (ALONG_K ? LINES : TILE_K) / JUMP;
  static_assert(STEPS * THREADS * WIDTH == LINES * TILE_K, "threads must share a tile evenly");

  Spot lines[ALONG_K ? STEPS : 1];
  Pack<Value, WIDTH> held[STEPS];

  INLINE static int own_line(int step) {
    return ALONG_K ? threadIdx.x / ACROSS + step * JUMP : threadIdx.x % ACROSS * WIDTH;
  }
  INLINE static int own_depth(int step) {
    return ALONG_K ? threadIdx.x % ACROSS * WIDTH : threadIdx.x / ACROSS + step * JUMP;
  }

  // Lines past the end repeat the last one: their sums are never stored.
  template <class Operand> INLINE Loader(const Operand& operand, int first, int count) {
#pragma unroll
    for (int step = 0; step < (ALONG_K ? STEPS : 1); ++step)
      lines[step] = operand.line(lesser(first + own_line(step), count - (ALONG_K ? 1 : WIDTH)));
  }

  template <class Operand> INLINE void fetch(const Operand& operand, int first, int end) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int k = first + own_depth(step);
      const Spot line = lines[ALONG_K ? step : 0], depth = operand.depth(k);
      held[step] = splat<WIDTH>(Value{});
      if ((k < end) & operand.holds(line, depth))
        held[step] = load<WIDTH>(operand.data + (line.offset + depth.offset));
    }
  }

  INLINE void deposit(Tile<LINES>& tile) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      Number* target = tile.at(own_depth(step), own_line(step));
      if constexpr (ALONG_K) {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) target[i * LINES] = widen(held[step][i]);
      } else {
        store(target, convert_all<Number>(held[step]));
      }
    }
  }
};

struct Stages {
  Tile<TILE_M> a[2];
  Tile<TILE_N> b[2];
};

// A thread's sums: blocks of 4 x 4, spread over the tile. A warp is 4 threads down and 8 across.
struct Sums {
  static constexpr int DOWN = TILE_M / OWN_M, ACROSS = TILE_N / OWN_N;
  static_assert(DOWN * ACROSS == THREADS && DOWN % 4 == 0 && ACROSS % 8 == 0, "warps must fit");

  Number items[OWN_M][OWN_N] = {};

  INLINE static int row(int i) {
    const int thread = threadIdx.x / 32 / (ACROSS / 8) * 4 + threadIdx.x % 32 / 8;
    return (i / 4 * DOWN + thread) * 4 + i % 4;
  }
  INLINE static int column(int j) {
    const int thread = threadIdx.x / 32 % (ACROSS / 8) * 8 + threadIdx.x % 8;
    return (j / 4 * ACROSS + thread) * 4 + j % 4;
  }

  INLINE void add_products(Tile<TILE_M>& a, Tile<TILE_N>& b) {
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
      Pack<Number, 4> left[OWN_M / 4], right[OWN_N / 4];
#pragma unroll
      for (int i = 0; i < OWN_M / 4; ++i) left[i] = load<4>(a.at(k, row(4 * i)));
#pragma unroll
      for (int j = 0; j < OWN_N / 4; ++j) right[j] = load<4>(b.at(k, column(4 * j)));
      UNROLL_EVERYWHERE
      for (int i = 0; i < OWN_M; ++i) {
        UNROLL_EVERYWHERE
        for (int j = 0; j < OWN_N; ++j)
          items[i][j] = mad(left[i / 4][i % 4], right[j / 4][j % 4], items[i][j]);
      }
    }
  }

  // Calls `visit(pack, column, offset in out)` for each pack of sums inside the result.
  template <class Problem, class Visit>
  INLINE void each(const Problem& problem, int top, int left, int columns, Visit visit) {
#pragma unroll
    for (int i = 0; i < OWN_M; ++i) {
      if (top + row(i) >= problem.m) continue;
      const Index start = problem.row(top + row(i));
#pragma unroll
      for (int j = 0; j < OWN_N; j += OUT_WIDTH) {
        const int n = left + column(j);
        if (n >= columns) continue;
        Pack<Number, OUT_WIDTH> pack;
#pragma unroll
        for (int lane = 0; lane < OUT_WIDTH; ++lane) pack[lane] = items[i][j + lane];
        visit(pack, n, start + n);
#pragma unroll
        for (int lane = 0; lane < OUT_WIDTH; ++lane) items[i][j + lane] = pack[lane];
      }
    }
  }

  // Each warp tallies its own rows, once they have their bias.
  template <class Problem, class Arguments>
  INLINE void tally(const Arguments& args, const Problem& problem, int top, int left) const {
    const int set = top / TILE_M * (DOWN / 4) + threadIdx.x / 32 / (ACROSS / 8);
#pragma unroll
    for (int j = 0; j < OWN_N; ++j) {
      Tally own{__shfl_sync(~0u, as_stored(items[0][j]), threadIdx.x % 8)};
#pragma unroll
      for (int i = 0; i < OWN_M; ++i)
        if (top + row(i) < problem.m) own.add(as_stored(items[i][j]));
      own.join(8);
      own.join(16);
      if (threadIdx.x % 32 < 8) store_tally(args, problem, set, left + column(j), own);
    }
  }
};

template <class Problem, class Arguments> INLINE void multiply(const Arguments& args) {
  SHARED(Stages, stages);
  Index batch = blockIdx.x;
  const int left = args.column_tiles.peel(batch) * TILE_N;
  const int top = args.row_tiles.peel(batch) * TILE_M;
  const int split = args.splits.peel(batch);
  const Problem problem(args, batch);
  if (top >= problem.m) return;

  const int begin = split * args.split_depth, end = lesser(begin + args.split_depth, problem.k);
  Loader<TILE_M, A_ALONG_K, A_WIDTH> a(problem.a, top, problem.m);
  Loader<TILE_N, B_ALONG_K, B_WIDTH> b(problem.b, left, args.n);
  a.fetch(problem.a, begin, end);
  b.fetch(problem.b, begin, end);

  // One barrier per step is enough: a stage is overwritten two steps after it was read.
  Sums sums;
  for (int k = begin, stage = 0; k < end; k += TILE_K, stage ^= 1) {
    a.deposit(stages.a[stage]);
    b.deposit(stages.b[stage]);
    __syncthreads();
    if (k + TILE_K < end) {
      a.fetch(problem.a, k + TILE_K, end);
      b.fetch(problem.b, k + TILE_K, end);
    }
    sums.add_products(stages.a[stage], stages.b[stage]);
  }

  store_sums(args, problem, split,
             [&](auto visit) { sums.each(problem, top, left, args.n, visit); });
  if constexpr (TALLIED) sums.tally(args, problem, top, left);
}

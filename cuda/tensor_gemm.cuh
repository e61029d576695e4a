// The tensor-core engine for product.cuh, from sm_80. Sums are float32; float32 factors are
// rounded to TF32.
//
// Tiles stream from global to shared memory through a ring of stages, several steps ahead of their
// use. Each warp multiplies fragments of them, loading the next while it multiplies the present.
// The sums then pass through the same shared memory, to leave in whole rows.
//
// WARP_M, WARP_N          the sums of a warp, in multiples of 16
// STAGES                  the length of the ring
// A_ALONG_K, B_ALONG_K    whether an operand is contiguous along the depth or across lines
// WIDTH                   elements per copy in that direction: 16 bytes at most
// OUT_WIDTH               elements per store
// SHARED_BYTES            the shared memory that the host launches with
#pragma once
#include "product.cuh"
#include "swizzle.cuh"

constexpr int SIZE = sizeof(Value);
constexpr int SLICE_K = 32 / SIZE, SLICES = TILE_K / SLICE_K;  // an instruction takes one slice
constexpr int WARPS_ACROSS = TILE_N / WARP_N;
static_assert(TILE_M / WARP_M * WARPS_ACROSS * 32 == THREADS, "warps must cover the tile");
static_assert(SLICES % 2 == 0 && STAGES >= 3, "the pipeline needs room");

INLINE constexpr u32 warp_top(u32 thread) { return thread / 32 / WARPS_ACROSS * WARP_M; }
INLINE constexpr u32 warp_left(u32 thread) { return thread / 32 % WARPS_ACROSS * WARP_N; }

// One operand's tile in a stage. Its rows are lines if ALONG_K, and depths otherwise.
template <int LINES, bool ALONG_K, bool IS_A> struct Panel {
  static constexpr int ROWS = ALONG_K ? LINES : TILE_K, COLUMNS = ALONG_K ? TILE_K : LINES;
  static constexpr int BYTES = LINES * TILE_K * SIZE;
  // `load_matrices` can transpose only 16-bit elements, so TF32 is then read word by word.
  static constexpr bool BY_WORDS = !ALONG_K && SIZE == 4;
  using Layout = Swizzled<COLUMNS * SIZE, BY_WORDS ? 32 : 16>;

  // Copying: a thread takes WIDTH columns of every JUMP-th row.
  static constexpr int ACROSS = COLUMNS / WIDTH, JUMP = THREADS / ACROSS, STEPS = ROWS / JUMP;
  static_assert(STEPS * THREADS * WIDTH == ROWS * COLUMNS, "threads must share a tile evenly");

  INLINE static constexpr u32 own_row(u32 thread) { return thread / ACROSS; }
  INLINE static constexpr u32 own_column(u32 thread) { return thread % ACROSS * WIDTH; }
  INLINE static constexpr u32 target(u32 thread, u32 step) {
    const u32 rest = step * JUMP % 8;
    return Layout::moved(Layout::at(own_row(thread) + rest, own_column(thread) * SIZE),
                         step * JUMP - rest, 0);
  }

  // Reading: 16 lines of a slice are four matrices of 8 lines by 16 bytes. A wants them with the
  // lines changing first, and B with the depths.
  INLINE static constexpr u32 matrix_line(u32 matrix) {
    return (IS_A ? matrix % 2 : matrix / 2) * 8;
  }
  INLINE static constexpr u32 matrix_depth(u32 matrix) {
    return (IS_A ? matrix / 2 : matrix % 2) * SLICE_K / 2;
  }
  INLINE static constexpr u32 source(u32 thread) {
    const u32 lane = thread % 32, first = IS_A ? warp_top(thread) : warp_left(thread);
    if (BY_WORDS) return Layout::at(lane % 4, (first + lane / 4) * SIZE);
    const u32 line = first + matrix_line(lane / 8), depth = matrix_depth(lane / 8);
    return ALONG_K ? Layout::at(line + lane % 8, depth * SIZE)
                   : Layout::at(depth + lane % 8, line * SIZE);
  }

  INLINE static Pack<u32, 4> fragment(const u8* panel, u32 line, u32 depth) {
    const u32 start = source(threadIdx.x);
    Pack<u32, 4> words;
    if constexpr (BY_WORDS) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 offset =
            Layout::moved(start, depth + matrix_depth(i), (line + matrix_line(i)) * SIZE);
        words[i] = *aligned_cast<const u32>(panel + offset);
      }
    } else {
      const u32 offset = ALONG_K ? Layout::moved(start, line, depth * SIZE)
                                 : Layout::moved(start, depth, line * SIZE);
      load_matrices<!ALONG_K>(words.items, panel + offset);
    }
    return words;
  }

  const Value* data;
  Spot lines[ALONG_K ? STEPS : 1];

  // Lines past the end repeat the last one: their sums are never stored.
  template <class Operand>
  INLINE Panel(const Operand& operand, int first, int count) : data(settled(operand.data)) {
    static_assert(conflict_free<WIDTH * SIZE>([](u32 thread) { return target(thread, 0); }));
    static_assert(conflict_free<WIDTH * SIZE>([](u32 thread) { return target(thread, 1); }));
    static_assert(conflict_free<BY_WORDS ? 4 : 16>([](u32 thread) { return source(thread); }));
#pragma unroll
    for (int step = 0; step < (ALONG_K ? STEPS : 1); ++step) {
      const int line = ALONG_K ? own_row(threadIdx.x) + step * JUMP : own_column(threadIdx.x);
      lines[step] = operand.line(lesser(first + line, count - (ALONG_K ? 1 : WIDTH)));
      lines[step].offset = settled(lines[step].offset);
    }
  }

  // Starts one of `parts` shares of the copy of the tile at depth `first`.
  template <class Operand>
  INLINE void copy(const Operand& operand, u8* panel, int first, int end, int part,
                   int parts) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step * parts / STEPS != part) continue;
      const int k =
          first + (ALONG_K ? own_column(threadIdx.x) : own_row(threadIdx.x) + step * JUMP);
      const Spot line = lines[ALONG_K ? step : 0], depth = operand.depth(k);
      const bool present = (k < end) & operand.holds(line, depth);
      const Value* from = data + (line.offset + settled(depth.offset));
      u8* to = panel + target(threadIdx.x, step);
      if constexpr (WIDTH * SIZE >= 4) copy_async<WIDTH * SIZE>(to, from, present);
      else *aligned_cast<Value>(to) = present ? *from : Value{};  // too small for the copy engine
    }
  }
};

using PanelA = Panel<TILE_M, A_ALONG_K, true>;
using PanelB = Panel<TILE_N, B_ALONG_K, false>;
constexpr int STAGE_BYTES = PanelA::BYTES + PanelB::BYTES, SUMS_BYTES = TILE_M * TILE_N * 4;

struct alignas(128) Scratch {
  u8 bytes[STAGES * STAGE_BYTES > SUMS_BYTES ? STAGES * STAGE_BYTES : SUMS_BYTES];
};
static_assert(sizeof(Scratch) == SHARED_BYTES, "the host must launch with this much");

// A warp's factors for one slice.
struct Fragments {
  Pack<u32, 4> a[WARP_M / 16], b[WARP_N / 16];

  INLINE void load(const u8* stage, int slice) {
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) a[i] = PanelA::fragment(stage, 16 * i, slice * SLICE_K);
#pragma unroll
    for (int j = 0; j < WARP_N / 16; ++j)
      b[j] = PanelB::fragment(stage + PanelA::BYTES, 16 * j, slice * SLICE_K);
  }

  // Tensor cores would cut the extra bits off, which biases every product toward zero.
  template <int N> INLINE static void round(Pack<u32, 4> (&fragments)[N]) {
    if constexpr (SIZE == 4) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) fragments[i / 4][i % 4] = to_tf32(fragments[i / 4][i % 4]);
    }
  }
};

// The tile's sums in shared memory: written as the instruction leaves them, and read by rows.
struct Board {
  static constexpr int ACROSS = TILE_N / OUT_WIDTH, JUMP = THREADS / ACROSS, STEPS = TILE_M / JUMP;
  static constexpr int READ = OUT_WIDTH < 4 ? OUT_WIDTH : 4;
  static_assert(STEPS * THREADS * OUT_WIDTH == TILE_M * TILE_N, "threads must share rows evenly");

  // The last exchange serves threads that read every other chunk, as they do for 8 sums each.
  INLINE static constexpr u32 at(u32 row, u32 column) {
    const u32 offset = Swizzled<TILE_N * 4, 32>::at(row, column * 4);
    return offset ^ offset / 128 % 2 * 16;
  }
  INLINE static constexpr u32 target(u32 thread, u32 rows, u32 columns) {
    return at(warp_top(thread) + thread % 32 / 4, warp_left(thread) + thread % 4 * 2 + columns) +
           rows * TILE_N * 4;
  }
  INLINE static constexpr u32 own_row(u32 thread, u32 step) {
    return thread / ACROSS + step * JUMP;
  }
  INLINE static constexpr u32 own_column(u32 thread) { return thread % ACROSS * OUT_WIDTH; }
  INLINE static constexpr u32 source(u32 thread, u32 step, u32 columns) {
    return at(own_row(thread, step), own_column(thread) + columns);
  }

  INLINE static Pack<float, OUT_WIDTH> read(const u8* board, int step) {
    Pack<float, OUT_WIDTH> sums;
#pragma unroll
    for (int j = 0; j < OUT_WIDTH; j += READ) {
      const auto part = load<READ>(aligned_cast<const float>(board + source(threadIdx.x, step, j)));
#pragma unroll
      for (int i = 0; i < READ; ++i) sums[j + i] = part[i];
    }
    return sums;
  }
};
static_assert(conflict_free<8>([](u32 thread) { return Board::target(thread, 0, 0); }));
static_assert(
    conflict_free<4 * Board::READ>([](u32 thread) { return Board::source(thread, 0, 0); }));

struct Sums {
  float items[WARP_M / 16][WARP_N / 8][4] = {};

  INLINE void add_products(Fragments& factors) {
    Fragments::round(factors.a);
    Fragments::round(factors.b);
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
      for (int turn = 0; turn < WARP_N / 8; ++turn) {
        const int j = i % 2 ? WARP_N / 8 - 1 - turn : turn;  // to and fro, which reuses registers
        const auto& b = factors.b[j / 2];
        multiply_fragments<Value>(items[i][j], factors.a[i].items, b[j % 2 * 2], b[j % 2 * 2 + 1]);
      }
    }
  }

  INLINE void write(u8* board) const {
#pragma unroll
    for (int i = 0; i < WARP_M / 8; ++i) {
#pragma unroll
      for (int j = 0; j < WARP_N / 8; ++j) {
        const float* pair = items[i / 2][j] + i % 2 * 2;
        float* target = aligned_cast<float>(board + Board::target(threadIdx.x, 8 * i, 8 * j));
        store(target, Pack<float, 2>{pair[0], pair[1]});
      }
    }
  }
};

template <class Problem>
INLINE void accumulate(const Problem& problem, const PanelA& a, const PanelB& b, int begin, int end,
                       u8* ring, Sums& sums) {
  const auto copy = [&](int stage, int k, int part, int parts) {
    a.copy(problem.a, ring + stage, k, end, part, parts);
    b.copy(problem.b, ring + stage + PanelA::BYTES, k, end, part, parts);
  };
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) {
    if (i == 0 || begin + i * TILE_K < end) copy(i * STAGE_BYTES, begin + i * TILE_K, 0, 1);
    commit_copies();
  }
  await_copies<STAGES - 2>();
  __syncthreads();

  // A step refills the stage of the step before, whose last read came before that step's barrier.
  // Past the end it fills with zeros, which keeps the loop free of branches.
  int reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
  Fragments factors[2];
  factors[0].load(ring, 0);
#pragma unroll 1
  for (int k = begin; k < end; k += TILE_K) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        commit_copies();
        await_copies<STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
      }
      if (slice < SLICES - 1 || k + TILE_K < end)
        factors[(slice + 1) % 2].load(ring + reading, (slice + 1) % SLICES);
      if (slice < SLICES - 1) copy(writing, k + (STAGES - 1) * TILE_K, slice, SLICES - 1);
      sums.add_products(factors[slice % 2]);
    }
  }
  await_copies<0>();
  __syncthreads();
}

template <class Problem, class Arguments>
INLINE void finish(const Arguments& args, const Problem& problem, const u8* board, int top,
                   int left, int split) {
  const int column = left + Board::own_column(threadIdx.x);
  if (column >= args.n) return;
  auto bias = splat<OUT_WIDTH>(0.0f);
  if (args.bias) bias = load_wide<OUT_WIDTH>(args.bias + (problem.first_bias + column));

  // The residuals of several rows are in flight together. Rows past the end read the last one's.
  constexpr int MOST = RESIDENT > 3 ? 4 : 8, TOGETHER = Board::STEPS < MOST ? Board::STEPS : MOST;
#pragma unroll 1
  for (int first = 0; first < Board::STEPS; first += TOGETHER) {
    const auto row = [&](int i) { return top + int(Board::own_row(threadIdx.x, first + i)); };
    if (row(0) >= problem.m) return;
    Index offsets[TOGETHER];
    Pack<float, OUT_WIDTH> sums[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      offsets[i] = problem.row(lesser(row(i), problem.m - 1)) + column;
      sums[i] = Board::read(board, first + i);
#pragma unroll
      for (int j = 0; j < OUT_WIDTH; ++j) sums[i][j] += bias[j];
    }
    if (args.residual) {
      Pack<Residual, OUT_WIDTH> residuals[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) residuals[i] = load<OUT_WIDTH>(args.residual + offsets[i]);
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
#pragma unroll
        for (int j = 0; j < OUT_WIDTH; ++j) sums[i][j] += widen(residuals[i][j]);
      }
    }
    if (!TALLIED && args.partials) {
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i)
        if (row(i) < problem.m)
          store(args.partials + (split * args.out_size + offsets[i]), sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i)
        if (row(i) < problem.m) activate_and_store(args, sums[i], offsets[i]);
    }
  }
}

// Tallies the columns of the board. A thread takes four of them in every PARTS-th row, and those
// with the same columns share a warp: the two lowest bits of a lane, and those above the third.
struct Tallier {
  static constexpr u32 PARTS = THREADS * 4 / TILE_N;
  static_assert(PARTS >= 4 && PARTS <= 16, "a warp must have whole columns");

  INLINE static constexpr u32 part(u32 thread) { return thread % 4 + thread / 8 % (PARTS / 4) * 4; }
  INLINE static constexpr u32 column(u32 thread) {
    return (thread / 4 % 2 + thread / (2 * PARTS) * 2) * 4;
  }

  template <class Problem, class Arguments>
  INLINE static void run(const Arguments& args, const Problem& problem, const u8* board, int top,
                         int left) {
    const int own = column(threadIdx.x), rows = lesser(TILE_M, problem.m - top);
    float bias[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (args.bias && left + own + j < args.n)
        bias[j] = widen(args.bias[problem.first_bias + left + own + j]);
    const auto read = [&](int row) {
      auto sums = load<4>(aligned_cast<const float>(board + Board::at(row, own)));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] = as_stored(sums[j] + bias[j]);
      return sums;
    };

    const auto pivots = read(0);
    Tally tallies[4] = {{pivots[0]}, {pivots[1]}, {pivots[2]}, {pivots[3]}};
#pragma unroll 4
    for (int row = part(threadIdx.x); row < rows; row += PARTS) {
      const auto results = read(row);
#pragma unroll
      for (int j = 0; j < 4; ++j) tallies[j].add(results[j]);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int bit = 1; bit < 2 * PARTS; bit *= 2)
        if (bit != 4) tallies[j].join(bit);
      if (part(threadIdx.x) == j)
        store_tally(args, problem, top / TILE_M, left + own + j, tallies[j]);
    }
  }
};
static_assert(conflict_free<16>([](u32 thread) {
  return Board::at(Tallier::part(thread), Tallier::column(thread));
}));

template <class Problem, class Arguments> INLINE void multiply(const Arguments& args) {
  DYNAMIC_SHARED(Scratch, scratch);
  Index batch = blockIdx.x;
  const int left = args.column_tiles.peel(batch) * TILE_N;
  const int top = args.row_tiles.peel(batch) * TILE_M;
  const int split = args.splits.peel(batch);
  const Problem problem(args, batch);
  if (top >= problem.m) return;

  const int begin = split * args.split_depth, end = lesser(begin + args.split_depth, problem.k);
  const PanelA a(problem.a, top, problem.m);
  const PanelB b(problem.b, left, args.n);
  Sums sums;
  accumulate(problem, a, b, begin, end, scratch.bytes, sums);
  sums.write(scratch.bytes);
  __syncthreads();
  finish(args, problem, scratch.bytes, top, left, split);
  if constexpr (TALLIED) Tallier::run(args, problem, scratch.bytes, top, left);
}

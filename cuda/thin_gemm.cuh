// The engine of product.cuh for convolutions whose groups would leave a tile mostly empty.
//
// A thread keeps a few sums of one group, and reads their factors straight from global memory.
// Its neighbours take the next groups, so a warp still reads and writes whole cache lines, and no
// number of one group ever meets those of another.
//
// OWN_M, TILE_N           the rows and columns of a thread
// TILE_M                  the rows of a block, where several threads share the same columns
// A_ALONG_K, B_ALONG_K    whether an operand is contiguous along the depth or across lines
// WIDTH                   elements per load in that direction: 4, 2 or 1
// OUT_WIDTH               elements per store: 4 or 1
#pragma once
#include "product.cuh"

constexpr int MEMBERS = TILE_M / OWN_M, LANES = THREADS / MEMBERS;
static_assert(A_ALONG_K || MEMBERS == 1, "rows that are loaded together must be neighbours");

// One load. Pairs of 16-bit elements stay in their word: as elements, they would be shuffled about.
template <class T> struct Held {
  static constexpr int PAIRED = sizeof(T) == 2 && WIDTH > 1;
  using Unit = Either<PAIRED, u32, T>;

  Pack<Unit, WIDTH / (1 + PAIRED)> units;

  INLINE Number at(int i) const {
    if constexpr (PAIRED) return widen(T{(unsigned short)(units[i / 2] >> i % 2 * 16)});
    else return widen(units[i]);
  }
};

// A thread's lines of one operand, and their factors for TILE_K depths.
template <int LINES, bool ALONG_K> struct Strip {
  static constexpr int DEEP = ALONG_K ? WIDTH : 1, WIDE = ALONG_K ? 1 : WIDTH;
  // Depths that A loads together are channels of one tap, and so are evenly spaced in B too.
  static constexpr int RUN = A_ALONG_K ? WIDTH : 1;

  const Value* data;
  Index spacing;
  Spot lines[LINES / WIDE];
  Held<Value> held[TILE_K / DEEP][LINES / WIDE];

  // Lines past the end repeat the last one: their sums are never stored.
  template <class Operand, class Numbering>
  INLINE Strip(const Operand& operand, Numbering number, int count)
      : data(settled(operand.data)), spacing(RUN > DEEP ? operand.depth(1).offset : 0) {
#pragma unroll
    for (int i = 0; i < LINES / WIDE; ++i) {
      lines[i] = operand.line(lesser(number(i * WIDE), count - WIDE));
      lines[i].offset = settled(lines[i].offset);
    }
  }

  template <class Operand> INLINE void fetch(const Operand& operand, int first, int end) {
#pragma unroll
    for (int k = 0; k < TILE_K; k += DEEP) {
      const int start = first + k / RUN * RUN;
      const Spot depth = operand.depth(start);
      const Index offset = settled(depth.offset + k % RUN * spacing);
#pragma unroll
      for (int i = 0; i < LINES / WIDE; ++i) {
        auto& target = held[k / DEEP][i] = {};
        if ((start < end) & operand.holds(lines[i], depth))
          target = *aligned_cast<const Held<Value>>(data + (lines[i].offset + offset));
      }
    }
  }

  INLINE Number at(int line, int k) const {
    return held[k / DEEP][line / WIDE].at(ALONG_K ? k % DEEP : line % WIDE);
  }
};

// Which sums a thread has. `column_tiles` and `row_tiles` count the tiles of one group.
struct Share {
  int across, top, split;
  Index batch;
  bool exists;

  template <class Arguments> INLINE explicit Share(const Arguments& args) {
    if constexpr (MEMBERS == 1) {  // few sums, and very deep: all groups, then the next split
      Index rest = thread_number();
      across = args.column_tiles.peel(rest);
      top = args.row_tiles.peel(rest) * TILE_M;
      batch = rest % args.groups;
      split = rest / args.groups;
      exists = split < args.splits.value;
    } else {  // few lanes across, since each reads weights from a cache line of its own
      const u32 blocks = (args.groups * args.column_tiles.value + LANES - 1) / LANES;
      Index group = Index(blockIdx.x % blocks) * LANES + Index(threadIdx.x % LANES);
      Index phase = blockIdx.x / blocks;
      across = args.column_tiles.peel(group);
      top = args.row_tiles.peel(phase) * TILE_M + threadIdx.x / LANES;
      split = args.splits.peel(phase);
      batch = STRIDED ? group * args.stride[0] * args.stride[1] + phase : group;
      exists = group < args.groups;
    }
  }
};

template <class Problem, class Arguments> INLINE void multiply(const Arguments& args) {
  const Share share(args);
  if (!share.exists) return;
  const Problem problem(args, share.batch);
  if (share.top >= problem.m) return;
  const auto row = [&](int i) { return share.top + i * MEMBERS; };
  const auto column = [&](int j) {
    return (j / 4 * int(args.column_tiles.value) + share.across) * 4 + j % 4;
  };

  Strip<OWN_M, A_ALONG_K> a(problem.a, row, problem.m);
  Strip<TILE_N, B_ALONG_K> b(problem.b, column, args.n);
  Pack<Number, OUT_WIDTH> sums[OWN_M][TILE_N / OUT_WIDTH] = {};
  const int begin = share.split * args.split_depth;
  const int end = lesser(begin + args.split_depth, problem.k);
#pragma unroll 1
  for (int first = begin; first < end; first += TILE_K) {
    a.fetch(problem.a, first, end);
    b.fetch(problem.b, first, end);
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
#pragma unroll
      for (int i = 0; i < OWN_M; ++i) {
#pragma unroll
        for (int j = 0; j < TILE_N; ++j) {
          Number& sum = sums[i][j / OUT_WIDTH][j % OUT_WIDTH];
          sum = mad(a.at(i, k), b.at(j, k), sum);
        }
      }
    }
  }

  store_sums(args, problem, share.split, [&](auto visit) {
#pragma unroll
    for (int i = 0; i < OWN_M; ++i) {
      if (row(i) >= problem.m) continue;
      const Index start = problem.row(row(i));
#pragma unroll
      for (int j = 0; j < TILE_N; j += OUT_WIDTH)
        if (column(j) < args.n) visit(sums[i][j / OUT_WIDTH], column(j), start + column(j));
    }
  });
}

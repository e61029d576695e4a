// A copy between arrays whose fastest axes differ, through square tiles in shared memory.
// A row is contiguous in `x`, and a column in `out`.
//
// Value  the element type
// TILE   the side of a tile
// RANK   the number of other axes
#include "index.cuh"

struct Args {
  Value* out;
  const Value* x;
  Index rows, columns, x_row_stride, out_column_stride;
  Divisor row_tiles, column_tiles;
  Divisor sizes[RANK];
  Index strides[2 * RANK];
};

struct Tile {
  Value items[TILE][TILE + 1];  // the odd length spreads a column over all banks
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Tile, tile);
  constexpr int LINES = THREADS / TILE;
  Index block = blockIdx.x, offsets[2];
  const Index left = a.column_tiles.peel(block) * TILE, top = a.row_tiles.peel(block) * TILE;
  locate(block, a.sizes, a.strides, offsets);
  const int along = threadIdx.x % TILE, first_line = threadIdx.x / TILE;

#pragma unroll
  for (int step = 0; step < TILE / LINES; ++step) {
    const int line = first_line + step * LINES;
    if (top + line < a.rows && left + along < a.columns)
      tile.items[line][along] = a.x[offsets[0] + (top + line) * a.x_row_stride + left + along];
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < TILE / LINES; ++step) {
    const int line = first_line + step * LINES;
    if (left + line < a.columns && top + along < a.rows)
      a.out[offsets[1] + (left + line) * a.out_column_stride + top + along] =
          tile.items[along][line];
  }
}

// Copies between any two layouts. Only transposes and fills gain from wide instructions.

#include <cstring>

#include "axes.h"
#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kBlockElements = 4096, kTransposedColumns = 64, kTaskElements = 16384;

// Rows and columns of a block, and their strides in bytes on each side.
struct Block {
  const char* from;
  char* to;
  Int rows, columns, from_row, from_column, to_row, to_column;
};

Block part_of(Block b, Int row, Int column, Int rows, Int columns) {
  b.from += row * b.from_row + column * b.from_column;
  b.to += row * b.to_row + column * b.to_column;
  b.rows = rows, b.columns = columns;
  return b;
}

template <class T>
void copy_elements(const Block block) {
  constexpr Int kSize = sizeof(T);
  for (Int r = 0; r < block.rows; ++r) {
    const char* from = block.from + r * block.from_row;
    char* to = block.to + r * block.to_row;
    if (block.to_column == kSize && block.from_column == kSize && block.columns * kSize == 64) {
      std::memcpy(to, from, 64);  // a row of a weight panel, too short to be worth a call
    } else if (const Int bytes = block.columns * kSize; block.to_column == kSize &&
                                                        block.from_column == kSize && bytes >= 16 &&
                                                        bytes < 64) {
      for (Int at = 0; at < bytes - 16; at += 16) std::memcpy(to + at, from + at, 16);
      std::memcpy(to + bytes - 16, from + bytes - 16, 16);
    } else if (block.to_column == kSize && block.from_column == kSize) {
      std::memcpy(to, from, block.columns * kSize);
    } else if (block.to_column == kSize && block.from_column == 0) {
      T value;
      std::memcpy(&value, from, kSize);
      for (Int j = 0; j < block.columns; ++j) std::memcpy(to + j * kSize, &value, kSize);
    } else {
      for (Int j = 0; j < block.columns; ++j) {
        std::memcpy(to + j * block.to_column, from + j * block.from_column, kSize);
      }
    }
  }
}

// Short rows are better walked the other way.
template <class T>
void copy_block(const Block& b) {
  const bool flip = b.columns < 8 && b.rows > b.columns;
  copy_elements<T>(flip ? Block{b.from, b.to, b.columns, b.rows, b.from_column, b.from_row,
                                b.to_column, b.to_row}
                        : b);
}

typedef std::uint32_t Four __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Four{__VA_ARGS__})
#endif

// Transposes four runs of four elements. The last run starts `last` bytes after the first.
inline void transpose_four(const char* from, Int from_step, Int last, char* to, Int to_step) {
  auto read = [&](Int offset) {
    Four run;
    std::memcpy(&run, from + offset, sizeof run);
    return run;
  };
  auto write = [&](Int index, Four run) { std::memcpy(to + index * to_step, &run, sizeof run); };
  const Four a = read(0), b = read(from_step), c = read(2 * from_step), d = read(last);
  const Four low_ab = SHUFFLE(a, b, 0, 4, 1, 5), high_ab = SHUFFLE(a, b, 2, 6, 3, 7);
  const Four low_cd = SHUFFLE(c, d, 0, 4, 1, 5), high_cd = SHUFFLE(c, d, 2, 6, 3, 7);
  write(0, SHUFFLE(low_ab, low_cd, 0, 1, 4, 5));
  write(1, SHUFFLE(low_ab, low_cd, 2, 3, 6, 7));
  write(2, SHUFFLE(high_ab, high_cd, 0, 1, 4, 5));
  write(3, SHUFFLE(high_ab, high_cd, 2, 3, 6, 7));
}

// Three planes into one, as for a colour image. Each pixel is stored with a fourth element, which
// the next pixel overwrites.
void interleave_three(const Block b) {
  Int r = 0;
  for (; r + 4 < b.rows; r += 4)
    transpose_four(b.from + r * 4, b.from_column, 0, b.to + r * 12, 12);
  copy_elements<std::uint32_t>(
      {b.from + r * 4, b.to + r * 12, b.rows - r, 3, 4, b.from_column, 12, 4});
}

// Four-byte elements, adjacent down the source's rows and along the target's columns.
void transpose_block(const Block& block) {
  const Block b = block;
  if (b.columns == 3 && b.to_row == 12) return interleave_three(b);
  const Int rows = b.rows / 4 * 4, columns = b.columns / 4 * 4;
  for (Int r = 0; r < rows; r += 4) {
    for (Int j = 0; j < columns; j += 4) {
      transpose_four(b.from + r * 4 + j * b.from_column, b.from_column, 3 * b.from_column,
                     b.to + r * b.to_row + j * 4, b.to_row);
    }
  }
  auto copy_edge = [&](Int r, Int j, Int height, Int width) {
    if (height && width) copy_block<std::uint32_t>(part_of(b, r, j, height, width));
  };
  copy_edge(0, columns, rows, b.columns - columns);
  copy_edge(rows, 0, b.rows - rows, b.columns);
}

// The same, with the widest vectors as far as they fit.
void transpose_wide(const Kernels& kernels, const Block& b) {
  const Int rows = b.rows - b.rows % kernels.lanes, columns = b.columns - b.columns % kernels.lanes;
  if (rows == 0 || columns == 0) return transpose_block(b);
  kernels.transpose(b.from, b.from_column, b.to, b.to_row, rows, columns);
  auto edge = [&](Int r, Int j, Int height, Int width) {
    if (height && width) transpose_block(part_of(b, r, j, height, width));
  };
  edge(0, columns, rows, b.columns - columns);
  edge(rows, 0, b.rows - rows, b.columns);
}

// Each row repeats one element. The C library writes zeros without first reading their lines.
void fill_rows(const Kernels& kernels, const Block& b) {
  constexpr char kZero[8] = {};
  for (Int r = 0; r < b.rows; ++r) {
    const char* element = b.from + r * b.from_row;
    if (std::memcmp(element, kZero, b.to_column)) {
      kernels.repeat(element, b.to_column, b.columns, b.to + r * b.to_row);
    } else {
      std::memset(b.to + r * b.to_row, 0, b.columns * b.to_column);
    }
  }
}

}  // namespace

Task copy_task(const Kernels& kernels, const Strided& source, const Strided& target) {
  if (target.size() == 0) return [] {};
  Strided from = source, to = target;
  Int* strides[] = {to.strides, from.strides};
  to.rank = simplify_axes(to.rank, to.shape, strides, 2);
  const int row = to.rank - 2, column = to.rank - 1;

  // In a transposition, blocks span the fastest axis of each side.
  bool transposes = false;
  for (int axis = row; axis >= 0 && !transposes; --axis) {
    const Int stride = std::abs(from.strides[axis]);
    if (stride == to.itemsize && stride < std::abs(from.strides[column])) {
      for (Int* values : {to.shape, to.strides, from.strides}) std::swap(values[axis], values[row]);
      transposes = true;
    }
  }
  auto copy = to.itemsize == 1   ? copy_block<std::uint8_t>
              : to.itemsize == 2 ? copy_block<std::uint16_t>
              : to.itemsize == 4 ? copy_block<std::uint32_t>
                                 : copy_block<std::uint64_t>;
  const bool in_squares =
      transposes && to.itemsize == 4 && from.strides[row] == 4 && to.strides[column] == 4;

  const bool fills = to.itemsize >= 4 && from.strides[column] == 0 &&
                     to.strides[column] == to.itemsize && to.shape[column] >= 4 * kLine;

  const Int columns = smaller(to.shape[column], transposes ? kTransposedColumns : kTaskElements);
  const Int rows =
      smaller(to.shape[row], round_up(ceil_div(kBlockElements, columns), transposes ? 16 : 4));
  const Int across = ceil_div(to.shape[column], columns), down = ceil_div(to.shape[row], rows);
  const Int blocks = to.size() / (to.shape[row] * to.shape[column]) * down * across;
  const Int per_task = ceil_div(kTaskElements, rows * columns);
  const Loop loop{ceil_div(blocks, per_task), to.size() / (transposes ? 1 : 2), 0};

  return [=, &kernels] {
    parallel_for(loop, [&](Int task, Worker&) {
      for (Int index = task * per_task; index < smaller((task + 1) * per_task, blocks); ++index) {
        const Int j = index % across * columns, r = index / across % down * rows;
        Block block{from.data + r * from.strides[row] + j * from.strides[column],
                    to.data + r * to.strides[row] + j * to.strides[column],
                    smaller(rows, to.shape[row] - r),
                    smaller(columns, to.shape[column] - j),
                    from.strides[row],
                    from.strides[column],
                    to.strides[row],
                    to.strides[column]};
        Int rest = index / across / down;
        for (int axis = row - 1; axis >= 0; rest /= to.shape[axis--]) {
          block.from += rest % to.shape[axis] * from.strides[axis];
          block.to += rest % to.shape[axis] * to.strides[axis];
        }
        if (fills) {
          fill_rows(kernels, block);
        } else {
          in_squares ? transpose_wide(kernels, block) : copy(block);
        }
      }
    });
  };
}

}  // namespace gpugraph

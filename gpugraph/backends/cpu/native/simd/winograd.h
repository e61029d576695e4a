// Winograd's convolution. With tiles of 4x4, a 3x3 window takes 2.25 products per output, not 9.
#pragma once

#include "conv.h"
#include "transforms.h"

namespace gpugraph {
namespace {

template <class T>
using InputLine = Line<T::kSide, T::kSide, T::input>;
template <class T>
using OutputLine = Line<T::kSide, T::kTile, T::output>;

// The first output of a tile along an axis. Under a dilation, its outputs lie that far apart, and
// the following tiles fill the gaps.
INLINE Int tile_start(Int index, Int tile, Int dilation) {
  return dilation == 1 ? index * tile : index / dilation * dilation * tile + index % dilation;
}

// One tap of up to a vector of outputs by a vector of inputs, as rows of a panel. Outputs that are
// missing become zeros.
INLINE void read_taps(const float* from, const Int* strides, Int outputs, Int inputs, float* to) {
  if (strides[0] == 1) {
    for (Int c = 0; c < inputs; ++c) store(to + c * kPanel, load(from + c * strides[3], outputs));
  } else if (strides[3] == 1) {
    Vec rows[kLanes];
    UNROLL for (Int o = 0; o < kLanes; ++o) {
      rows[o] = o < outputs ? load(from + o * strides[0], inputs) : Vec{};
    }
    transpose(rows);
    UNROLL for (Int c = 0; c < kLanes; ++c) store(to + c * kPanel, rows[c]);
  } else {
    for (Int c = 0; c < inputs; ++c) store(to + c * kPanel, Vec{});
    for (Int o = 0; o < outputs; ++o) {
      for (Int c = 0; c < inputs; ++c) to[c * kPanel + o] = from[o * strides[0] + c * strides[3]];
    }
  }
}

template <class Down, class Across>
NOINLINE void transform_weights(const WinogradWeights& job, Int panel) {
  constexpr int kHeight = Down::kTaps, kWidth = Across::kTaps, kSide = Across::kSide;
  const Int first = panel * kPanel, outputs = smaller(kPanel, job.outputs - first);
  const Int width = round_up(outputs, kLanes), plane = job.inputs * width;
  const Int* strides = job.strides;
  alignas(64) float taps[kHeight * kWidth][kLanes * kPanel];
  for (Int start = 0; start < job.inputs; start += kLanes) {
    const Int inputs = smaller(kLanes, job.inputs - start);
    for (Int o = 0; o < outputs; o += kLanes) {
      const float* from = job.from + (first + o) * strides[0] + start * strides[3];
      for (int t = 0; t < kHeight * kWidth; ++t) {
        read_taps(from + t / kWidth * strides[1] + t % kWidth * strides[2], strides,
                  smaller(kLanes, outputs - o), inputs, taps[t] + o);
      }
    }
    // The planes are often a power of two apart, so only a row of them is written at a time.
    UNROLL for (int i = 0; i < Down::kSide; ++i) {
      float* to = job.to + (first * Down::kSide * job.inputs + i * plane) * kSide + start * width;
      for (Int c = 0; c < inputs; ++c) {
        for (Int o = 0; o < width; o += kLanes, to += kLanes) {
          Vec line[kHeight], column[Down::kSide], row[kWidth], u[kSide];
          UNROLL for (int j = 0; j < kWidth; ++j) {
            UNROLL for (int k = 0; k < kHeight; ++k) {
              line[k] = load(taps[k * kWidth + j] + c * kPanel + o);
            }
            Down::weight(line, column);
            row[j] = column[i];
          }
          Across::weight(row, u);
          UNROLL for (int j = 0; j < kSide; ++j) store(to + j * plane, u[j]);
        }
      }
    }
  }
}

template <class Down, class Across>
NOINLINE void transform_input(const Conv& conv, Position at, float* to, Int plane) {
  constexpr int kSide = Across::kSide;
  const Image& x = conv.x;
  const Window& window = conv.window;
  const Int top = tile_start(at.y, Down::kTile, window.dilation_y) - window.top;
  const Int left = tile_start(at.x, Across::kTile, window.dilation_x) - window.left;
  const float* from[Down::kSide][kSide];
  for (int i = 0; i < Down::kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      const Int row = top + i * window.dilation_y, column = left + j * window.dilation_x;
      const bool real = inside(row, x.height) && inside(column, x.width);
      from[i][j] = real ? pixel(x, at.n, row, column) : kZeros;
    }
  }
  for (Int next = 0; next < x.channels; next += kLanes) {
    const Int c = smaller(next, x.channels - kLanes);  // the last vector overlaps the one before it
    transform_block<InputLine<Down>, InputLine<Across>>(
        [&](int i, int j) { return load(from[i][j] + c); },
        [&](int i, int j, Vec v) { store(to + (i * kSide + j) * plane + c, v); });
  }
}

// Returns zeros if every sum was finite.
template <class Down, class Across>
NOINLINE Vec transform_output(const Conv& conv, Position at, const float* from, Int plane,
                              Int column, Int columns) {
  constexpr int kSide = Across::kSide;
  const Image y = conv.y;
  const Epilogue epilogue = conv.epilogue;
  const Int down = conv.window.dilation_y, across = conv.window.dilation_x;
  const Int top = tile_start(at.y, Down::kTile, down);
  const Int left = tile_start(at.x, Across::kTile, across);
  Int height = Down::kTile, width = Across::kTile;
  while (height > 1 && top + (height - 1) * down >= y.height) --height;
  while (width > 1 && left + (width - 1) * across >= y.width) --width;
  const Int corner = pixel(y, at.n, top, left) - y.data + column;
  const Int row_step = down * y.row_stride, step = across * y.pixel_stride;
  Bits flaws{};
  auto transform = [&](Int c, Int count) __attribute__((always_inline)) {
    transform_block<OutputLine<Down>, OutputLine<Across>>(
        [&](int i, int j) { return load(from + (i * kSide + j) * plane + c); },
        [&](int i, int j, Vec sum) __attribute__((always_inline)) {
          if (i >= height || j >= width) return;
          flaws |= Bits(sum - sum);
          const Int offset = corner + i * row_step + j * step + c;
          store(y.data + offset, finish(epilogue, sum, column + c, offset, count), count);
        });
  };
  Int c = 0;
  for (; c + kLanes <= columns; c += kLanes) transform(c, kLanes);
  if (c < columns) transform(c, columns - c);
  for (Int i = 0; epilogue.activation != Function::to_float32 && i < height; ++i) {
    activate(epilogue, y.data + corner + i * row_step, columns, width, step);
  }
  return Vec(flaws);
}

// Fetches one of `parts` parts of some rows of a dense image, a few lines at each of `turns` turns.
// The rows may run on into the next image, or past the last.
struct RowStream {
  Stream stream;
  Int lines;  // in a turn

  RowStream(const Image& image, Int n, Int row, Int pixels, Int part, Int parts, Int turns) {
    const bool dense = image.pixel_stride == image.channels;
    lines = dense ? ceil_div(pixels * image.channels, kLine * parts * turns) : 0;
    const Int start = n * image.batch_stride + row * image.row_stride;
    stream = {address(image.data, start + part * turns * lines * kLine), 4 * kLine};
  }

  INLINE void turn() { stream.request(lines); }
};

// The inputs fill a vector at least, and number at most kMaxDepth.
template <class Down, class Across>
NOINLINE void convolve_tiles(const Winograd& job, Int task, Worker& worker) {
  constexpr Int kElements = Down::kSide * Across::kSide;
  const Conv& conv = job.conv;
  const Int down = tile_count(conv.y.height, Down::kTile, conv.window.dilation_y);
  const Int across = tile_count(conv.y.width, Across::kTile, conv.window.dilation_x);
  const Int slab = task / conv.blocks, first = slab * conv.slab;
  const Int tiles = smaller(conv.slab, conv.y.batch * down * across - first);
  const Int inputs = conv.x.channels, column = task % conv.blocks * conv.block * kPanel;
  const Int columns = smaller(conv.block * kPanel, conv.y.channels - column);
  const Int padded = round_up(columns, kLanes);
  const Int input_plane = plane_size(tiles, inputs), product_plane = plane_size(tiles, padded);
  float* transformed = worker.scratch;
  float* products = transformed + kElements * input_plane;

  if (worker.memo != slab) {
    Position at(first, down, across);
    for (Int t = 0; t < tiles; ++t, at.advance(down, across)) {
      transform_input<Down, Across>(conv, at, transformed + t * inputs, input_plane);
    }
    worker.memo = slab;
  }

  const float* table[kTileRows];
  Strip strip{};
  strip.rows = table;
  strip.segments = 1;
  strip.length = inputs;
  strip.depth = kElements * inputs;
  strip.weights = conv.weights + column * strip.depth;
  strip.columns = padded;
  strip.low = -kInfinity, strip.high = kInfinity;
  const EvenStrips strips(tiles);
  // The transforms would wait for memory, which is idle during the products.
  const Position here(first, down, across), next(first + tiles, down, across);
  const Int pixels = (tiles + across / 2) * Down::kTile * Across::kTile;
  const Int block = task % conv.blocks;
  const Int turns = kElements * strips.count, next_row = next.y * Down::kTile + Down::kTaps / 2;
  RowStream next_inputs(conv.x, next.n, next_row, pixels, block, conv.blocks, turns);
  RowStream results(conv.y, here.n, here.y * Down::kTile, pixels, block, conv.blocks, turns);
  const Int next_block = (column + columns < conv.y.channels ? columns : -column) * strip.depth;
  for (Int element = 0; element < kElements; ++element) {
    strip.start = element * inputs;
    strip.y = products + element * product_plane;
    const Int distance =
        element + 1 < kElements ? inputs * kPanel : next_block - strip.start * kPanel;
    const Prefetch prefetch(distance, inputs, strips.count);
    for (Int index = 0, t = 0; index < strips.count; ++index) {
      const Int rows = strips.rows(index);
      for (Int r = 0; r < rows; ++r, ++t) {
        table[r] = transformed + element * input_plane + t * inputs;
        strip.offsets[r] = t * padded;
      }
      prefetch.assign(strip, index);
      next_inputs.turn(), results.turn();
      multiply(strip, rows);
    }
  }

  Vec flaws{};
  Position at(first, down, across);
  for (Int t = 0; t < tiles; ++t, at.advance(down, across)) {
    const float* sums = products + t * padded;
    flaws += transform_output<Down, Across>(conv, at, sums, product_plane, column, columns);
  }
  if (sum_lanes(flaws) != 0) __atomic_store_n(job.nonfinite, 1, __ATOMIC_RELAXED);
}

// Calls `visit` with the transforms down and across, for a tiling that `has_tiles` allows.
template <int Tile = 2, int Height = 1, int Width = 3, class Visit>
INLINE void with_transforms(const Tiling& tiling, Visit visit) {
  if constexpr (has_tiles({Tile, Height, Width})) {
    if (tiling.tile == Tile && tiling.height == Height && tiling.width == Width) {
      return visit(Transform<Tile, Height>{}, Transform<Tile, Width>{});
    }
  }
  if constexpr (Width < kLongestWindow) {
    with_transforms<Tile, Height, Width + 2>(tiling, visit);
  } else if constexpr (Height < kLongestWindow) {
    with_transforms<Tile, Height + 2, 1>(tiling, visit);
  } else if constexpr (Tile == 2) {
    with_transforms<4>(tiling, visit);
  }
}

void winograd(const Winograd& job, Int task, Worker& worker) {
  with_transforms(job.tiling, [&]<class Down, class Across>(Down, Across) {
    convolve_tiles<Down, Across>(job, task, worker);
  });
}

void winograd_weights(const WinogradWeights& job, Int panel) {
  with_transforms(job.tiling, [&]<class Down, class Across>(Down, Across) {
    transform_weights<Down, Across>(job, panel);
  });
}

}  // namespace
}  // namespace gpugraph

// Winograd's F(2x2, 3x3) and F(4x4, 3x3): 4 and 2.25 products per output instead of 9.
#pragma once

#include "conv.h"

namespace gpugraph {
namespace {

template <int Tile>
struct Transform;

// Evaluates at 0, 1, -1 and infinity.
template <>
struct Transform<2> {
  static INLINE void input(const Vec* d, Vec* v) {
    v[0] = d[0] - d[2];
    v[1] = d[2] + d[1];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }
  static INLINE void weight(const Vec* g, Vec* u) {
    u[0] = g[0];
    u[1] = (g[0] + g[2] + g[1]) * 0.5f;
    u[2] = (g[0] + g[2] - g[1]) * 0.5f;
    u[3] = g[2];
  }
  static INLINE void output(const Vec* m, Vec* y) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[1] - m[2] + m[3];
  }
};

// Evaluates at 0, a, -a, b, -b and infinity. These points round several times less than the
// textbook's 1 and 2.
template <>
struct Transform<4> {
  static constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;

  static INLINE void input(const Vec* d, Vec* v) {
    Vec even_a = fma(d[2], -b2, d[4]), odd_a = fma(d[1], -b2, d[3]);
    Vec even_b = fma(d[2], -a2, d[4]), odd_b = fma(d[1], -a2, d[3]);
    v[0] = fma(fma(d[0], -b2, d[2]), -a2, even_a);
    v[1] = fma(odd_a, a, even_a);
    v[2] = fma(odd_a, -a, even_a);
    v[3] = fma(odd_b, b, even_b);
    v[4] = fma(odd_b, -b, even_b);
    v[5] = fma(odd_a, -a2, fma(d[3], -b2, d[5]));
  }
  static INLINE void weight(const Vec* g, Vec* u) {
    constexpr float scale_a = 1 / (2.0 * a2 * (a2 - b2)), scale_b = 1 / (2.0 * b2 * (b2 - a2));
    Vec even_a = fma(g[2], a2, g[0]), even_b = fma(g[2], b2, g[0]);
    u[0] = g[0] * (1 / (a2 * b2));
    u[1] = fma(g[1], a, even_a) * scale_a;
    u[2] = fma(g[1], -a, even_a) * scale_a;
    u[3] = fma(g[1], b, even_b) * scale_b;
    u[4] = fma(g[1], -b, even_b) * scale_b;
    u[5] = g[2];
  }
  static INLINE void output(const Vec* m, Vec* y) {
    Vec sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
    y[0] = m[0] + sum_a + sum_b;
    y[1] = fma(gap_a, a, gap_b * b);
    y[2] = fma(sum_a, a2, sum_b * b2);
    y[3] = fma(gap_a, a2 * a, fma(gap_b, b2 * b, m[5]));
  }
};

// Applies a one-dimensional transform down the columns of a square, then along its rows.
template <int From, int To, void (*transform)(const Vec*, Vec*), class Read, class Write>
INLINE void transform_square(Read read, Write write) {
  Vec half[To][From], line[From], result[To];
  for (int j = 0; j < From; ++j) {
  UNROLL for (int i = 0; i < From; ++i) line[i] = read(i, j);
    transform(line, result);
    UNROLL for (int i = 0; i < To; ++i) half[i][j] = result[i];
  }
  for (int i = 0; i < To; ++i) {
    transform(half[i], result);
    UNROLL for (int j = 0; j < To; ++j) write(i, j, result[j]);
  }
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

template <int Tile>
void transform_weights(const WinogradWeights& job, Int panel) {
  constexpr int kSide = Tile + 2;
  const Int first = panel * kPanel, outputs = smaller(kPanel, job.outputs - first);
  const Int width = round_up(outputs, kLanes), plane = job.inputs * width;
  const Int* strides = job.strides;
  alignas(64) float taps[9][kLanes * kPanel];
  for (Int start = 0; start < job.inputs; start += kLanes) {
    const Int inputs = smaller(kLanes, job.inputs - start);
    for (Int o = 0; o < outputs; o += kLanes) {
      const float* from = job.from + (first + o) * strides[0] + start * strides[3];
      for (int t = 0; t < 9; ++t) {
        read_taps(from + t / 3 * strides[1] + t % 3 * strides[2], strides,
                  smaller(kLanes, outputs - o), inputs, taps[t] + o);
      }
    }
    // The planes are often a power of two apart, so only a row of them is written at a time.
    UNROLL for (int i = 0; i < kSide; ++i) {
      float* to = job.to + first * kSide * kSide * job.inputs + i * kSide * plane + start * width;
      for (Int c = 0; c < inputs; ++c) {
        for (Int o = 0; o < width; o += kLanes, to += kLanes) {
          Vec line[3], row[3], u[kSide];
          UNROLL for (int j = 0; j < 3; ++j) {
            UNROLL for (int k = 0; k < 3; ++k) line[k] = load(taps[k * 3 + j] + c * kPanel + o);
            Transform<Tile>::weight(line, u);
            row[j] = u[i];
          }
          Transform<Tile>::weight(row, u);
          UNROLL for (int j = 0; j < kSide; ++j) store(to + j * plane, u[j]);
        }
      }
    }
  }
}

template <int Tile>
NOINLINE void transform_input(const Conv& conv, Position at, float* to, Int plane) {
  constexpr int kSide = Tile + 2;
  const Image& x = conv.x;
  const float* from[kSide][kSide];
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      const Int row = at.y * Tile + i - conv.window.top;
      const Int column = at.x * Tile + j - conv.window.left;
      const bool real = inside(row, x.height) && inside(column, x.width);
      from[i][j] = real ? pixel(x, at.n, row, column) : kZeros;
    }
  }
  for (Int next = 0; next < x.channels; next += kLanes) {
    const Int c = smaller(next, x.channels - kLanes);  // the last vector overlaps the one before it
    transform_square<kSide, kSide, Transform<Tile>::input>(
        [&](int i, int j) { return load(from[i][j] + c); },
        [&](int i, int j, Vec v) { store(to + (i * kSide + j) * plane + c, v); });
  }
}

// Returns zeros if every sum was finite.
template <int Tile>
NOINLINE Vec transform_output(const Conv& conv, Position at, const float* from, Int plane,
                              Int column, Int columns) {
  constexpr int kSide = Tile + 2;
  const Image y = conv.y;
  const Epilogue epilogue = conv.epilogue;
  const Int height = smaller(Tile, y.height - at.y * Tile);
  const Int width = smaller(Tile, y.width - at.x * Tile);
  const Int corner = pixel(y, at.n, at.y * Tile, at.x * Tile) - y.data + column;
  Bits flaws{};
  auto transform = [&](Int c, Int count) __attribute__((always_inline)) {
    transform_square<kSide, Tile, Transform<Tile>::output>(
        [&](int i, int j) { return load(from + (i * kSide + j) * plane + c); },
        [&](int i, int j, Vec sum) __attribute__((always_inline)) {
          if (i >= height || j >= width) return;
          flaws |= Bits(sum - sum);
          const Int offset = corner + i * y.row_stride + j * y.pixel_stride + c;
          store(y.data + offset, finish(epilogue, sum, column + c, offset, count), count);
        });
  };
  Int c = 0;
  for (; c + kLanes <= columns; c += kLanes) transform(c, kLanes);
  if (c < columns) transform(c, columns - c);
  for (Int i = 0; epilogue.activation != Function::to_float32 && i < height; ++i) {
    activate(epilogue, y.data + corner + i * y.row_stride, columns, width, y.pixel_stride);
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
template <int Tile>
void convolve_tiles(const Winograd& job, Int task, Worker& worker) {
  constexpr Int kElements = (Tile + 2) * (Tile + 2);
  const Conv& conv = job.conv;
  const Int down = ceil_div(conv.y.height, Tile), across = ceil_div(conv.y.width, Tile);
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
      transform_input<Tile>(conv, at, transformed + t * inputs, input_plane);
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
  const Int pixels = (tiles + across / 2) * Tile * Tile, block = task % conv.blocks;
  const Int turns = kElements * strips.count;
  RowStream next_inputs(conv.x, next.n, next.y * Tile + 1, pixels, block, conv.blocks, turns);
  RowStream results(conv.y, here.n, here.y * Tile, pixels, block, conv.blocks, turns);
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
    flaws += transform_output<Tile>(conv, at, sums, product_plane, column, columns);
  }
  if (sum_lanes(flaws) != 0) __atomic_store_n(job.nonfinite, 1, __ATOMIC_RELAXED);
}

void winograd(const Winograd& job, Int task, Worker& worker) {
  job.tile == 2 ? convolve_tiles<2>(job, task, worker) : convolve_tiles<4>(job, task, worker);
}

void winograd_weights(const WinogradWeights& job, Int panel) {
  job.tile == 2 ? transform_weights<2>(job, panel) : transform_weights<4>(job, panel);
}

}  // namespace
}  // namespace gpugraph

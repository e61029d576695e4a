// What the SIMD kernels are given. simd/kernels.cpp is compiled once per instruction set, so this
// header holds plain data only: the linker could keep a wider copy of any shared inline function.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpugraph {

// Sizes and strides. Strides count floats unless they say otherwise.
using Int = std::ptrdiff_t;

constexpr float kInfinity = __builtin_inff();
constexpr Int kLine = 16;        // floats in a cache line
constexpr Int kTileRows = 6;     // pixels in a register tile
constexpr Int kMaxDepth = 1024;  // products summed in one pass over a tile
constexpr Int kThinRows = 4;     // most rows of a matmul that reads its weights unpacked
constexpr Int kThinColumns = 256;
constexpr Int kOuterDepth = 256;    // pixels that a weight gradient holds in panels at a time
constexpr Int kOuterColumns = 256;  // most columns of those panels
constexpr int kMaxRank = 8;
constexpr int kMaxOperands = 24;
constexpr int kMaxKept = 4;

static constexpr Int smaller(Int a, Int b) { return a < b ? a : b; }
static constexpr Int larger(Int a, Int b) { return a > b ? a : b; }
static constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
static constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

// The elementwise functions of functions.py that have a vector form. Booleans are 0 and 1.
// clang-format off
#define GPUGRAPH_FUNCTIONS(X) \
  X(to_float32) X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum) X(negative) \
  X(abs) X(sign) X(multiply_add) X(relu) X(clip) X(exp) X(log) X(sqrt) X(rsqrt) X(tanh) X(erf) \
  X(floor) X(ceil) X(round) X(sigmoid) X(leaky_relu) X(swish) X(hard_swish) X(logical_and) \
  X(logical_or) X(logical_xor) X(logical_not) X(equal) X(not_equal) X(less) X(less_equal) \
  X(greater) X(greater_equal) X(where) X(to_bool) X(log1p)
// Those that only an epilogue has.
#define GPUGRAPH_EPILOGUE_FUNCTIONS(X) X(gelu) X(approximate_gelu)
// Those that only other types have, or that give one.
#define GPUGRAPH_OTHER_FUNCTIONS(X) X(to_int32) X(to_int64) X(to_float64) X(remainder)
// Those that every type of number has.
#define GPUGRAPH_SHARED_FUNCTIONS(X) \
  X(add) X(subtract) X(multiply) X(divide) X(multiply_add) X(negative) X(abs) X(sign) X(maximum) \
  X(minimum) X(relu) X(clip) X(where) X(equal) X(not_equal) X(less) X(less_equal) X(greater) \
  X(greater_equal) X(to_bool) X(to_float32) X(to_int32) X(to_int64) X(to_float64)
// clang-format on

enum class Function {
#define X(name) name,
  GPUGRAPH_FUNCTIONS(X) GPUGRAPH_OTHER_FUNCTIONS(X) GPUGRAPH_EPILOGUE_FUNCTIONS(X)
#undef X
};

// The elements of a formula's arrays. Its steps compute in all but the last.
enum class Type { float32, int32, int64, float64, boolean };

static constexpr Int size_of(Type type) {
  return type == Type::boolean ? 1 : type == Type::int64 || type == Type::float64 ? 8 : 4;
}

// One thread's state during one parallel loop.
struct Worker {
  float* scratch;
  Int memo;  // what the scratch memory holds from the previous task; -1 at first
};

// Channels are adjacent in memory.
struct Image {
  float* data;
  Int batch, height, width, channels;
  Int batch_stride, row_stride, pixel_stride;
};

// The output's shape says how far the window goes, so only the leading padding matters. It may
// be negative.
struct Window {
  Int height, width, stride_y, stride_x, top, left, dilation_y, dilation_x;
};

// Adds the bias and the residual, clamps, then applies the activation, the scale and the shift. As
// activations, multiply_add applies only the last two, and to_float32 nothing at all.
struct Epilogue {
  const float* bias;
  const float* residual;  // laid out like the output
  float low, high;
  Function activation;
  float parameters[3];
  float scale = 1, shift = -0.0f;
};

// A convolution, or a matmul as one of size 1x1 whose groups are the batch. A task is a slab of
// pixels by a block of weight panels.
struct Conv {
  Image x, y;  // the first group
  Window window;
  Epilogue epilogue;
  const float* weights;  // [panel][tap][input][panel width], the last panel in whole vectors
  Int x_group, y_group, weights_group, bias_group;
  Int slab, slabs, block, blocks;
  bool few_weights;  // they stay in the cache, and need no prefetching
  bool dots;         // at most a vector of outputs, whose weights are [output][tap][input]
  bool twins;        // slabs are pairs of rows, with no padding and at most half a panel of outputs
  bool backwards;    // the blocks are taken from the last to the first
};

// Winograd's tiles have `tile` outputs along each axis on which the window has several taps.
struct Tiling {
  Int tile, height, width;
};

constexpr Int kLongestWindow = 7;

// Larger transforms would round too coarsely.
static constexpr bool has_tiles(const Tiling& t) {
  const Int taps = larger(t.height, t.width);
  if ((t.tile != 2 && t.tile != 4) || taps % 2 == 0 || taps < 3) return false;
  const Int side = t.tile + taps - 1;
  return t.height == t.width ? side <= 6 : smaller(t.height, t.width) == 1 && side <= 8;
}

static constexpr Int tile_elements(const Tiling& t) {
  return (t.height > 1 ? t.height + t.tile - 1 : 1) * (t.width > 1 ? t.width + t.tile - 1 : 1);
}

// Along an axis.
static constexpr Int tile_count(Int outputs, Int tile, Int dilation) {
  return outputs / (tile * dilation) * dilation + smaller(outputs % (tile * dilation), dilation);
}

// A convolution of stride 1 over tiles. Here a slab counts tiles, and the weights have one tap for
// each element of a transformed tile.
struct Winograd {
  Conv conv;
  Tiling tiling;
  int* nonfinite;  // set if a sum was infinite or NaN
};

// Transformed tiles lie as [element][tile][channel]. An odd number of lines per element keeps the
// elements of a tile from falling into one set of the cache.
static constexpr Int plane_size(Int tiles, Int channels) {
  return round_up(tiles * channels, 2 * kLine) + kLine;
}

// Weights as [output][row][column][input] with any strides. A task transforms one panel.
struct WinogradWeights {
  const float* from;
  float* to;
  Tiling tiling;
  Int outputs, inputs, strides[4];
};

// Sums dy[pixel][output] * x[pixel + tap][input] over the pixels. A task takes one part of them,
// for a block of `rows` outputs by `columns` taps and inputs.
struct WeightGrad {
  Image x, dy;  // the first group
  Window window;
  float* sums;  // [part][group][output][tap][input]
  Int groups, x_group, dy_group;
  Int part_pixels, rows, columns;
};

// The stages before and after the product, for a 3x3 window of stride 1.
struct WinogradGrad {
  Conv conv;  // its `y` is the gradient
  Int tile;
  float *inputs, *grads;  // [element][tile][channel]
  Int input_plane, grad_plane;
  float* sums;  // [element][output][input]
  float* out;   // [output][tap][input]
  int* nonfinite;
};

// A task is a band of output rows, which is a single row if the window's rows are dilated.
struct Depthwise {
  Image x, y;
  Window window;
  Epilogue epilogue;
  const float* weights;  // [turn][tap][channel]
  Int band;
  // Channels that are mixed, a divisor of a vector's. There are as many turns, and in turn t the
  // input i of a group adds to its output (i + t + 1) % group.
  Int group;
};

// A task sums `rows` rows of `dy` into its own [tap][channel] block of `sums`.
struct DepthwiseGrad {
  Image x, dy;
  Window window;
  float* sums;
  Int rows;
};

// A task is kThinColumns columns of one batch. `a` and `y` have adjacent columns, and one of
// b_row and b_column is 1.
struct ThinMatmul {
  const float *a, *b;
  float* y;
  Epilogue epilogue;
  Int rows, depth, columns;
  Int a_batch, a_row, b_batch, b_row, b_column, y_batch, y_row;
};

enum class Pooling { max, average, exclusive_average };

// A task is one row of the output.
struct Pool {
  Image x, y;
  Window window;
  Pooling how;
};

// A task is a band of rows of `dx`, which is dense. Only max pooling reads `x`.
struct PoolGrad {
  Image x, dy, dx;
  Window window;
  Pooling how;
  Int band;
};

// Finds each channel's first extreme, or NaN, among `rows` by `columns` pixels of an image of this
// width. Pixels lie `stride` apart, and are numbered from `first`.
struct Search {
  Int stride, rows, columns, width, first;
  bool smallest;
};

// Takes from `values` where `x` has each window's first maximum. In both, a row's pixels follow
// those of the row before. A task is one row of the output.
struct PoolPick {
  Image x, values, y;
  Window window;
  bool shared;  // whether a pixel has one value for all its channels
};

// The factors of Backend.region_product, of which the wanted one is written. All but the pixels
// are dense.
struct RegionProduct {
  float* bins;
  Image pixels;
  float *downward, *sideways;
  const std::int64_t* spans;
  Int down, across, depth, channel_stride;
  bool by_position;
  int wanted;
};

// Values are numbered: the operands, then the steps' results.
struct Step {
  Function function;
  Type type;  // of its arguments, but for a condition
  int args[4];
};

// Array operands have strides in bytes.
struct Operand {
  char* data;      // null for a scalar
  char scalar[8];  // one element
  Type type;
  Int strides[kMaxRank];
};

// The last two axes are cut into blocks of block_rows by block_columns, which stay in the
// first-level cache from step to step. `result` is dense.
struct Formula {
  const Step* steps;
  int step_count, arity, rank;
  Int shape[kMaxRank];
  Int block_rows, block_columns;
  Int words;  // floats of scratch memory for an element: 2 if any value has 64 bits
  Operand result, operands[kMaxOperands];
  // Earlier steps whose values are stored too, in arrays that lie as `result` does.
  int kept_count = 0;
  int kept_steps[kMaxKept];
  char* kept[kMaxKept];
};

struct NormKernels;  // in norms.h

struct Kernels {
  const char* name;
  Int lanes, panel;  // floats in a vector, and in a row of a weight panel
  void (*conv)(const Conv&, Int task, Worker&);
  void (*winograd)(const Winograd&, Int task, Worker&);
  void (*winograd_weights)(const WinogradWeights&, Int task);
  void (*depthwise)(const Depthwise&, Int task, Worker&);
  void (*depthwise_grad)(const DepthwiseGrad&, Int task);
  void (*thin_matmul)(const ThinMatmul&, Int task);
  const NormKernels* norms;
  void (*pool)(const Pool&, Int task);
  // False if an integer was to be divided by zero.
  bool (*formula)(const Formula&, Int first_block, Int end_block, Worker&);
  double (*sum)(const float* x, Int count);
  void (*add_rows)(const float* x, Int rows, Int stride, Int columns, double* totals);
  void (*add_to)(const float* x, Int count, float* totals);
  void (*repeat)(const char* element, Int size, Int count, char* to);  // of 4 or 8 bytes
  void (*running_sums)(const float* x, Int lines, Int length, float* out);
  float (*extreme)(const float* x, Int count, bool largest);
  void (*extreme_rows)(const float* x, Int rows, Int stride, Int columns, bool largest, float* out);
  void (*search)(const Search&, const float* x, Int channels, std::int64_t* out);
  void (*pool_pick)(const PoolPick&, Int task);
  Int (*first_above)(const float* x, Int count, float limit);  // or NaN; `count` if there is none
  void (*region_product)(const RegionProduct&, Int region, Int first_channel, Int end_channel);
  void (*weight_grad)(const WeightGrad&, Int task, Worker&);
  void (*winograd_operands)(const WinogradGrad&, Int task);
  void (*winograd_sums)(const WinogradGrad&, Int task);
  void (*pool_grad)(const PoolGrad&, Int task);
  void (*transpose)(const char* from, Int from_step, char* to, Int to_step, Int rows, Int columns);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

// Built only where GPUGRAPH_BFLOAT16 is defined. One group, a dense result, and weights that hold
// pairs of inputs. The scratch memory holds plane_size(1, pairs in a window) for each pixel.
void convolve_pairs(const Conv&, Int task, Worker&);

}  // namespace gpugraph

// The Queue's convolutions and pooling.

#include "queue.h"

namespace gpugraph {
namespace {

Conv conv_of(nb::handle x, nb::handle window, nb::handle epilogue, nb::handle out) {
  Conv conv{};
  conv.x = image(x);
  conv.y = image(writable(out));
  require(conv.x.batch == conv.y.batch, "equal batches");
  conv.window = window_of(window);
  conv.epilogue = epilogue_of(epilogue, out, conv.y.channels);
  return conv;
}

// Returns the size of the transformed weights.
Int check_winograd(const Kernels& kernels, const Strided& weights, Int tile) {
  const Int* shape = weights.shape;
  const Tiling tiling{tile, shape[2], shape[3]};
  require(has_tiles(tiling) && shape[0] == 1 && shape[4] >= kernels.lanes && shape[4] <= kMaxDepth,
          "a window that has such tiles, and at least a vector of inputs");
  return tile_elements(tiling) * round_up(shape[1], kernels.lanes) * shape[4];
}

}  // namespace

bool has_bfloat16() {
#ifdef GPUGRAPH_BFLOAT16
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void Queue::pack(Object weights, Object packed) {
  const Strided from = floats(weights, 5);
  float* to = dense_floats(writable(packed), from.shape[0] * packed_size(kernels, from));
  submit(pack_task(kernels, from, to), {weights, packed});
}

void Queue::conv(Object x, Object packed, Object window, Object epilogue, Object out) {
  Conv conv = conv_of(x, window, epilogue, out);
  const Int groups = floats(packed, 2).shape[0];
  require(conv.x.channels % groups == 0 && conv.y.channels % groups == 0, "whole groups");
  conv.x_group = conv.x.channels /= groups;
  conv.y_group = conv.bias_group = conv.y.channels /= groups;
  attach_weights(kernels, conv, packed, groups);
  submit(conv_task(kernels, conv, groups), {x, packed, epilogue, out});
}

void Queue::conv_dots(Object x, Object weights, Object window, Object epilogue, Object out) {
  Conv conv = conv_of(x, window, epilogue, out);
  require(conv.y.channels <= kernels.lanes, "few outputs");
  conv.dots = true;
  conv.weights = dense_floats(
      weights, conv.y.channels * conv.window.height * conv.window.width * conv.x.channels);
  submit(conv_task(kernels, conv, 1), {x, weights, epilogue, out});
}

void Queue::conv_pairs(Object x, Object packed, Object window, Object epilogue, Object out) {
  require(has_bfloat16() && kernels.lanes == 16, "AVX-512 BF16");
  Conv conv = conv_of(x, window, epilogue, out);
  require(is_dense(conv.y), "a dense result");
  const Int depth = conv.window.height * conv.window.width * ceil_div(conv.x.channels, 2);
  conv.weights = dense_floats(packed, round_up(conv.y.channels, kernels.lanes) * depth);
#ifdef GPUGRAPH_BFLOAT16
  submit(pairs_task(kernels, conv), {x, packed, epilogue, out});
#endif
}

void Queue::winograd_pack(Object weights, Int tile, Object packed) {
  const Strided from = floats(weights, 5);
  float* to = dense_floats(writable(packed), check_winograd(kernels, from, tile));
  submit(winograd_pack_task(kernels, from, tile, to), {weights, packed});
}

void Queue::winograd(Object x, Object packed, Int tile, Object weights, Object window,
                     Object epilogue, Object out) {
  Conv conv = conv_of(x, window, epilogue, out);
  const Strided plain = floats(weights, 5);
  const Window& w = conv.window;
  require(plain.shape[1] == conv.y.channels && plain.shape[4] == conv.x.channels,
          "fitting weights");
  require(w.height == plain.shape[2] && w.width == plain.shape[3] && w.stride_y * w.stride_x == 1,
          "a fitting window of stride 1");
  conv.weights = dense_floats(packed, check_winograd(kernels, plain, tile));
  submit(winograd_task(kernels, conv, tile, plain), {x, packed, weights, epilogue, out});
}

void Queue::depthwise(Object x, Object weights, Object window, Object epilogue, Object out) {
  const Conv conv = conv_of(x, window, epilogue, out);
  require(conv.x.channels == conv.y.channels, "equal channels");
  const Int group = floats(weights, 4).shape[0];
  require(group > 0 && kernels.lanes % group == 0 && conv.y.channels % group == 0,
          "whole groups in a vector");
  const Int size = group * conv.window.height * conv.window.width * conv.y.channels;
  const float* taps = dense_floats(weights, size);
  const Depthwise job{conv.x, conv.y, conv.window, conv.epilogue, taps, 0, group};
  submit(depthwise_task(kernels, job), {x, weights, epilogue, out});
}

void Queue::depthwise_grad(Object x, Object dy, Object window, Object out) {
  const DepthwiseGrad job{image(x), image(dy), window_of(window), nullptr, 0};
  require(job.x.batch == job.dy.batch && job.x.channels == job.dy.channels, "matching images");
  float* to = dense_floats(writable(out), job.x.channels * job.window.height * job.window.width);
  submit(depthwise_grad_task(kernels, job, to), {x, dy, out});
}

void Queue::weight_grad(Object x, Object dy, Object window, Int groups, Int tile, Object out) {
  WeightGrad job{image(x), image(dy), window_of(window), nullptr, groups, 0, 0, 0, 0, 0};
  require(groups > 0 && job.x.batch == job.dy.batch && job.x.channels % groups == 0 &&
              job.dy.channels % groups == 0,
          "matching images in whole groups");
  const Int inputs = job.x_group = job.x.channels /= groups;
  const Int outputs = job.dy_group = job.dy.channels /= groups;
  const Window& w = job.window;
  job.sums = dense_floats(writable(out), groups * outputs * w.height * w.width * inputs);
  if (!tile) return submit(weight_grad_task(kernels, job), {x, dy, out});
  check_winograd(kernels, {nullptr, 4, 5, {groups, outputs, w.height, w.width, inputs}, {}}, tile);
  require(w.stride_y * w.stride_x * w.dilation_y * w.dilation_x == 1 && outputs <= kMaxDepth,
          "a plain 3x3 window");
  require(inputs % kernels.lanes == 0 && outputs % kernels.lanes == 0, "whole vectors of channels");
  submit(winograd_grad_task(kernels, job, tile), {x, dy, out});
}

void Queue::pool(Object x, Object window, Pooling how, Object out) {
  const Pool job{image(x), image(writable(out)), window_of(window), how};
  require(job.x.batch == job.y.batch && job.x.channels == job.y.channels, "matching images");
  submit(pool_task(kernels, job), {x, out});
}

void Queue::pool_grad(Object x, Object dy, Object window, Pooling how, Object out) {
  const PoolGrad job{image(x), image(dy), image(writable(out)), window_of(window), how, 0};
  require(same_shape(strided(x), strided(out)) && is_dense(job.dx) &&
              job.dy.batch == job.dx.batch && job.dy.channels == job.dx.channels,
          "matching images");
  submit(pool_grad_task(kernels, job), {x, dy, out});
}

}  // namespace gpugraph

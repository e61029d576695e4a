// Cuts the gradients of convolutions and of pooling into tasks.

#include <algorithm>

#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kOuterRows = 264;         // most rows of a block of sums
constexpr Int kLeastTasks = 16;         // a smaller result has its pixels split into parts,
constexpr Int kLeastPartPixels = 1024;  // if those are long enough to hide adding them up
constexpr Int kTasksPerThread = 4;
constexpr Int kAddedFloats = 2048;
constexpr Int kPoolBand = 16;

}  // namespace

// The parts depend on the shape alone. The blocks change no sum, so they follow cache and threads.
Task weight_grad_task(const Kernels& kernels, WeightGrad shape) {
  const Int pixels = shape.dy.batch * shape.dy.height * shape.dy.width, height = shape.dy.channels;
  const Int width = shape.window.height * shape.window.width * shape.x.channels;
  const Int size = shape.groups * height * width;
  const Int cycles = size * (pixels + 8) / kernels.lanes / 2;

  const Int blocks = shape.groups * ceil_div(height, kOuterRows) * ceil_div(width, kOuterColumns);
  const Int most_parts = larger(pixels / kLeastPartPixels, 1);
  Int wanted = 1;  // a power of two, which most thread counts divide
  while (wanted * blocks < kLeastTasks && 2 * wanted <= most_parts) wanted *= 2;
  shape.part_pixels = ceil_div(pixels, wanted);
  const Int parts = ceil_div(pixels, shape.part_pixels);

  // The panels take at most a quarter of the second-level cache.
  const Int threads = threads_for(cycles);
  Int rows = kOuterRows, tasks;
  Int columns = std::clamp<Int>(cache_floats() / 4 / kOuterDepth / 64 * 64, 64, kOuterColumns);
  while (true) {
    shape.rows = even_piece(height, rows, kTileRows);
    shape.columns = even_piece(width, columns, kernels.panel);
    tasks = parts * shape.groups * ceil_div(height, shape.rows) * ceil_div(width, shape.columns);
    if (threads == 1 || tasks >= kTasksPerThread * threads) break;
    if (shape.columns > larger(shape.rows, 64)) {
      columns = shape.columns / 2 / kernels.panel * kernels.panel;
    } else if (shape.rows > 8 * kTileRows) {
      rows = shape.rows / 2;
    } else {
      break;
    }
  }
  const Int scratch = (shape.columns + round_up(shape.rows, 3 * kernels.lanes)) * kOuterDepth;
  const Loop loop{tasks, cycles, scratch};

  return [=, &kernels] {
    Buffer buffer;
    WeightGrad job = shape;
    if (parts > 1) job.sums = buffer.reserve(parts * size);
    parallel_for(loop, [&](Int task, Worker& worker) { kernels.weight_grad(job, task, worker); });
    if (parts == 1) return;
    parallel_for({ceil_div(size, kAddedFloats), parts * size / 4, 0}, [&](Int task, Worker&) {
      const Int first = task * kAddedFloats, count = smaller(kAddedFloats, size - first);
      double totals[kAddedFloats] = {};
      kernels.add_rows(job.sums + first, parts, size, count, totals);
      std::copy_n(totals, count, shape.sums + first);
    });
  };
}

// Both images are transformed, and each element of a tile is then a weight gradient of size 1x1.
Task winograd_grad_task(const Kernels& kernels, const WeightGrad& direct, Int tile) {
  const Image &x = direct.x, &dy = direct.dy;
  const Int elements = (tile + 2) * (tile + 2), size = x.channels * dy.channels;
  const Int rows = dy.batch * ceil_div(dy.height, tile), tiles = rows * ceil_div(dy.width, tile);
  WinogradGrad shape{};
  shape.conv.x = x, shape.conv.y = dy, shape.conv.window = direct.window;
  shape.tile = tile, shape.out = direct.sums;
  shape.input_plane = plane_size(tiles, x.channels);
  shape.grad_plane = plane_size(tiles, dy.channels);

  return [=, &kernels] {
    Buffer inputs, grads, sums;
    int nonfinite = 0;
    WinogradGrad job = shape;
    job.inputs = inputs.reserve(elements * job.input_plane);
    job.grads = grads.reserve(elements * job.grad_plane);
    job.sums = sums.reserve(elements * size);
    job.nonfinite = &nonfinite;
    parallel_for({rows, elements * (job.input_plane + job.grad_plane) / 2, 0},
                 [&](Int task, Worker&) { kernels.winograd_operands(job, task); });

    WeightGrad product{};
    product.x = {job.inputs, 1, 1, tiles, direct.x.channels, 0, 0, direct.x.channels};
    product.dy = {job.grads, 1, 1, tiles, direct.dy.channels, 0, 0, direct.dy.channels};
    product.window = {1, 1, 1, 1, 0, 0, 1, 1};
    product.groups = elements, product.x_group = job.input_plane, product.dy_group = job.grad_plane;
    product.sums = job.sums;
    weight_grad_task(kernels, product)();

    parallel_for({direct.dy.channels, elements * size / 2, 0},
                 [&](Int task, Worker&) { kernels.winograd_sums(job, task); });
    // Only the direct sum puts NaN and infinity where they belong.
    if (nonfinite) weight_grad_task(kernels, direct)();
  };
}

Task pool_grad_task(const Kernels& kernels, PoolGrad job) {
  const Image& dx = job.dx;
  // Each band that meets a window searches all of it for its maximum.
  const Int least = job.how == Pooling::max ? 2 * job.window.height : 0;
  job.band = even_piece(dx.height, larger(kPoolBand, least), job.window.stride_y);
  const Loop loop{dx.batch * ceil_div(dx.height, job.band),
                  dx.batch * dx.height * dx.width * dx.channels / 2, 0};
  return [&kernels, job, loop] {
    parallel_for(loop, [&](Int task, Worker&) { kernels.pool_grad(job, task); });
  };
}

}  // namespace gpugraph

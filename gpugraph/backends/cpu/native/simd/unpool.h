// Pooling gradients. A task owns some rows of the result, and visits every window that meets them.
#pragma once

#include "vector.h"

namespace gpugraph {
namespace {

constexpr int kFewChannels = 4;

// Numbers each lane's first maximum or NaN, row by row, in a window that has been cut to the image.
INLINE Integers winners(const Image& x, const float* corner, Int height, Int width, Int count) {
  Vec best = load(corner, count);
  Integers found{}, tap{};
  for (Int i = 0; i < height; ++i) {
    for (Int j = 0; j < width; ++j, tap += 1) {
      const Vec value = load(corner + i * x.row_stride + j * x.pixel_stride, count);
      const Vec rival = best == best ? value : splat(-kInfinity);
      const Vec bar = best == best ? best : Vec{};
      found = rival <= bar ? found : tap;
      best = rival <= bar ? best : value;
    }
  }
  return found;
}

void pool_grad(const PoolGrad& job, Int task) {
  const Image x = job.x, dy = job.dy, dx = job.dx;
  const Window window = job.window;
  const Int bands = ceil_div(dx.height, job.band), n = task / bands;
  const Int first = task % bands * job.band, end = smaller(first + job.band, dx.height);
  __builtin_memset(pixel(dx, n, first, 0), 0, (end - first) * dx.width * dx.channels * 4);

  const Int first_row =
      ceil_div(larger(first + window.top - window.height + 1, 0), window.stride_y);
  for (Int row = first_row; row < dy.height; ++row) {
    const Int top = larger(row * window.stride_y - window.top, 0);
    const Int bottom = smaller(row * window.stride_y - window.top + window.height, dx.height);
    if (top >= end) break;
    for (Int column = 0; column < dy.width; ++column) {
      const Int left = larger(column * window.stride_x - window.left, 0);
      const Int width =
          smaller(column * window.stride_x - window.left + window.width, dx.width) - left;
      if (width <= 0 || bottom <= top) continue;
      for (Int c = 0; c < dx.channels; c += kLanes) {
        const Int count = dx.channels - c;
        const Vec grad = load(pixel(dy, n, row, column) + c, count);
        auto spread = [&](auto share) __attribute__((always_inline)) {
          for (Int i = larger(top, first); i < smaller(bottom, end); ++i) {
            float* to = pixel(dx, n, i, left) + c;
            for (Int j = 0; j < width; ++j) {
              float* at = to + j * dx.pixel_stride;
              const Vec part = share(std::int32_t((i - top) * width + j));
              // A load would wait for the last partial store that it overlaps.
              if (dx.channels > kFewChannels) {
                store(at, load(at, count) + part, count);
              } else {
                UNROLL for (int k = 0; k < kFewChannels; ++k) {
                  if (k < count) at[k] += part[k];
                }
              }
            }
          }
        };
        if (job.how == Pooling::max) {
          const Integers won = winners(x, pixel(x, n, top, left) + c, bottom - top, width, count);
          spread([&](std::int32_t tap) { return won == tap ? grad : Vec{}; });
        } else {
          const bool whole = job.how == Pooling::average;
          const Vec share =
              grad / float(whole ? window.height * window.width : (bottom - top) * width);
          spread([&](std::int32_t) { return share; });
        }
      }
    }
  }
}

}  // namespace
}  // namespace gpugraph

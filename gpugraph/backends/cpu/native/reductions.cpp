// Shares pooling and sums among threads.

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kTaskElements = 16384, kColumns = 512, kMostParts = 64;

// So short that a kernel's call for each would cost more than its elements.
bool has_short_rows(const Strided& x, Int longest) {
  return x.shape[0] == 1 && x.shape[3] == 1 && x.shape[2] <= longest;
}

template <class Fold>
Task short_rows_task(const Strided& x, float* out, Fold fold) {
  const Int rows = x.shape[1], length = x.shape[2], step = kTaskElements / length;
  return [=, data = x.floats()] {
    parallel_for({ceil_div(rows, step), rows * (length + 2), 0}, [&](Int task, Worker&) {
      const Int end = smaller((task + 1) * step, rows);
      for (Int k = task * step; k < end; ++k) out[k] = fold(data + k * length, length);
    });
  };
}

}  // namespace

Task pool_task(const Kernels& kernels, const Pool& job) {
  const Int rows = job.y.batch * job.y.height;
  const Int reads = rows * job.y.width * job.y.channels * job.window.height * job.window.width;
  return [&kernels, job, loop = Loop{rows, reads / 4, 0}] {
    parallel_for(loop, [&](Int task, Worker&) { kernels.pool(job, task); });
  };
}

// x is [layers, kept, rows, columns], and the result [kept, columns].
Task sum_task(const Kernels& kernels, const Strided& x, double divisor, float* out) {
  if (has_short_rows(x, 31)) {
    return short_rows_task(x, out, [=](const float* row, Int length) {
      return float(std::accumulate(row, row + length, 0.0) / divisor);
    });
  }
  const Int layers = x.shape[0], kept = x.shape[1], rows = x.shape[2], columns = x.shape[3];
  const Int terms = layers * rows, results = kept * columns;

  // A task sums one part of the terms for a block of results. Terms are split only if the blocks
  // are too few to share, and by the shape alone.
  const Int width = smaller(columns, kColumns), across = ceil_div(columns, width);
  const Int height = std::clamp<Int>(kTaskElements / (terms * width), 1, kept);
  const Int blocks = ceil_div(kept, height) * across;
  const Int most_parts =
      std::clamp<Int>(terms * width / kTaskElements, 1, ceil_div(kMostParts, blocks));
  const Int part_terms = ceil_div(terms, most_parts), parts = ceil_div(terms, part_terms);
  const float* data = x.floats();

  return [=, &kernels] {
    std::vector<double> partial(parts > 1 ? parts * results : 0);
    parallel_for({parts * blocks, terms * results / 2, 0}, [&](Int task, Worker&) {
      const Int part = task / blocks, top = task % blocks / across * height;
      const Int left = task % across * width, count = smaller(width, columns - left);
      const Int end = smaller((part + 1) * part_terms, terms);
      for (Int k = top; k < smaller(top + height, kept); ++k) {
        double totals[kColumns];
        std::fill_n(totals, count, 0.0);
        for (Int term = part * part_terms, run; term < end; term += run) {
          const Int layer = term / rows, row = term % rows;
          const float* from = data + ((layer * kept + k) * rows + row) * columns + left;
          run = smaller(rows - row, end - term);
          if (columns == 1) {
            totals[0] += kernels.sum(from, run);
          } else {
            kernels.add_rows(from, run, columns, count, totals);
          }
        }
        const Int first = k * columns + left;
        if (parts > 1) {
          std::copy_n(totals, count, &partial[part * results + first]);
        } else {
          for (Int j = 0; j < count; ++j) out[first + j] = float(totals[j] / divisor);
        }
      }
    });
    for (Int i = 0; parts > 1 && i < results; ++i) {
      double total = 0;
      for (Int part = 0; part < parts; ++part) total += partial[part * results + i];
      out[i] = float(total / divisor);
    }
  };
}

// Shaped as for a sum. A task takes a block of results.
Task extreme_task(const Kernels& kernels, const Strided& x, bool largest, float* out) {
  if (has_short_rows(x, 6)) {
    return short_rows_task(x, out, [sign = largest ? 1.0f : -1.0f](const float* row, Int length) {
      float best = -kInfinity;
      bool unordered = false;
      for (Int i = 0; i < length; ++i) {
        best = std::max(best, sign * row[i]);
        unordered |= row[i] != row[i];
      }
      return unordered ? std::numeric_limits<float>::quiet_NaN() : sign * best;
    });
  }
  const Int layers = x.shape[0], kept = x.shape[1], rows = x.shape[2], columns = x.shape[3];
  const Int width = smaller(columns, kColumns), across = ceil_div(columns, width);
  const Int height = std::clamp<Int>(kTaskElements / (layers * rows * width), 1, kept);
  const Loop loop{ceil_div(kept, height) * across, x.size() / 4, 0};
  const float* data = x.floats();

  return [=, &kernels] {
    parallel_for(loop, [&](Int task, Worker&) {
      const Int top = task / across * height, left = task % across * width;
      const Int count = smaller(width, columns - left);
      for (Int k = top; k < smaller(top + height, kept); ++k) {
        float* best = out + k * columns + left;
        std::fill_n(best, count, largest ? -kInfinity : kInfinity);
        for (Int layer = 0; layer < layers; ++layer) {
          const float* from = data + (layer * kept + k) * rows * columns + left;
          if (columns > 1) {
            kernels.extreme_rows(from, rows, columns, count, largest, best);
          } else if (const float value = kernels.extreme(from, rows, largest);
                     (largest ? value > *best : value < *best) || value != value) {
            *best = value;
          }
        }
      }
    });
  };
}

}  // namespace gpugraph

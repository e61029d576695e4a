// Queue's searches for extremes, running totals, and products over regions.

#include <algorithm>
#include <bit>
#include <climits>

#include "queue.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kTaskElements = 16384, kLines = 8, kSearchColumns = 1024, kRegionChannels = 64;

// Calls body(first, end, worker) for runs of `count` items, each of about `cycles`.
template <class Body>
void in_runs(Int count, Int cycles, Int scratch, const Body& body) {
  const Int step = ceil_div(kTaskElements, larger(cycles, 1));
  parallel_for({ceil_div(count, step), count * cycles, scratch}, [&](Int task, Worker& worker) {
    body(task * step, smaller((task + 1) * step, count), worker);
  });
}

// Keys ascend as values descend from NaN, and then as positions ascend.
std::uint64_t key_of(float value, Int position) {
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(value + 0.0f);
  const std::uint32_t rank = value != value ? 0 : bits >> 31 ? bits : bits ^ 0x7FFFFFFFu;
  return std::uint64_t(rank) << 32 | std::uint64_t(position);
}

// Whenever `room` candidates have gathered, the best `count` stay and raise the bar for the rest.
void largest_of_row(const Kernels& kernels, const float* x, Int length, Int count, Int room,
                    std::uint64_t* keys, std::int64_t* out) {
  Int held = 0, i = 0;
  for (; i < room; ++i) keys[held++] = key_of(x[i], i);
  while (true) {
    std::nth_element(keys, keys + count - 1, keys + held);
    const float bar = x[std::uint32_t(keys[count - 1])];
    if (i == length || bar != bar) break;
    for (held = count; held < room && i < length;) {
      if (x[i] <= bar) i += kernels.first_above(x + i, length - i, bar);
      if (i < length) keys[held++] = key_of(x[i], i), ++i;
    }
  }
  std::sort(keys, keys + count);
  for (Int k = 0; k < count; ++k) out[k] = std::uint32_t(keys[k]);
}

// Several lines at a time hide the wait for each one's last total.
template <class Total, class Combine>
Task running_task(const Strided& x, float* to, Combine combine) {
  const Int length = x.shape[1], inner = x.shape[2], lines = x.shape[0] * inner;
  if ((inner == 1 && length < kLine) || lines < kLines) {
    return [=, from = x.floats()] {
      in_runs(lines, 2 * length, 0, [&](Int line, Int end, Worker&) {
        for (; line < end; ++line) {
          Int at = inner == 1 ? line * length : line / inner * length * inner + line % inner;
          Total total = to[at] = from[at];
          for (Int k = 1; k < length; ++k) {
            at += inner;
            to[at] = float(total = combine(total, from[at]));
          }
        }
      });
    };
  }
  return [=, from = x.floats()] {
    in_runs(ceil_div(lines, kLines), kLines * length, 0, [&](Int first, Int end, Worker&) {
      for (Int group = first; group < end; ++group) {
        Int starts[kLines];
        Total totals[kLines];
        for (Int k = 0; k < kLines; ++k) {
          // A short group takes its last line several times.
          const Int line = smaller(group * kLines + k, lines - 1);
          starts[k] = line / inner * length * inner + line % inner;
          totals[k] = to[starts[k]] = from[starts[k]];
        }
        for (Int at = inner; at < length * inner; at += inner) {
#pragma GCC unroll 8
          for (Int k = 0; k < kLines; ++k) {
            to[starts[k] + at] = float(totals[k] = combine(totals[k], from[starts[k] + at]));
          }
        }
      }
    });
  };
}

void check_spans(const RegionProduct& job, Int regions) {
  const std::int64_t* range = job.spans;
  for (Int region = 0; region < regions; ++region) {
    bool inside = range[0] >= 0 && range[0] < job.pixels.batch;
    range += 6;
    for (Int i = 0; i < job.down + job.across; ++i, range += 2) {
      inside &= range[0] >= 0 && range[1] <= (i < job.down ? job.pixels.height : job.pixels.width);
    }
    if (!inside) throw Refusal("OutOfRangeError", "a region's bins must lie within its image");
  }
}

}  // namespace

void Queue::argmax(Object x, bool smallest, Object out) {
  const Strided from = floats(x, 3);
  const Int length = from.shape[1], inner = from.shape[2], across = ceil_div(inner, kSearchColumns);
  const float* data = dense_floats(x, from.size());
  std::int64_t* to = dense_integers(writable(out), from.shape[0] * inner);
  require(length <= INT32_MAX, "an axis that int32 can count");
  auto task = [=, &kernels = kernels, blocks = from.shape[0] * across] {
    const Search job{inner, 1, length, 0, 0, smallest};
    in_runs(blocks, length * smaller(inner, kSearchColumns) / 4, 0, [&](Int at, Int end, Worker&) {
      for (; at < end; ++at) {
        const Int outer = at / across, left = at % across * kSearchColumns;
        kernels.search(job, data + outer * length * inner + left,
                       smaller(kSearchColumns, inner - left), to + outer * inner + left);
      }
    });
  };
  submit(task, {x, out});
}

void Queue::region_argmax(Object pixels, Object windows, Int width, Object out) {
  const Strided from = floats(pixels, 2);
  const Int total = from.shape[0], channels = from.shape[1], count = strided(windows).size() / 3;
  const float* data = dense_floats(pixels, from.size());
  const std::int64_t* sizes = dense_integers(windows, 3 * count);
  std::int64_t* to = dense_integers(writable(out), count * channels);
  require(count > 0 && total <= INT32_MAX && width >= 0 && width <= INT32_MAX, "int32 positions");
  auto task = [=, &kernels = kernels] {
    Int area = 0;
    for (const std::int64_t* w = sizes; w < sizes + 3 * count; w += 3) {
      if (w[1] <= 0 || w[2] <= 0) continue;
      if (w[0] < 0 || larger(w[0], larger(w[1], w[2])) > total ||
          w[0] + (w[1] - 1) * width + w[2] > total) {
        throw Refusal("OutOfRangeError", "a window must lie within the pixels");
      }
      area += w[1] * w[2];
    }
    in_runs(count, (area / count / 4 + 1) * channels, 0, [&](Int at, Int end, Worker&) {
      for (; at < end; ++at) {
        const std::int64_t* w = sizes + 3 * at;
        if (w[1] <= 0 || w[2] <= 0) {
          std::fill_n(to + at * channels, channels, -1);
          continue;
        }
        kernels.search({channels, w[1], w[2], width, w[0], false}, data + w[0] * channels, channels,
                       to + at * channels);
      }
    });
  };
  submit(task, {pixels, windows, out});
}

void Queue::pool_pick(Object x, Object values, Object window, Object out) {
  const Image from = image(x), to = image(writable(out));
  const Strided other = floats(values, 4);
  const Window w = window_of(window);
  require(is_dense(from) && same_shape(strided(x), other) && from.batch == to.batch &&
              from.channels == to.channels && from.height * from.width <= INT32_MAX,
          "a dense image, and values and a result that match it");
  const bool shared = other.strides[1] == 0;
  require((shared || adjacent(other, 1)) && (from.height == 1 || from.width == 1 ||
                                             other.strides[2] == from.width * other.strides[3]),
          "values with even pixels, whose channels are adjacent or the same");
  PoolPick job{from, from, to, w, shared};
  job.x.pixel_stride = from.channels;
  job.values.data = other.floats();
  job.values.batch_stride = other.float_stride(0);
  job.values.row_stride = other.float_stride(2);
  job.values.pixel_stride = other.float_stride(from.width == 1 ? 2 : 3);
  const Int rows = to.batch * to.height;
  const Loop loop{rows, rows * to.width * to.channels * w.height * w.width / 2, 0};
  auto task = [=, &kernels = kernels] {
    parallel_for(loop, [&](Int row, Worker&) { kernels.pool_pick(job, row); });
  };
  submit(task, {x, values, out});
}

void Queue::largest(Object x, Int count, Object out) {
  const Strided from = floats(x, 2);
  const Int rows = from.shape[0], length = from.shape[1];
  require(count > 0 && count <= length && length <= INT32_MAX, "a count within the rows");
  const float* data = dense_floats(x, from.size());
  std::int64_t* to = dense_integers(writable(out), rows * count);
  const Int room = smaller(2 * count + 8, length);
  auto task = [=, &kernels = kernels] {
    in_runs(rows, length / 4 + 200 * count, 2 * room, [&](Int row, Int end, Worker& worker) {
      for (; row < end; ++row) {
        largest_of_row(kernels, data + row * length, length, count, room,
                       reinterpret_cast<std::uint64_t*>(worker.scratch), to + row * count);
      }
    });
  };
  submit(task, {x, out});
}

void Queue::running(Object x, bool least, Object out) {
  const Strided from = floats(x, 3);
  dense_floats(x, from.size());
  float* to = dense_floats(writable(out), from.size());
  auto lower = [](float total, float next) { return next < total || next != next ? next : total; };
  auto sum = [](double total, float value) { return total + value; };
  const bool in_squares = from.shape[2] == 1 && from.shape[0] >= kLines && from.shape[1] >= kLine;
  auto along_rows = [=, &kernels = kernels] {
    const Int lines = from.shape[0], length = from.shape[1], lanes = kernels.lanes;
    in_runs(ceil_div(lines, lanes), lanes * length / 2, 0, [&](Int first, Int end, Worker&) {
      for (Int line = first * lanes; line < end * lanes; line += lanes) {
        kernels.running_sums(from.floats() + line * length, smaller(lanes, lines - line), length,
                             to + line * length);
      }
    });
  };
  submit(least        ? running_task<float>(from, to, lower)
         : in_squares ? Task(along_rows)
                      : running_task<double>(from, to, sum),
         {x, out});
}

void Queue::region_product(nb::tuple factors, Object spans, int wanted) {
  require(factors.size() == 4 && wanted >= 0 && wanted < 4, "four factors, of which one is wanted");
  const nb::object result = factors[wanted];
  const Strided bins = floats(factors[0], 4), x = floats(factors[1], 4);
  const Int regions = bins.shape[0], down = bins.shape[1], across = bins.shape[2];
  const Int depth = bins.shape[3], size = strided(result).size();
  require(x.shape[3] == depth || x.shape[3] == depth * down * across, "channels for the bins");
  float* out = dense_floats(writable(result), size);
  const RegionProduct job{
      dense_floats(factors[0], bins.size()),
      {x.floats(), x.shape[0], x.shape[1], x.shape[2], x.shape[3], x.float_stride(0),
       x.float_stride(1), x.float_stride(2)},
      dense_floats(factors[2], regions * down * x.shape[1]),
      dense_floats(factors[3], regions * across * x.shape[2]),
      dense_integers(spans, regions * 2 * (3 + down + across)),
      down, across, depth, x.float_stride(3), x.shape[3] != depth, wanted};
  auto task = [=, &kernels = kernels, cycles = 4 * bins.size()] {
    check_spans(job, regions);
    if (wanted) std::fill_n(out, size, 0.0f);
    if (wanted != 1) {
      parallel_for({regions, cycles, 0},
                   [&](Int region, Worker&) { kernels.region_product(job, region, 0, depth); });
      return;
    }
    // Regions overlap, so a task owns some channels of them all.
    parallel_for({ceil_div(depth, kRegionChannels), cycles, 0}, [&](Int block, Worker&) {
      const Int first = block * kRegionChannels, end = smaller(first + kRegionChannels, depth);
      for (Int region = 0; region < regions; ++region) {
        kernels.region_product(job, region, first, end);
      }
    });
  };
  submit(task, {factors, spans});
}

}  // namespace gpugraph

// Gathering and scattering of rows.

#include <algorithm>
#include <cstring>

#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kTaskBytes = 1 << 16, kMostScans = 8;

Int position(const Strided& index, Int layer, Int k) {
  const char* at = index.data + layer * index.strides[0] + k * index.strides[1];
  return index.itemsize == 4 ? *reinterpret_cast<const std::int32_t*>(at)
                             : *reinterpret_cast<const std::int64_t*>(at);
}

Int checked(Int at, Int length, const std::string& what) {
  if (at >= 0 && at < length) return at;
  throw Refusal("OutOfRangeError", what + " must lie in [0, " + std::to_string(length) +
                                       "), but holds " + std::to_string(at));
}

template <class Id>
Id id_at(const char* at) {
  return *reinterpret_cast<const Id*>(at);
}

// Whether any of a run of ids lies outside [0, length). Without a branch, the loop is vectorised.
template <class Id>
bool strays(const char* ids, Int count, Int stride, Int length) {
  std::uint64_t signs = 0;
  auto look = [&](Int step) {
    for (Int k = 0; k < count; ++k) {
      const std::uint64_t id = std::int64_t(id_at<Id>(ids + k * step));
      signs |= id | (length - 1 - id);
    }
  };
  stride == sizeof(Id) ? look(sizeof(Id)) : look(stride);
  return signs >> 63;
}

void check_range(const Strided& index, Int length, const std::string& what) {
  Int layers = index.strides[0] ? index.shape[0] : 1, count = index.shape[1];
  const Int stride = count == 1 ? index.strides[0] : index.strides[1];
  if (index.strides[0] == count * stride) count *= layers, layers = 1;
  const auto any = index.itemsize == 4 ? strays<std::int32_t> : strays<std::int64_t>;
  for (Int layer = 0; layer < layers; ++layer) {
    if (!any(index.data + layer * index.strides[0], count, stride, length)) continue;
    for (Int i = 0; i < index.size(); ++i) {
      checked(position(index, i / index.shape[1], i % index.shape[1]), length, what);
    }
  }
}

// Rows [first, end) of the result. `Bytes` is their size, or 0 if it is not a common one.
template <class Id, Int Bytes>
void gather_rows(const Strided& x, const Strided& index, char* out, Int first, Int end) {
  const Int bytes = Bytes ? Bytes : x.shape[2] * x.itemsize, count = index.shape[1];
  const Int step = x.strides[1], id_step = index.strides[1];
  for (Int row = first, layer = first / count, k = first % count; row < end; ++layer, k = 0) {
    const char* table = x.data + layer * x.strides[0];
    const char* ids = index.data + layer * index.strides[0];
    for (const Int stop = smaller(end, row + count - k); row < stop; ++row, ++k) {
      std::memcpy(out + row * bytes, table + id_at<Id>(ids + k * id_step) * step, bytes);
    }
  }
}

template <class Id>
auto gather_of(Int bytes) {
  return bytes == 4    ? gather_rows<Id, 4>
         : bytes == 8  ? gather_rows<Id, 8>
         : bytes == 16 ? gather_rows<Id, 16>
                       : gather_rows<Id, 0>;
}

// Rows [first, end) of layers [top, bottom). Integers are unsigned, so that their sums wrap.
template <class Number>
void scatter_rows(const Kernels& kernels, const Strided updates, const Strided index, Int top,
                  Int bottom, Int first, Int end, Int length, char* out) {
  const Int width = updates.shape[2];
  Number* rows = reinterpret_cast<Number*>(out) + top * length * width;
  const bool whole = end - first == length;
  if (whole) std::fill_n(rows, (bottom - top) * length * width, Number(0));
  if (whole && width == 1) {
    for (Int layer = top; layer < bottom; ++layer, rows += length) {
      const char* from = updates.data + layer * updates.strides[0];
      for (Int k = 0; k < updates.shape[1]; ++k, from += updates.strides[1]) {
        rows[position(index, layer, k)] += *reinterpret_cast<const Number*>(from);
      }
    }
    return;
  }
  for (Int layer = top; layer < bottom; ++layer, rows += length * width) {
    if (!whole) std::fill(rows + first * width, rows + end * width, Number(0));
    for (Int k = 0; k < updates.shape[1]; ++k) {
      const Int row = position(index, layer, k);
      if (row < first || row >= end) continue;
      const auto* from = reinterpret_cast<const Number*>(updates.data + layer * updates.strides[0] +
                                                         k * updates.strides[1]);
      if constexpr (std::is_same_v<Number, float>) {
        if (width >= kLine) {
          kernels.add_to(from, width, rows + row * width);
          continue;
        }
      }
      for (Int j = 0; j < width; ++j) rows[row * width + j] += from[j];
    }
  }
}

}  // namespace

std::vector<std::int64_t> checked_labels(const Strided& index, Int length, std::int64_t ignored,
                                         const std::string& what) {
  std::vector<std::int64_t> labels(index.shape[1]);
  for (Int k = 0; k < index.shape[1]; ++k) {
    const Int at = position(index, 0, k);
    labels[k] = at == ignored ? at : checked(at, length, what);
  }
  return labels;
}

Task gather_task(const Strided& x, const Strided& index, const std::string& what, char* out) {
  const Int rows = index.size(), bytes = x.shape[2] * x.itemsize;
  const Int step = ceil_div(kTaskBytes, bytes);
  const auto gather =
      index.itemsize == 4 ? gather_of<std::int32_t>(bytes) : gather_of<std::int64_t>(bytes);
  return [=] {
    check_range(index, x.shape[1], what);
    parallel_for({ceil_div(rows, step), rows * (bytes / 8 + 2), 0}, [&](Int task, Worker&) {
      gather(x, index, out, task * step, smaller((task + 1) * step, rows));
    });
  };
}

Task gather_joined_task(const std::vector<Strided>& tables, const Strided& index,
                        const std::string& what, char* out) {
  const Int rows = index.size(), bytes = tables[0].shape[1] * tables[0].itemsize;
  const Int step = ceil_div(kTaskBytes, bytes);
  std::vector<Int> starts{0};
  for (const Strided& table : tables) starts.push_back(starts.back() + table.shape[0]);
  return [=] {
    check_range(index, starts.back(), what);
    parallel_for({ceil_div(rows, step), rows * (bytes / 8 + 8), 0}, [&](Int task, Worker&) {
      for (Int k = task * step; k < smaller((task + 1) * step, rows); ++k) {
        const Int row = position(index, 0, k);
        const Int own = std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
        const char* from = tables[own].data + (row - starts[own]) * tables[own].strides[0];
        std::memcpy(out + k * bytes, from, bytes);
      }
    });
  };
}

// A task owns some rows of the result, and looks through the index for the updates to them.
Task scatter_add_task(const Kernels& kernels, const Strided& updates, const Strided& index,
                      Int length, const std::string& what, bool integers, char* out) {
  const Int layers = updates.shape[0], count = updates.shape[1], width = updates.shape[2];
  const Int cycles = layers * (length + count) * (width / 2 + 1);
  // Narrow rows cost less to add than to pass over, and threads would share their cache lines.
  const Int most_scans = width < kLine ? 1 : kMostScans;
  const Int scans = std::clamp<Int>(threads_for(cycles) / layers, 1, most_scans);
  const Int step = ceil_div(length, scans), pieces = ceil_div(length, step);
  const Int together = ceil_div(kTaskBytes / 8, cycles / layers);  // layers in a task
  const auto scatter = !integers               ? scatter_rows<float>
                       : updates.itemsize == 4 ? scatter_rows<std::uint32_t>
                                               : scatter_rows<std::uint64_t>;
  return [=, &kernels] {
    check_range(index, length, what);
    parallel_for({ceil_div(layers, together) * pieces, cycles, 0}, [&](Int task, Worker&) {
      const Int top = task / pieces * together, first = task % pieces * step;
      scatter(kernels, updates, index, top, smaller(top + together, layers), first,
              smaller(first + step, length), length, out);
    });
  };
}

// A hash table finds the first row with each id. One thread sums, so the order is fixed.
Task merge_rows_task(const std::int64_t* ids, const Strided& rows, Int length,
                     std::int64_t* distinct, float* sums) {
  const Int count = rows.shape[0], width = rows.shape[1];
  int bits = 1;
  while (Int(1) << bits < 2 * count) ++bits;
  return [=] {
    const size_t mask = (size_t(1) << bits) - 1;
    std::vector<Int> firsts(mask + 1, -1);
    for (Int k = 0; k < count; ++k) {
      const std::int64_t id = ids[k];
      Int first = -1;
      if (id >= 0 && id < length) {
        size_t slot = std::uint64_t(id) * 0x9E3779B97F4A7C15u >> (64 - bits);
        while (firsts[slot] >= 0 && ids[firsts[slot]] != id) slot = (slot + 1) & mask;
        if (firsts[slot] < 0) firsts[slot] = k;
        first = firsts[slot];
      }
      const float* from = rows.floats() + k * rows.float_stride(0);
      distinct[k] = first == k ? id : -1;
      if (first == k) {
        std::copy_n(from, width, sums + k * width);
        continue;
      }
      std::fill_n(sums + k * width, width, 0.0f);
      if (first < 0) continue;
      for (Int j = 0; j < width; ++j) sums[first * width + j] += from[j];
    }
  };
}

Task put_rows_task(const std::int64_t* ids, const Strided& rows, const Strided& table) {
  const Int count = rows.shape[0], bytes = rows.shape[1] * rows.itemsize;
  const Int step = ceil_div(kTaskBytes, bytes);
  return [=] {
    parallel_for({ceil_div(count, step), count * (bytes / 8 + 2), 0}, [&](Int task, Worker&) {
      for (Int k = task * step; k < smaller((task + 1) * step, count); ++k) {
        if (ids[k] < 0 || ids[k] >= table.shape[0]) continue;
        std::memcpy(table.data + ids[k] * table.strides[0], rows.data + k * rows.strides[0], bytes);
      }
    });
  };
}

}  // namespace gpugraph

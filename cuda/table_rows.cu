// The rows of a sparse gradient: merging those of one id, and putting rows into a table.
//
// Merging walks the ids in stable sorted `order`. The thread at the first of several equal ids adds
// all their rows, so it needs no atomics and rounds the same way on every run.
//
// Value  the type of the rows
// MERGE  whether `out` gets the sums, each at the first place of its id, or is the table
// WIDTH  elements per thread, along a row
#include "functions.cuh"
#include "index.cuh"

struct Args {
  const i64* ids;
  const i64* order;
  const Value* rows;
  i64* kept;
  Value* out;
  i64 length;
  Index count, picks, inner, id_stride;
  Divisor packs;
  Index row_strides[2], out_stride;
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  Index k = thread_number();
  if (k >= a.count) return;
  const Index b = a.packs.peel(k) * WIDTH, own = MERGE ? Index(a.order[k]) : k;
  const i64 id = a.ids[own * a.id_stride];
  const bool inside = id >= 0 && id < a.length;
  const Value* rows = a.rows + b * a.row_strides[1];

  if constexpr (MERGE) {
    const bool first = inside && (k == 0 || a.ids[Index(a.order[k - 1]) * a.id_stride] != id);
    if (b == 0) a.kept[own] = first ? id : -1;
    if (a.inner == 0) return;
    auto total = splat<WIDTH>(Wide<Value>(0));
    for (Index j = k; first && j < a.picks; ++j) {
      const Index other = a.order[j];
      if (a.ids[other * a.id_stride] != id) break;
      const auto row = load_wide<WIDTH>(rows + other * a.row_strides[0]);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) total[i] = fn::add(total[i], row[i]);
    }
    store(a.out + (own * a.out_stride + b), convert_all<Value>(total));
  } else if (inside && a.inner > 0) {
    store(a.out + (Index(id) * a.out_stride + b), load<WIDTH>(rows + own * a.row_strides[0]));
  }
}

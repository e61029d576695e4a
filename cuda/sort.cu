// One pass of a stable merge sort of each row's positions. A thread finds where one element goes.
//
// The first pass (`previous` is null) sorts runs of `run` elements by counting. Each later pass
// merges pairs of sorted runs by binary search. Of each run that it makes, a pass keeps the first
// `room`, so that rows shrink where only the first few positions are wanted.
//
// Value  the type of the keys
#include "index.cuh"

struct Args {
  const Value* x;
  const i64* previous;
  i64* out;
  Index count, run, room, out_length, row_stride, stride;
  Divisor length;
  bool descending;
};

struct Row {
  const Value* keys;
  Index stride;
  bool descending;

  INLINE Wide<Value> key(Index position) const { return widen(keys[position * stride]); }

  INLINE bool precedes(Index other, Index own, Wide<Value> own_key) const {
    const auto other_key = key(other);
    const bool larger = above(other_key, own_key), smaller = above(own_key, other_key);
    return larger || smaller ? larger == descending : other < own;
  }
};

KERNEL __launch_bounds__(THREADS, 4) NAME(const Args a) {
  await_earlier_kernels();
  Index line = thread_number();
  if (line >= a.count) return;
  const Index i = a.length.peel(line), length = a.length.value;
  const Row row{a.x + line * a.row_stride, a.stride, a.descending};
  const Index start = i & ~(a.run - 1);  // `run` is a power of two
  i64* out = a.out + line * a.out_length;

  if (!a.previous) {
    const auto key = row.key(i);
    const Index end = lesser(start + a.run, length);
    Index rank = 0;
    for (Index other = start; other < end; ++other) rank += row.precedes(other, i, key);
    if (rank < a.room) out[start / a.run * a.room + rank] = i;
    return;
  }

  const i64* previous = a.previous + line * length;
  const Index own = previous[i], sibling = start ^ a.run;
  const auto key = row.key(own);
  Index low = 0, high = lesser(a.run, length - sibling);
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (row.precedes(previous[sibling + middle], own, key)) low = middle + 1;
    else high = middle;
  }
  const Index rank = i - start + low;
  if (rank < a.room) out[start / a.run / 2 * a.room + rank] = own;
}

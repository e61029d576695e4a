// Running sums or minima along the middle one of three dense axes. A thread takes a piece of a line.
//
// The host first has the pieces' totals found, and runs along those, for each piece to start from.
//
// Value     float, or double for totals
// FUNCTION  add or minimum
// TOTALS    whether to store only the total of each piece
// PIECE     its length
#include "functions.cuh"
#include "index.cuh"

struct Args {
  const Value* x;
  double* totals;  // [outer, pieces, inner]: written if TOTALS; else running, or null for one piece
  Value* out;
  Index count, length;
  Divisor inner, pieces;
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number(), stride = a.inner.value;
  if (thread >= a.count) return;
  Index outer = thread;
  const Index column = a.inner.peel(outer), start = a.pieces.peel(outer) * PIECE;
  const Index first = (outer * a.length + start) * stride + column;
  const Index length = lesser<Index>(PIECE, a.length - start);
  double total = a.x[first];
  if (!TOTALS && start) total = fn::FUNCTION(a.totals[thread - stride], total);
  for (Index i = 0; i < length; ++i) {
    if (i) total = fn::FUNCTION(total, double(a.x[first + i * stride]));
    if (!TOTALS) a.out[first + i * stride] = total;
  }
  if (TOTALS) a.totals[thread] = total;
}

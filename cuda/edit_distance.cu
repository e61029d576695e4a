// Levenshtein's distance, with a block for each pair of sequences.
//
// The distances between prefixes whose lengths have one sum need only the two diagonals before
// theirs, so the threads share a diagonal and wait for each other after it.
#include "functions.cuh"
#include "index.cuh"

struct Args {
  const i64* hyps;  // [batch, steps], dense
  const i64* refs;  // [batch, width], dense
  const i64* hyps_lengths;
  const i64* refs_lengths;
  float* out;
  int* diagonals;  // scratch: [batch, 3, width + 1]
  Index steps, width;
};

INLINE Index clamped(i64 length, i64 most) { return lesser(fn::maximum<i64>(length, 0), most); }

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index b = blockIdx.x;
  const Index m = clamped(a.hyps_lengths[b], a.steps), n = clamped(a.refs_lengths[b], a.width);
  const i64 *guess = a.hyps + b * a.steps, *truth = a.refs + b * a.width;
  int* now = a.diagonals + 3 * b * (a.width + 1);
  int *last = now + a.width + 1, *older = last + a.width + 1;
  for (Index sum = 0; sum <= m + n; ++sum) {
    int* spare = older;
    older = last, last = now, now = spare;
    for (Index j = (sum > m ? sum - m : 0) + threadIdx.x; j <= lesser(sum, n); j += THREADS) {
      const Index i = sum - j;
      int cost = sum;
      if (i && j) {
        const int replaced = older[j - 1] + (guess[i - 1] != truth[j - 1]);
        cost = lesser(lesser(last[j], last[j - 1]) + 1, replaced);
      }
      now[j] = cost;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) a.out[b] = now[n];
}

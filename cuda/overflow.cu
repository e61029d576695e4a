// Complains of the overflows in a float16 product that a library has stored, as `narrowed` does for
// ours. An infinite result is one unless an infinite operand explains it. All arrays are dense.
//
// Bias, Residual  each is half or float
#include "complaint.cuh"

constexpr int WIDTH = 8;

struct Args {
  const half* out;
  const half* a;
  const half* b;
  const Bias* bias;
  const Residual* residual;
  Complaint* complaint;
  int what;
  Index packs, a_size, b_size, columns, threads;
};

using Votes = Pack<int, THREADS / 32>;

template <class T> INLINE bool is_infinite(T x) { return ::fabs(widen(x)) == highest<float>(); }

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Votes, votes);
  const auto any = [&](int vote) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) vote |= __shfl_xor_sync(~0u, vote, bit);
    if (threadIdx.x % 32 == 0) votes[threadIdx.x / 32] = vote;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREADS / 32; ++i) vote |= votes[i];
    __syncthreads();
    return vote != 0;
  };

  bool found = false;
  for (Index pack = Index(blockIdx.x) * THREADS + threadIdx.x; pack < a.packs; pack += a.threads) {
    const auto results = load_wide<WIDTH>(a.out + pack * WIDTH);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const Index at = pack * WIDTH + i;
      if (is_infinite(results[i]))
        found |= !(a.bias && is_infinite(a.bias[at % a.columns])) &&
                 !(a.residual && is_infinite(a.residual[at]));
    }
  }
  if (!any(found)) return;

  // Only a run that has gone wrong comes here, so each such block may read the factors whole.
  bool explained = false;
  for (Index i = threadIdx.x; i < a.a_size; i += THREADS) explained |= is_infinite(a.a[i]);
  for (Index i = threadIdx.x; i < a.b_size; i += THREADS) explained |= is_infinite(a.b[i]);
  if (!any(explained) && threadIdx.x == 0) complain(a.complaint, a.what);
}

// Greedy non-maximum suppression, as `survivors` in ops/detection/overlaps.py does it on the host.
//
// A block serves one image, and a thread holds one of its next THREADS boxes. Each is compared with
// all earlier survivors. Then, in each round, the best that is left survives and meets the rest.
//
// Value  float or double
#include "functions.cuh"
#include "index.cuh"

struct Args {
  const Value* boxes;    // [image, box, 4], dense and best first
  const bool* eligible;  // [image, box]
  Value* survivors;      // scratch: [image, most, 4]
  bool* out;             // [image, box], all false
  float threshold, eta;
  Index length, most;
  int extra;  // 1 if a box includes both of its ends
};

using Box = Pack<Value, 4>;

// The rounds use the two rows in turn, so that each needs only one barrier.
struct Board {
  int first_of_warp[2][THREADS / 32];
};

INLINE Value area(const Box& box, Value extra) {
  const Value wide = box[2] - box[0], tall = box[3] - box[1];
  return wide < 0 || tall < 0 ? Value(0) : (wide + extra) * (tall + extra);
}

INLINE Value overlap(const Box& a, const Box& b, Value extra) {
  const Value wide = fn::minimum(a[2], b[2]) - fn::maximum(a[0], b[0]);
  const Value tall = fn::minimum(a[3], b[3]) - fn::maximum(a[1], b[1]);
  // Not by the signs of those, which an inverted box makes negative.
  const Value across = fn::maximum(a[0] - b[2], b[0] - a[2]);
  if (fn::maximum(across, fn::maximum(a[1] - b[3], b[1] - a[3])) > 0) return 0;
  const Value shared = (wide + extra) * (tall + extra);
  return shared / (area(a, extra) + area(b, extra) - shared);
}

// The first thread of the block that is alive, or THREADS. All threads must call it.
INLINE int first_alive(bool alive, int (&first_of_warp)[THREADS / 32]) {
  int first = alive ? int(threadIdx.x) : THREADS;
  for (int bit = 16; bit > 0; bit /= 2) first = lesser(first, __shfl_xor_sync(~0u, first, bit));
  if (threadIdx.x % 32 == 0) first_of_warp[threadIdx.x / 32] = first;
  __syncthreads();
  for (int warp = 0; warp < THREADS / 32; ++warp) first = lesser(first, first_of_warp[warp]);
  return first;
}

KERNEL __launch_bounds__(THREADS, 1) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  const int thread = threadIdx.x;
  const Index row = Index(blockIdx.x) * a.length;
  const Value *boxes = a.boxes + 4 * row, extra = a.extra;
  Value* survivors = a.survivors + 4 * Index(blockIdx.x) * a.most;
  float limit = a.threshold;
  Index kept = 0;
  int turn = 0;

  for (Index start = 0; start < a.length && kept < a.most; start += THREADS) {
    const Index own = lesser(start + thread, a.length - 1);
    const Box box = load<4>(boxes + 4 * own);
    bool alive = start + thread < a.length && a.eligible[row + own];
    Value worst = lowest<Value>();
#pragma unroll 4
    for (Index k = 0; k < kept; ++k)
      worst = fn::maximum(worst, overlap(load<4>(survivors + 4 * k), box, extra));

    for (; kept < a.most; ++kept) {
      alive = alive && worst <= limit;
      const int first = first_alive(alive, board.first_of_warp[turn ^= 1]);
      if (first == THREADS) break;
      if (thread == first) {
        store(survivors + 4 * kept, box);
        a.out[row + own] = true;
        alive = false;
      }
      worst = fn::maximum(worst, overlap(load<4>(boxes + 4 * (start + first)), box, extra));
      if (a.eta < 1 && limit > 0.5f) limit *= a.eta;
    }
  }
}

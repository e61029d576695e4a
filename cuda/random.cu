// Uniform float32 numbers from Philox4x64-10, in the order of NumPy's generator of that name.
#include "index.cuh"

struct Args {
  float* out;
  const i64* key;  // if not null, it holds the seed and the stream
  u64 seed, stream;
  Index count;
};

INLINE float unit(u32 bits) { return float(bits >> 8) * (1.0f / (1 << 24)); }

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number(), first = thread * 8;
  if (first >= a.count) return;

  constexpr u64 M0 = 0xD2E7470EE14C6C93, M1 = 0xCA5A826395121157;
  u64 words[4] = {u64(thread) + 1, 0, 0, 0};
  u64 key0 = a.key ? u64(a.key[0]) : a.seed, key1 = a.key ? u64(a.key[1]) : a.stream;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 left = words[0], right = words[2];
    words[0] = __umul64hi(M1, right) ^ words[1] ^ key0;
    words[1] = M1 * right;
    words[2] = __umul64hi(M0, left) ^ words[3] ^ key1;
    words[3] = M0 * left;
    key0 += 0x9E3779B97F4A7C15;
    key1 += 0xBB67AE8584CAA73B;
  }

  Pack<float, 8> numbers;
#pragma unroll
  for (int i = 0; i < 8; ++i) numbers[i] = unit(u32(words[i / 2] >> (i % 2 * 32)));
  if (first + 8 <= a.count) return store(a.out + first, numbers);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (first + i < a.count) a.out[first + i] = numbers[i];
}

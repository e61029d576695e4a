// The vector type, and the few operations that need an instruction set's own words.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 36")
#define ROLLED _Pragma("GCC unroll 1")

// GPUGRAPH_LANES may be wider than the processor's vectors, which lets any machine test a tiling.
#if GPUGRAPH_LANES == 16 && defined(__AVX512F__)
#define X86(name) _mm512_##name##_ps
#elif GPUGRAPH_LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name##_ps
#elif GPUGRAPH_LANES == 4 && defined(__SSE2__)
#define X86(name) _mm_##name##_ps
#elif GPUGRAPH_LANES == 4 && defined(__aarch64__)
#define NEON
#endif

namespace gpugraph {
namespace {

constexpr Int kLanes = GPUGRAPH_LANES;
#if GPUGRAPH_LANES == 16 || defined(NEON)
constexpr int kTileVectors = 4;  // of 32 registers, 24 hold sums
#else
constexpr int kTileVectors = 2;  // of 16 registers, 12 hold sums
#endif
constexpr Int kPanel = kTileVectors * kLanes;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

// The first `count` lanes, or all if there are fewer; the others load as zero.
#if GPUGRAPH_LANES == 16 && defined(X86)
INLINE Vec load_part(const float* from, Int count) {
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
}
INLINE void store_part(float* to, Vec x, Int count) {
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), x);
}
#elif GPUGRAPH_LANES == 8 && defined(X86)
INLINE __m256i first_lanes(Int count) {
  return __m256i(Integers{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count));
}
INLINE Vec load_part(const float* from, Int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_part(float* to, Vec x, Int count) {
  _mm256_maskstore_ps(to, first_lanes(count), x);
}
#else
NOINLINE Vec load_part(const float* from, Int count) {
  Vec x{};
  for (Int i = 0; i < count; ++i) x[i] = from[i];
  return x;
}
NOINLINE void store_part(float* to, Vec x, Int count) {
  for (Int i = 0; i < count; ++i) to[i] = x[i];
}
#endif

INLINE Vec load(const float* from, Int count) {
  return count >= kLanes ? load(from) : load_part(from, count);
}
INLINE void store(float* to, Vec x, Int count) {
  count >= kLanes ? store(to, x) : store_part(to, x, count);
}

// Keeps the compiler from loading `x` again for each of its uses.
INLINE Vec in_register(Vec x) {
#if defined(X86)
  asm("" : "+v"(x));
#endif
  return x;
}

// Keeps the compiler from loading `*x` or working out addresses near it ahead of a loop, which
// would take registers from the sums.
template <class Float>
INLINE Float* opaque(Float* x) {
  asm volatile("" : "+r"(x));
  return x;
}

// a * b + c, rounded once where the processor can.
INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(X86) && GPUGRAPH_LANES > 4
  return X86(fmadd)(a, b, c);
#elif defined(NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
INLINE Vec fma(Vec a, float b, Vec c) { return fma(a, splat(b), c); }

// These keep a NaN in `x`. The limit must not be NaN.
INLINE Vec at_least(Vec x, Vec limit) {
#if defined(X86)
  return X86(max)(limit, x);
#elif defined(NEON)
  return vmaxq_f32(limit, x);
#else
  return limit > x ? limit : x;
#endif
}
INLINE Vec at_most(Vec x, Vec limit) {
#if defined(X86)
  return X86(min)(limit, x);
#elif defined(NEON)
  return vminq_f32(limit, x);
#else
  return limit < x ? limit : x;
#endif
}

INLINE Vec square_root(Vec x) {
#if defined(X86)
  return X86(sqrt)(x);
#elif defined(NEON)
  return vsqrtq_f32(x);
#else
  for (Int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// Lanes I of `a` followed by `b`.
template <int... I>
INLINE Vec shuffled(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Integers{I...});
#endif
}

// Lane i is lane from[i] of `x`.
INLINE Vec permuted(Vec x, Integers from) {
#ifdef __clang__
  Vec result;
  UNROLL for (int i = 0; i < kLanes; ++i) result[i] = x[from[i] & (kLanes - 1)];
  return result;
#else
  return __builtin_shuffle(x, from);
#endif
}

INLINE Integers lane_numbers() {
  Integers lanes;
  UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

// Half of each vector, from lane `First` on, in turns.
template <int First, int... I>
INLINE Vec interleaved(Vec a, Vec b) {
  constexpr int kDone = sizeof...(I);
  if constexpr (kDone == kLanes) {
    return shuffled<I...>(a, b);
  } else {
    return interleaved<First, I..., First + kDone / 2 + kDone % 2 * kLanes>(a, b);
  }
}

INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec mixed[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleaved<0>(rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = interleaved<kLanes / 2>(rows[i], rows[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

INLINE float sum_lanes(Vec x) {
  float total = 0;
  UNROLL for (Int i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

// Addresses are integers here because they may lie past the end of an array.
INLINE std::uintptr_t address(const float* x, Int floats = 0) {
  return reinterpret_cast<std::uintptr_t>(x) + 4 * floats;
}
INLINE void prefetch_to_l2(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

INLINE float* pixel(const Image& image, Int n, Int y, Int x) {
  return image.data + (n * image.batch_stride + y * image.row_stride + x * image.pixel_stride);
}

INLINE bool inside(Int position, Int length) { return std::size_t(position) < std::size_t(length); }

}  // namespace
}  // namespace gpugraph

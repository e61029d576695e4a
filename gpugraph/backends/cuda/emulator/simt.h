// CUDA's language extensions for a host compiler. It includes no standard header, because that
// would take longer than compiling most kernels.
#pragma once
#include "state.h"

#define EMULATED
#define __device__
#define __global__ inline
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define OFFSET_OF __builtin_offsetof
#define UNROLL_EVERYWHERE _Pragma("GCC unroll 16")

namespace emulator {

static State* state;

struct Position {
  unsigned x;
};

// All bits set is NaN in every float type, so reading what nobody wrote shows in the result.
inline void poison_once_per_block(void* memory, unsigned long size, unsigned long long& last) {
  if (last == state->blocks_started) return;
  last = state->blocks_started;
  __builtin_memset(memory, 0xff, size);
}

// A lane outside the warp leaves each thread its own value.
template <class T> T shuffle(unsigned mask, T value, int lane, int site) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = state->shuffle(mask, bits, lane >= 0 && lane < 32 ? lane : state->thread % 32, site);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

#define threadIdx (emulator::Position{emulator::state->thread})
#define blockIdx (emulator::Position{emulator::state->block})
#define blockDim (emulator::Position{emulator::state->threads})
#define gridDim (emulator::Position{emulator::state->blocks})

#define SHARED(Type, name)                  \
  static Type name;                         \
  static unsigned long long name##_poisoned; \
  emulator::poison_once_per_block(&name, sizeof name, name##_poisoned)

#define __syncthreads() emulator::state->barrier(__LINE__)
#define __syncwarp() emulator::shuffle(~0u, 0, -1, __LINE__)
#define OWN_LANE int(emulator::state->thread % 32)
#define __shfl_sync(mask, x, lane) emulator::shuffle(mask, x, (lane) % 32, __LINE__)
#define __shfl_xor_sync(mask, x, bits) emulator::shuffle(mask, x, OWN_LANE ^ (bits), __LINE__)
#define __shfl_up_sync(mask, x, by) emulator::shuffle(mask, x, OWN_LANE - (by), __LINE__)
#define __shfl_down_sync(mask, x, by) emulator::shuffle(mask, x, OWN_LANE + (by), __LINE__)

inline void __threadfence_system() {}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

inline float __int_as_float(int bits) {
  float x;
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

// CUDA overloads the C library's functions for float.
#define MATH_1(name)                                             \
  extern "C" double name(double) noexcept;                       \
  inline float name(float x) { return __builtin_##name##f(x); }
#define MATH_2(name)                                             \
  extern "C" double name(double, double) noexcept;               \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }

MATH_1(ceil) MATH_1(cos) MATH_1(erf) MATH_1(exp) MATH_1(fabs) MATH_1(floor) MATH_1(log)
MATH_1(log1p) MATH_1(round) MATH_1(sin) MATH_1(sqrt) MATH_1(tanh)
MATH_1(acos) MATH_1(asin) MATH_1(atan)
MATH_2(copysign) MATH_2(fmax) MATH_2(fmin) MATH_2(fmod) MATH_2(pow)

// The rest stands in for cuda/intrinsics.cuh.

// A GPU stops at a misaligned access. Here the launch fails once the block has run.
template <class To, class From> __forceinline__ To* aligned_cast(From* pointer) {
  const auto address = reinterpret_cast<__UINTPTR_TYPE__>(pointer);
  if (__builtin_expect(address % alignof(To) != 0, 0))
    emulator::state->fault = "an access is misaligned";
  return reinterpret_cast<To*>(address - address % alignof(To));
}

inline void await_earlier_kernels() {}

template <class T> __forceinline__ T mad(T a, T b, T c) { return a * b + c; }

inline float half_bits_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 0    ? fraction * 0x1p-24f
                     : exponent == 31 ? __int_as_float(0x7f800000 | fraction << 13)
                                      : __int_as_float((exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -size : size;
}

inline unsigned short to_half_bits(double x) {
  const int sign = __builtin_signbit(x) ? 0x8000 : 0;
  const double size = __builtin_fabs(x);
  if (x != x) return 0x7fff;
  if (size >= 65520) return sign | 0x7c00;
  // Round to a whole number of units in the last place; a carry moves into the exponent.
  const int exponent = size < 0x1p-14 ? -14 : __builtin_ilogb(size);
  const int units = int(__builtin_rint(__builtin_scalbn(size, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + units);
}

#include "tensor_cores.h"

// Types and helpers that precede every kernel. NVRTC has no standard headers, and we need none.
//
// Each .cu file holds one kernel, whose only parameter is its `struct Args`. The host reads that
// struct as the kernel's signature, so it keeps to plain declarations: pointers first, then the
// scalars that change with each call, then those fixed by the shapes. The settings that a file
// lists at its top are declared by the host, between this prelude and the file, as are the kernel's
// NAME and its THREADS per block.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;

template <bool FIRST, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::type;

// float16 and bfloat16 are only stored: arithmetic on them happens in their `Wide` type.
struct half { unsigned short bits; };
struct bfloat { unsigned short bits; };
template <class T> using Wide = Either<is_same<T, half> || is_same<T, bfloat>, float, T>;

#include "intrinsics.cuh"

template <class To, class From> INLINE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_same<From, half>) return convert<To>(half_bits_to_float(x.bits));
  else if constexpr (is_same<From, bfloat>) return convert<To>(__int_as_float(u32(x.bits) << 16));
  else if constexpr (is_same<To, bfloat>) return bfloat{to_bfloat_bits(float(x))};
  else if constexpr (is_same<To, half> && is_float<From>) return half{to_half_bits(x)};
  else if constexpr (is_same<To, half>) return half{to_half_bits(float(x))};
  else if constexpr (is_same<To, bool>) return x != 0;
  // Narrow integers wrap, as in NumPy; the direct conversion would saturate.
  else if constexpr (is_float<From> && !is_float<To> && sizeof(To) < 4) return To(int(x));
  else return To(x);
}

template <class T> INLINE Wide<T> widen(T x) { return convert<Wide<T>>(x); }

template <class T> INLINE T highest() {
  if constexpr (is_float<T>) return __int_as_float(0x7f800000);
  else if constexpr (T(-1) > T(0)) return T(-1);
  else return T(~0ull >> (65 - 8 * sizeof(T)));
}

template <class T> INLINE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else if constexpr (T(-1) > T(0)) return T(0);
  else return T(-highest<T>() - 1);
}

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }

// Whether `a` sorts after `b` when NaN counts as the largest number.
template <class T> INLINE bool above(T a, T b) { return a > b || (a != a && b == b); }

// N neighbours in memory, moved by accesses of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T items[N];
  INLINE T& operator[](int i) { return items[i]; }
  INLINE const T& operator[](int i) const { return items[i]; }
};

template <int N, class T> INLINE Pack<T, N> load(const T* source) {
  return *aligned_cast<const Pack<T, N>>(source);
}

template <int N, class T> INLINE void store(T* target, const Pack<T, N>& values) {
  *aligned_cast<Pack<T, N>>(target) = values;
}

template <int N, class T> INLINE Pack<T, N> splat(T value) {
  Pack<T, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = value;
  return result;
}

template <class To, int N, class From> INLINE Pack<To, N> convert_all(const Pack<From, N>& values) {
  Pack<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = convert<To>(values[i]);
  return result;
}

template <int N, class T> INLINE Pack<Wide<T>, N> load_wide(const T* source) {
  return convert_all<Wide<T>>(load<N>(source));
}

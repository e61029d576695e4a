// Everything that the emulator replaces, all inline PTX included. Its versions are in simt.h and
// tensor_cores.h.
#pragma once
#ifndef EMULATED

#define SHARED(Type, name) __shared__ Type name
// For more than 48 KB. The kernel's setting SHARED_BYTES tells the host how much to launch with.
#define DYNAMIC_SHARED(Type, name)                       \
  extern __shared__ __align__(128) u8 dynamic_shared[]; \
  Type& name = *reinterpret_cast<Type*>(dynamic_shared)
#define OFFSET_OF(Type, field) u64(__INTADDR__(&static_cast<Type*>(nullptr)->field))

// For the few loops that are worth the host compiler's time to unroll too.
#define UNROLL_EVERYWHERE _Pragma("unroll")

template <class To, class From> INLINE To* aligned_cast(From* pointer) {
  return reinterpret_cast<To*>(pointer);
}

// From sm_90, a kernel in a graph may start before the one ahead of it has finished, which hides
// the time to launch it. So this is every kernel's first statement. The next one starts early only
// if this one asks, and waits in its turn until this one has finished.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Kernels are compiled without contraction, so that a fused chain rounds as its separate steps
// do. Sums of products ask for the fused instruction here.
INLINE float mad(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double mad(double a, double b, double c) { return fma(a, b, c); }

// Good to about 17 bits down to exp(-64), for results that are then rounded to 16.
INLINE float rough_exp(float x) { return __expf(x); }

INLINE float half_bits_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE unsigned short to_half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE unsigned short to_half_bits(double x) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}

// Hides how an offset or pointer was made, or the compiler would make it again for each use.
template <class T> INLINE T settled(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else asm("" : "+r"(x));
  return x;
}

INLINE unsigned short to_bfloat_bits(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + (bits >> 16 & 1) + 0x7fff) >> 16;
#endif
}

// The rest needs sm_80.

// Rounds the bits of a float to the nearest with 10 bits of fraction; the other 13 then mean
// nothing. Ties go to even where one instruction does that, and away from zero before sm_90.
INLINE u32 to_tf32(u32 bits) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. Unless `present`, it reads
// nothing and writes zeros. Only whole chunks can bypass the first-level cache.
template <int BYTES> INLINE void copy_async(void* target, const void* source, bool present) {
  const u32 to = shared_address(target), size = present ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(source), "r"(size)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(source), "n"(BYTES),
                 "r"(size)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last group.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8 i + r names row r
// of matrix i. In words[i], lane 4 g + t gets elements 2 t and 2 t + 1 of row g, or of column g.
template <bool TRANSPOSED> INLINE void load_matrices(u32 (&words)[4], const void* row) {
#define LOAD_MATRICES(how)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(shared_address(row))                                                 \
               : "memory")
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
#undef LOAD_MATRICES
}

// A warp adds the product of 16 lines of A and 8 of B, each 8 words deep, to 16 x 8 sums. Lane
// 4 g + t holds word t + 4 (i / 2) of line g + 8 (i % 2) in a[i], words t and t + 4 of line g in b0
// and b1, and column 2 t + i % 2 of row g + 8 (i / 2) in sums[i].
template <class T>
INLINE void multiply_fragments(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MULTIPLY(shape, type)                                                    \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "  \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, half>) MULTIPLY("m16n8k16", "f16");
  else if constexpr (is_same<T, bfloat>) MULTIPLY("m16n8k16", "bf16");
  else MULTIPLY("m16n8k8", "tf32");
#undef MULTIPLY
}

#endif

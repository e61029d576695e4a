// Everything that the emulator replaces, all inline PTX included. Its versions are in simt.h.
#pragma once
#ifndef EMULATED

#define SHARED(Type, name) __shared__ Type name
#define OFFSET_OF(Type, field) u64(__INTADDR__(&static_cast<Type*>(nullptr)->field))

// For the few loops that are worth the host compiler's time to unroll too.
#define UNROLL_EVERYWHERE _Pragma("unroll")

template <class To, class From> INLINE To* aligned_cast(From* pointer) {
  return reinterpret_cast<To*>(pointer);
}

// From sm_90, a kernel in a graph may start before the one ahead of it has finished, which hides
// the time to launch it. So this is every kernel's first statement.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Kernels are compiled without contraction, so that a fused chain rounds as its separate steps
// do. Sums of products ask for the fused instruction here.
INLINE float mad(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double mad(double a, double b, double c) { return fma(a, b, c); }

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

#endif

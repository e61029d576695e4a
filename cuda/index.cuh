// Index arithmetic. `Index` is `int` where the host has shown that every offset fits, else `i64`.
// Strides count elements. Grids and blocks are one-dimensional.
#pragma once

INLINE Index thread_number() { return Index(blockIdx.x) * THREADS + Index(threadIdx.x); }

// Divides non-negative numbers; in 32 bits by a multiplication that the host has prepared.
struct Divisor {
  Index value;
  u32 magic, shift;

  INLINE static Divisor of(int value) {
    u32 shift = 0;
    while ((1u << shift) < u32(value)) ++shift;
    return {value, u32((((1ull << shift) - value) << 32) / value + 1), shift};
  }

  // Returns the remainder and leaves the quotient in `n`.
  INLINE Index peel(Index& n) const {
    const Index whole = n;
    if constexpr (sizeof(Index) == 4) n = (__umulhi(n, magic) + u32(n)) >> shift;
    else n /= value;
    return whole - n * value;
  }
};

// The offsets of element `i` in several arrays. Axes run from the fastest to the slowest, and
// `strides` holds those of the first array, then those of the second, and so on.
template <int AXES, int ENTRIES>
INLINE void locate(Index i, const Divisor (&sizes)[AXES], const Index (&strides)[ENTRIES],
                   Index (&offsets)[ENTRIES / AXES]) {
#pragma unroll
  for (int array = 0; array < ENTRIES / AXES; ++array) offsets[array] = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const Index position = axis + 1 < AXES ? sizes[axis].peel(i) : i;
#pragma unroll
    for (int array = 0; array < ENTRIES / AXES; ++array)
      offsets[array] += position * strides[array * AXES + axis];
  }
}

INLINE bool within(int position, int length) { return u32(position) < u32(length); }

// The elementwise functions on vectors, accurate to a few units in the last place.
#pragma once

#include "vector.h"

namespace gpugraph {
namespace {
namespace math {

// Adding this to a small float leaves the nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;
// log(2) in two parts, so that an integer times the first is exact.
constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
constexpr std::uint32_t kSignBit = 0x80000000u;

INLINE Vec truth(Integers mask) { return Vec(mask & Integers(splat(1))); }
INLINE Vec with_sign(Vec size, Vec of) { return Vec(Bits(size) | (Bits(of) & kSignBit)); }
INLINE Vec power_of_two(Integers n) { return Vec((Bits(n) + 127u) << 23); }

// Coefficients go from the highest power down.
template <class... Floats>
INLINE Vec polynomial(Vec x, float first, Floats... others) {
  Vec total = splat(first);
  ((total = fma(total, x, splat(others))), ...);
  return total;
}

INLINE Vec shifted_exponent(Vec x) { return fma(x, 1.44269504f, splat(kRounder)); }

// Returns p and sets n so that exp(x) = 2^n * (1 + p).
INLINE Vec split_exp(Vec x, Integers& n) {
  Vec shifted = shifted_exponent(x);
  n = Integers(Bits(shifted) - Bits(splat(kRounder)));
  Vec whole = shifted - kRounder;
  Vec r = fma(whole, -kLog2Low, fma(whole, -kLog2High, x));
  return fma(r * r, polynomial(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f), r);
}

INLINE Vec to_float32(Vec x) { return x; }
INLINE Vec add(Vec x, Vec y) { return x + y; }
INLINE Vec subtract(Vec x, Vec y) { return x - y; }
INLINE Vec multiply(Vec x, Vec y) { return x * y; }
INLINE Vec divide(Vec x, Vec y) { return x / y; }
INLINE Vec maximum(Vec x, Vec y) { return y == y ? at_least(x, y) : y; }
INLINE Vec minimum(Vec x, Vec y) { return y == y ? at_most(x, y) : y; }
INLINE Vec negative(Vec x) { return -x; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & ~kSignBit); }
INLINE Vec sign(Vec x) { return x == x ? truth(x > 0) - truth(x < 0) : x; }
INLINE Vec multiply_add(Vec x, Vec y, Vec z) { return x * y + z; }  // rounds twice, as NumPy does
INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }
INLINE Vec clip(Vec x, Vec low, Vec high) { return minimum(maximum(x, low), high); }
INLINE Vec sqrt(Vec x) { return square_root(x); }
INLINE Vec rsqrt(Vec x) { return 1 / square_root(x); }

// Where the result is a normal number, or NaN.
INLINE Vec normal_exp(Vec x) {
  Integers n;
  Vec p = split_exp(x, n);
#if GPUGRAPH_LANES == 16 && defined(X86)
  return _mm512_scalef_ps(p + 1, shifted_exponent(x) - kRounder);
#else
  return (p + 1) * power_of_two(n);
#endif
}

INLINE Vec exp(Vec x) {
  x = at_most(at_least(x, splat(-105)), splat(89));
#if GPUGRAPH_LANES == 16 && defined(X86)
  return normal_exp(x);
#else
  Integers n;
  Vec p = split_exp(x, n);
  // Two factors reach both the subnormal numbers and infinity.
  Integers half = n >> 1;
  return (p + 1) * power_of_two(half) * power_of_two(Integers(Bits(n) - Bits(half)));
#endif
}

INLINE Vec log(Vec x) {
  // x = 2^n * m with m near 1, and log(m) = 2 * atanh((m - 1) / (m + 1)).
  Integers subnormal = x < 0x1p-126f;
  Bits bits = Bits(subnormal ? x * 0x1p24f : x);
  Integers exponent = Integers(bits - Bits(splat(0.70710678f))) >> 23;
  Vec m = Vec(bits - (Bits(exponent) << 23));
  Vec n = __builtin_convertvector(exponent - (subnormal & 24), Vec);
  Vec s = (m - 1) / (m + 1), square = s * s;
  Vec series = fma(s * square, polynomial(square, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3), s + s);
  Vec result = fma(n, kLog2High, fma(n, kLog2Low, series));
  result = x > 0 ? result : (x == 0 ? splat(-kInfinity) : splat(__builtin_nanf("")));
  return x == kInfinity ? x : result;
}

INLINE Vec log1p(Vec x) {
  // The quotient makes up for the rounding of the sum.
  const Vec sum = x + 1, result = log(sum) * (x / (sum - 1));
  return sum == 1 ? x : x == kInfinity ? x : result;
}

INLINE Vec tanh(Vec x) {
  // exp(2x) - 1 is formed without the cancellation that would spoil small x.
  Integers n;
  Vec p = split_exp(2 * at_most(abs(x), splat(10)), n);
  Vec scale = power_of_two(n), grown = fma(scale, p, scale - 1);
  return with_sign(grown / (grown + 2), x);
}

INLINE Vec erf(Vec x) {
  // Fits of erf(x) / x below 1, and of log(erfc(x)) from 1 to 4, where erf rounds to 1.
  Vec size = at_most(abs(x), splat(4));
  Vec near = size * polynomial(size * size, 7.87587511e-5f, -8.0168643e-4f, 5.18908743e-3f,
                               -2.6854212e-2f, 0.112835947f, -0.376126267f, 1.12837917f);
  Vec far = normal_exp(polynomial(size - 1, 1.52217947e-4f, -1.69795867e-3f, 9.71476924e-3f,
                                  -4.13939953e-2f, -0.843146663f, -2.63896402f, -1.84960558f));
  return with_sign(size >= 1 ? 1 - far : near, x);
}

INLINE Vec floor(Vec x) {
#if defined(X86) && GPUGRAPH_LANES > 4
  return X86(floor)(x);
#else
  Vec size = abs(x), nearest = size < 0x1p23f ? (size + 0x1p23f) - 0x1p23f : size;
  nearest = with_sign(nearest, x);
  return nearest - truth(nearest > x);
#endif
}
INLINE Vec ceil(Vec x) { return -floor(-x); }
INLINE Vec round(Vec x) {
  Vec size = abs(x), whole = floor(size);
  return with_sign(whole + truth(size - whole >= 0.5f), x);
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(at_least(-x, splat(-30)))); }
INLINE Vec leaky_relu(Vec x, Vec slope) { return x > 0 ? x : x * slope; }
INLINE Vec swish(Vec x, Vec beta) { return x * sigmoid(x * beta); }
INLINE Vec hard_swish(Vec x, Vec threshold, Vec scale, Vec offset) {
  return x * minimum(relu(x + offset), threshold) / scale;
}

INLINE Vec gelu(Vec x) {
  // A fit of the logarithm of the normal distribution's tail, as far as that counts beside 1.
  const Vec size = at_most(abs(x), splat(5.8f));
  const Vec fit = polynomial(size, 3.5957472e-6f, -1.5766236e-5f, -3.69856763e-4f, 5.25614979e-3f,
                             -3.66368401e-2f, -0.318216746f, -0.797895216f, -0.69314699f);
  const Vec tail = size < 5.8f ? normal_exp(fit) : Vec{};
  return x * (x > 0 ? 1 - tail : tail);
}
INLINE Vec approximate_gelu(Vec x) {
  return x * sigmoid(x * fma(x * x, 0.0713548163f, splat(1.59576912f)));
}

INLINE Vec logical_and(Vec x, Vec y) { return truth((x != 0) & (y != 0)); }
INLINE Vec logical_or(Vec x, Vec y) { return truth((x != 0) | (y != 0)); }
INLINE Vec logical_xor(Vec x, Vec y) { return truth((x != 0) ^ (y != 0)); }
INLINE Vec logical_not(Vec x) { return truth(x == 0); }
INLINE Vec equal(Vec x, Vec y) { return truth(x == y); }
INLINE Vec not_equal(Vec x, Vec y) { return truth(x != y); }
INLINE Vec less(Vec x, Vec y) { return truth(x < y); }
INLINE Vec less_equal(Vec x, Vec y) { return truth(x <= y); }
INLINE Vec greater(Vec x, Vec y) { return truth(x > y); }
INLINE Vec greater_equal(Vec x, Vec y) { return truth(x >= y); }
INLINE Vec where(Vec condition, Vec x, Vec y) { return condition != 0 ? x : y; }
INLINE Vec to_bool(Vec x) { return truth(x != 0); }

}  // namespace math
}  // namespace
}  // namespace gpugraph

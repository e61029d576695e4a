// The elementwise functions, on `Wide` types. backends/cpu/functions.py defines their meaning.
#pragma once

namespace fn {

// Integers wrap on overflow, which C++ promises only for unsigned types.
template <class T> using Ring = Either<is_float<T>, T, Either<sizeof(T) == 8, u64, u32>>;

template <class T> INLINE T add(T x, T y) { return T(Ring<T>(x) + Ring<T>(y)); }
template <class T> INLINE T subtract(T x, T y) { return T(Ring<T>(x) - Ring<T>(y)); }
template <class T> INLINE T multiply(T x, T y) { return T(Ring<T>(x) * Ring<T>(y)); }
template <class T> INLINE T negative(T x) { return T(-Ring<T>(x)); }
template <class T> INLINE T multiply_add(T x, T y, T z) { return add(multiply(x, y), z); }

template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
template <class T> INLINE T clip(T x, T low, T high) { return minimum(maximum(x, low), high); }
template <class T> INLINE T sign(T x) { return x != x ? x : T((x > 0) - (x < 0)); }

template <class T> INLINE T abs(T x) {
  if constexpr (is_float<T>) return ::fabs(x);
  else return x < 0 ? negative(x) : x;
}

template <class T> INLINE T divide(T x, T y) {
  if constexpr (is_float<T>) return x / y;
  else return y == 0 ? T(0) : i64(y) == -1 ? negative(x) : T(x / y);
}

// The result has the sign of the divisor.
template <class T> INLINE T remainder(T x, T y) {
  T rest;
  if constexpr (is_float<T>) {
    rest = ::fmod(x, y);
    if (rest == 0) return ::copysign(T(0), y);
  } else {
    rest = y == 0 || i64(y) == -1 ? T(0) : T(x % y);
  }
  return rest != 0 && (rest < 0) != (y < 0) ? T(rest + y) : rest;
}

template <class T> INLINE T power(T x, T y) {
  if constexpr (is_float<T>) {
    return y == 2 ? x * x : ::pow(x, y);
  } else {
    if (y < 0) return abs(x) != 1 ? T(0) : y & 1 ? x : T(1);
    T result = 1;
    for (u64 bits = y; bits; bits >>= 1, x = multiply(x, x))
      if (bits & 1) result = multiply(result, x);
    return result;
  }
}

template <class T> INLINE T exp(T x) { return ::exp(x); }
template <class T> INLINE T log(T x) { return ::log(x); }
template <class T> INLINE T log1p(T x) { return ::log1p(x); }
template <class T> INLINE T sqrt(T x) { return ::sqrt(x); }
template <class T> INLINE T rsqrt(T x) { return 1 / ::sqrt(x); }
template <class T> INLINE T sin(T x) { return ::sin(x); }
template <class T> INLINE T cos(T x) { return ::cos(x); }
template <class T> INLINE T asin(T x) { return ::asin(x); }
template <class T> INLINE T acos(T x) { return ::acos(x); }
template <class T> INLINE T atan(T x) { return ::atan(x); }
template <class T> INLINE T tanh(T x) { return ::tanh(x); }
template <class T> INLINE T erf(T x) { return ::erf(x); }
template <class T> INLINE T floor(T x) { return ::floor(x); }
template <class T> INLINE T ceil(T x) { return ::ceil(x); }
template <class T> INLINE T round(T x) { return ::round(x); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
template <class T> INLINE T leaky_relu(T x, T slope) { return x > 0 ? x : x * slope; }
template <class T> INLINE T swish(T x, T beta) { return x * sigmoid(x * beta); }

template <class T> INLINE T hard_swish(T x, T threshold, T scale, T offset) {
  return x * clip(x + offset, T(0), threshold) / scale;
}

// These two only finish products. ops/math/unary.py has the formulas that they stand for.
template <class T> INLINE T gelu(T x) {
  return x * multiply_add(erf(x * T(0.7071067811865476)), T(0.5), T(0.5));
}

template <class T> INLINE T approximate_gelu(T x) {
  constexpr double ROOT = 0.7978845608028654;  // of 2 / pi
  const T curve = tanh(x * multiply_add(x * x, T(0.044715 * ROOT), T(ROOT)));
  return x * multiply_add(curve, T(0.5), T(0.5));
}

INLINE bool logical_and(bool x, bool y) { return x && y; }
INLINE bool logical_or(bool x, bool y) { return x || y; }
INLINE bool logical_xor(bool x, bool y) { return x != y; }
INLINE bool logical_not(bool x) { return !x; }

template <class T> INLINE bool equal(T x, T y) { return x == y; }
template <class T> INLINE bool not_equal(T x, T y) { return x != y; }
template <class T> INLINE bool less(T x, T y) { return x < y; }
template <class T> INLINE bool less_equal(T x, T y) { return x <= y; }
template <class T> INLINE bool greater(T x, T y) { return x > y; }
template <class T> INLINE bool greater_equal(T x, T y) { return x >= y; }
template <class T> INLINE T where(bool condition, T x, T y) { return condition ? x : y; }

}  // namespace fn

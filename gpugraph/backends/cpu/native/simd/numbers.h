// The steps of a formula that read or make other numbers than float32. The compiler vectorises
// these plain loops.
#pragma once

#include "vector.h"

namespace gpugraph {
namespace {

// Sums and products are taken unsigned, so that they wrap.
INLINE std::uint32_t bits(std::int32_t x) { return x; }
INLINE std::uint64_t bits(std::int64_t x) { return x; }
INLINE double bits(double x) { return x; }

template <class T>
constexpr bool kIsFloat = T(0.5) != 0;

template <class Result, class Element>
INLINE bool store_each(void* y, Int count, Element element) {
  for (Int i = 0; i < count; ++i) static_cast<Result*>(y)[i] = Result(element(i));
  return true;
}

// A float that does not fit, NaN included, becomes the lowest integer, as x86 has it.
template <class Result, class T>
INLINE Result converted(T x) {
  if constexpr (kIsFloat<T> && !kIsFloat<Result>) {
    constexpr T kLimit = sizeof(Result) == 4 ? 0x1p31 : 0x1p63;
    return Result(((x > -kLimit) & (x < kLimit)) ? x : -kLimit);
  } else {
    return Result(x);
  }
}

template <class T>
NOINLINE bool convert(Function function, const float* const* args, void* y, Int count) {
  const T* x = reinterpret_cast<const T*>(args[0]);
  auto to = [=]<class Result>(Result) {
    return store_each<Result>(y, count, [=](Int i) { return converted<Result>(x[i]); });
  };
  return function == Function::to_float32   ? to(float())
         : function == Function::to_float64 ? to(double())
         : function == Function::to_int32   ? to(std::int32_t())
                                            : to(std::int64_t());
}

// A quotient rounds toward zero, and a remainder has the divisor's sign. False if a divisor is 0.
template <class T>
bool divide_integers(const T* a, const T* b, bool remainder, void* y, Int count) {
  std::uint64_t zeros = 0, sizes = 0;
  for (Int i = 0; i < count; ++i) {
    zeros |= b[i] == 0;
    sizes |= std::uint64_t(a[i] < 0 ? ~a[i] : a[i]);
  }
  if (zeros) return false;
  auto finish = [&](auto quotient) {
    if (!remainder) return store_each<T>(y, count, quotient);
    return store_each<T>(y, count, [=](Int i) {
      const T rest = T(bits(a[i]) - bits(T(quotient(i))) * bits(b[i]));
      return rest != 0 && (rest ^ b[i]) < 0 ? rest + b[i] : rest;
    });
  };
  if (sizes >> 52) return finish([=](Int i) { return b[i] == -1 ? T(-bits(a[i])) : a[i] / b[i]; });
  // Vectors divide floats, and rounding cannot carry such a quotient to the next integer.
  return finish([=](Int i) { return std::int64_t(double(a[i]) / double(b[i])); });
}

// Truths are the floats 0 and 1. False if a divisor is 0.
template <class T>
NOINLINE bool apply_to_numbers(Function function, const float* const* args, void* y, Int count) {
  const T *a = reinterpret_cast<const T*>(args[0]), *b = reinterpret_cast<const T*>(args[1]),
          *c = reinterpret_cast<const T*>(args[2]);
  const float* condition = args[0];
  auto most = [](T x, T z) { return ((x > z) | (x != x)) ? x : z; };
  auto least = [](T x, T z) { return ((x < z) | (x != x)) ? x : z; };
  auto choose = [](bool first, T x, T z) { return first ? x : z; };
#define CASE(name, Result, element) \
  case Function::name:              \
    return store_each<Result>(y, count, [=](Int i) { return element; })
  switch (function) {
    CASE(add, T, bits(a[i]) + bits(b[i]));
    CASE(subtract, T, bits(a[i]) - bits(b[i]));
    CASE(multiply, T, bits(a[i]) * bits(b[i]));
    CASE(multiply_add, T, bits(a[i]) * bits(b[i]) + bits(c[i]));
    CASE(negative, T, -bits(a[i]));
    CASE(abs, T, a[i] <= 0 ? 0 - bits(a[i]) : bits(a[i]));
    CASE(sign, T, choose(a[i] != a[i], a[i], (a[i] > 0) - (a[i] < 0)));
    CASE(maximum, T, most(a[i], b[i]));
    CASE(minimum, T, least(a[i], b[i]));
    CASE(relu, T, most(a[i], 0));
    CASE(clip, T, least(most(a[i], b[i]), c[i]));
    CASE(where, T, choose(condition[i] != 0, b[i], c[i]));
    CASE(equal, float, int(a[i] == b[i]));
    CASE(not_equal, float, int(a[i] != b[i]));
    CASE(less, float, int(a[i] < b[i]));
    CASE(less_equal, float, int(a[i] <= b[i]));
    CASE(greater, float, int(a[i] > b[i]));
    CASE(greater_equal, float, int(a[i] >= b[i]));
    CASE(to_bool, float, int(a[i] != 0));
    CASE(erf, T, __builtin_erf(a[i]));
    CASE(exp, T, __builtin_exp(a[i]));
    case Function::divide:
    case Function::remainder:
      if constexpr (kIsFloat<T>) {
        return store_each<T>(y, count, [=](Int i) { return a[i] / b[i]; });
      } else {
        return divide_integers(a, b, function == Function::remainder, y, count);
      }
    default:
      return convert<T>(function, args, y, count);
  }
#undef CASE
}

}  // namespace
}  // namespace gpugraph

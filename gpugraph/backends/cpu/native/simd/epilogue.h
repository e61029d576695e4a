// What happens to a product on its way to memory.
#pragma once

#include "functions.h"

namespace gpugraph {
namespace {

template <class Map>
INLINE void map_in_place(const Epilogue& epilogue, float* y, Int count, Map map) {
  const Vec scale = splat(epilogue.scale), shift = splat(epilogue.shift);
  Int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(y + i, fma(map(load(y + i)), scale, shift));
  if (i < count) store_part(y + i, fma(map(load_part(y + i, count - i)), scale, shift), count - i);
}

// Activations other than a clamp need more registers than a tile leaves free, so they take a
// second pass while the results are still in the first-level cache.
NOINLINE void activate_in_place(const Epilogue& epilogue, float* y, Int count) {
  const Vec a = splat(epilogue.parameters[0]), c = splat(epilogue.parameters[2]);
  auto apply = [&](auto map)
                   __attribute__((always_inline)) { map_in_place(epilogue, y, count, map); };
  switch (epilogue.activation) {
    case Function::leaky_relu:
      return apply([=](Vec x) { return math::leaky_relu(x, a); });
    case Function::hard_swish:  // its divisor is part of the scale
      return apply([=](Vec x) { return x * at_most(math::relu(x + c), a); });
    case Function::swish:
      return apply([=](Vec x) { return math::swish(x, a); });
    case Function::sigmoid:
      return apply([](Vec x) { return math::sigmoid(x); });
    case Function::tanh:
      return apply([](Vec x) { return math::tanh(x); });
    case Function::gelu:
      return apply([](Vec x) { return math::gelu(x); });
    case Function::approximate_gelu:
      return apply([](Vec x) { return math::approximate_gelu(x); });
    default:
      return apply([](Vec x) { return x; });
  }
}

INLINE void activate(const Epilogue& epilogue, float* y, Int count) {
  if (epilogue.activation != Function::to_float32) activate_in_place(epilogue, y, count);
}

// For `rows` runs of `count` results, which start `stride` apart.
INLINE void activate(const Epilogue& epilogue, float* y, Int count, Int rows, Int stride) {
  if (stride == count) return activate(epilogue, y, rows * count);
  for (Int r = 0; r < rows; ++r) activate(epilogue, y + r * stride, count);
}

INLINE Vec clamp(const Epilogue& epilogue, Vec x) {
  return at_most(at_least(x, splat(epilogue.low)), splat(epilogue.high));
}

// The epilogue up to the clamp, for `count` lanes that start at `column` and at `offset` from the
// output's first element.
INLINE Vec finish(const Epilogue& epilogue, Vec x, Int column, Int offset, Int count) {
  if (epilogue.bias) x += load(epilogue.bias + column, count);
  if (epilogue.residual) x += load(epilogue.residual + offset, count);
  return clamp(epilogue, x);
}

}  // namespace
}  // namespace gpugraph

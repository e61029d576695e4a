// What happens to a product on its way to memory.
#pragma once

#include "functions.h"

namespace gpugraph {
namespace {

template <class Map>
INLINE void map_in_place(float* y, Int count, Map map) {
  for (Int i = 0; i < count; i += kLanes) store(y + i, map(load(y + i, count - i)), count - i);
}

// Activations other than a clamp need more registers than a tile leaves free, so they take a
// second pass while the results are still in the first-level cache.
NOINLINE void activate_in_place(const Epilogue& epilogue, float* y, Int count) {
  Vec a = splat(epilogue.parameters[0]), b = splat(epilogue.parameters[1]);
  Vec c = splat(epilogue.parameters[2]);
  switch (epilogue.activation) {
    case Function::leaky_relu:
      return map_in_place(y, count, [=](Vec x) { return math::leaky_relu(x, a); });
    case Function::hard_swish:
      return map_in_place(y, count, [=](Vec x) { return math::hard_swish(x, a, b, c); });
    case Function::swish:
      return map_in_place(y, count, [=](Vec x) { return math::swish(x, a); });
    case Function::sigmoid:
      return map_in_place(y, count, [](Vec x) { return math::sigmoid(x); });
    case Function::tanh:
      return map_in_place(y, count, [](Vec x) { return math::tanh(x); });
    default:
      return;
  }
}

INLINE void activate(const Epilogue& epilogue, float* y, Int count) {
  if (epilogue.activation != Function::to_float32) activate_in_place(epilogue, y, count);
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

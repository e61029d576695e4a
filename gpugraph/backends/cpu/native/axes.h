// Simplifies a walk over several arrays of one shape.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "kernels.h"

namespace gpugraph {

// Orders the axes as the first array lies in memory, drops those of length 1, and merges
// neighbours that every array walks as one. Returns the new rank, which it pads to at least 2.
inline int simplify_axes(int rank, Int* shape, Int* const* strides, int arrays) {
  auto swap_axes = [&](int a, int b) {
    std::swap(shape[a], shape[b]);
    for (int i = 0; i < arrays; ++i) std::swap(strides[i][a], strides[i][b]);
  };
  for (int next = 1; next < rank; ++next) {
    for (int a = next; a > 0 && std::abs(strides[0][a - 1]) < std::abs(strides[0][a]); --a) {
      swap_axes(a - 1, a);
    }
  }

  int kept = 0;
  for (int axis = 0; axis < rank; ++axis) {
    const Int length = shape[axis];
    if (length == 1) continue;
    const bool merges = kept > 0 && std::all_of(strides, strides + arrays, [&](const Int* s) {
                          return s[kept - 1] == s[axis] * length;
                        });
    if (!merges) shape[kept++] = 1;
    shape[kept - 1] *= length;
    for (int i = 0; i < arrays; ++i) strides[i][kept - 1] = strides[i][axis];
  }

  for (; kept < 2; ++kept) {
    shape[kept] = 1;
    for (int i = 0; i < arrays; ++i) strides[i][kept] = 0;
    if (kept == 1) swap_axes(0, 1);
  }
  return kept;
}

}  // namespace gpugraph

// Copies whole squares of four-byte elements into the other order.
#pragma once

#include "vector.h"

namespace gpugraph {
namespace {

// Element (r, j) moves from `from + 4 * r + j * from_step` to `to + r * to_step + 4 * j`, in bytes.
void transpose_squares(const char* from, Int from_step, char* to, Int to_step, Int rows,
                       Int columns) {
  for (Int r = 0; r < rows; r += kLanes) {
    for (Int j = 0; j < columns; j += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        __builtin_memcpy(&square[i], from + 4 * r + (j + i) * from_step, sizeof(Vec));
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        __builtin_memcpy(to + (r + i) * to_step + 4 * j, &square[i], sizeof(Vec));
      }
    }
  }
}

}  // namespace
}  // namespace gpugraph

// The Queue's matrix products.

#include "queue.h"

namespace gpugraph {

void Queue::matmul(Object a, Object packed, Object epilogue, Object out) {
  const Strided x = floats(a, 3), y = floats(writable(out), 3);
  require(x.shape[0] == y.shape[0] && x.shape[1] == y.shape[1], "matching matrices");
  Conv conv{};
  conv.x = matrix(x);
  conv.y = matrix(y);
  conv.window = {1, 1, 1, 1, 0, 0, 1, 1};
  conv.epilogue = epilogue_of(epilogue, out, y.shape[2]);
  conv.x_group = x.float_stride(0);
  conv.y_group = y.float_stride(0);
  attach_weights(kernels, conv, packed, y.shape[0]);
  submit(conv_task(kernels, conv, y.shape[0]), {a, packed, epilogue, out});
}

void Queue::thin_matmul(Object a, Object b, Object epilogue, Object out) {
  const Strided x = floats(a, 3), w = floats(b, 3), y = floats(writable(out), 3);
  require(x.shape[0] == y.shape[0] && w.shape[0] == y.shape[0] && x.shape[1] == y.shape[1] &&
              x.shape[2] == w.shape[1] && w.shape[2] == y.shape[2] && y.shape[1] <= kThinRows,
          "matching matrices");
  require(adjacent(x, 2) && adjacent(y, 2) && (adjacent(w, 1) || adjacent(w, 2)),
          "adjacent elements");
  const ThinMatmul job{.a = x.floats(),
                       .b = w.floats(),
                       .y = y.floats(),
                       .epilogue = epilogue_of(epilogue, out, y.shape[2]),
                       .rows = y.shape[1],
                       .depth = w.shape[1],
                       .columns = y.shape[2],
                       .a_batch = x.float_stride(0),
                       .a_row = x.float_stride(1),
                       .b_batch = w.float_stride(0),
                       .b_row = adjacent(w, 2) ? w.float_stride(1) : 1,
                       .b_column = w.float_stride(2),
                       .y_batch = y.float_stride(0),
                       .y_row = y.float_stride(1)};
  submit(thin_matmul_task(kernels, job, y.shape[0]), {a, b, epilogue, out});
}

void Queue::transposed_matmul(Object a, Object b, Object out) {
  const Strided left = floats(a, 3), right = floats(b, 3);
  require(left.shape[0] == right.shape[0] && left.shape[1] == right.shape[1], "matching matrices");
  WeightGrad job{};
  job.x = matrix(right), job.dy = matrix(left);
  job.window = {1, 1, 1, 1, 0, 0, 1, 1};
  job.groups = left.shape[0];
  job.x_group = right.float_stride(0), job.dy_group = left.float_stride(0);
  job.sums = dense_floats(writable(out), job.groups * left.shape[2] * right.shape[2]);
  submit(weight_grad_task(kernels, job), {a, b, out});
}

}  // namespace gpugraph

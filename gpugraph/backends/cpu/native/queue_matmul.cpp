// The Queue's matrix product, which chooses its kernel by the operands' shapes and strides.

#include <algorithm>
#include <utility>

#include "queue.h"
#include "threads.h"

namespace gpugraph {
namespace {

// One matrix or a batch of them, with three axes.
Strided batch_of(nb::handle object) {
  const Strided x = strided(object);
  if (x.rank != 2) return floats(object, 3);
  return {x.data, x.itemsize, 3, {1, x.shape[0], x.shape[1]}, {0, x.strides[0], x.strides[1]}};
}

Strided transposed(Strided x) {
  std::swap(x.shape[1], x.shape[2]);
  std::swap(x.strides[1], x.strides[2]);
  return x;
}

nb::object new_floats(int rank, const Int* shape) {
  static PyArray_Descr* const dtype = PyArray_DescrFromType(NPY_FLOAT);
  return new_array(dtype, rank, shape, nullptr);
}

bool does_nothing(const Epilogue& epilogue) {
  return !epilogue.bias && !epilogue.residual && epilogue.activation == Function::to_float32 &&
         epilogue.low == -kInfinity && epilogue.high == kInfinity;
}

// `b` as the weights of a 1x1 convolution: one group for each matrix, or one for all.
Strided as_weights(const Strided& b) {
  return {b.data,
          b.itemsize,
          5,
          {b.strides[0] ? b.shape[0] : 1, b.shape[2], 1, 1, b.shape[1]},
          {b.strides[0], b.strides[2], 0, 0, b.strides[1]}};
}

// The weight gradient's kernel, which reads the columns of `a` and the rows of `b`.
Task outer_product(const Kernels& kernels, const Strided& a, const Strided& b, float* sums) {
  WeightGrad job{};
  job.x = matrix(b), job.dy = matrix(transposed(a));
  job.window = {1, 1, 1, 1, 0, 0, 1, 1};
  job.groups = a.shape[0];
  job.x_group = b.float_stride(0), job.dy_group = a.float_stride(0);
  job.sums = sums;
  return weight_grad_task(kernels, job);
}

// For a few rows. It reads `b` as it lies.
Task thin_product(const Kernels& kernels, const Strided& a, const Strided& b,
                  const Epilogue& epilogue, const Strided& y) {
  const ThinMatmul job{.a = a.floats(),
                       .b = b.floats(),
                       .y = y.floats(),
                       .epilogue = epilogue,
                       .rows = y.shape[1],
                       .depth = b.shape[1],
                       .columns = y.shape[2],
                       .a_batch = a.float_stride(0),
                       .a_row = a.float_stride(1),
                       .b_batch = b.float_stride(0),
                       .b_row = adjacent(b, 2) ? b.float_stride(1) : 1,
                       .b_column = b.float_stride(2),
                       .y_batch = y.float_stride(0),
                       .y_row = y.float_stride(1)};
  return thin_matmul_task(kernels, job, y.shape[0]);
}

// The product as a convolution whose groups are the batch, without its weights.
Conv as_conv(const Strided& a, const Epilogue& epilogue, const Strided& y) {
  Conv conv{};
  conv.x = matrix(a);
  conv.y = matrix(y);
  conv.window = {1, 1, 1, 1, 0, 0, 1, 1};
  conv.epilogue = epilogue;
  conv.x_group = a.float_stride(0);
  conv.y_group = y.float_stride(0);
  return conv;
}

// Packs `b` anew at every run.
Task packing_product(const Kernels& kernels, const Conv& shape, const Strided& b) {
  return [&kernels, shape, weights = as_weights(b), batch = b.shape[0]] {
    const Int groups = weights.shape[0], size = packed_size(kernels, weights);
    Buffer buffer;
    float* packed = buffer.reserve(groups * size);
    pack_task(kernels, weights, packed)();
    Conv conv = shape;
    conv.weights = packed, conv.weights_group = groups == 1 ? 0 : size;
    conv_task(kernels, conv, batch)();
  };
}

}  // namespace

nb::object Queue::copied(const Strided& x, Object owner) {
  nb::object copy = new_floats(x.rank, x.shape);
  submit(copy_task(kernels, x, strided(copy)), {owner, copy});
  return copy;
}

nb::object Queue::matmul(Object a, Object b, Object packed, Object epilogue, Object out) {
  if (!takes(a) || !takes(b) || !takes(out)) return nb::none();
  Strided left = batch_of(a), right = batch_of(b);
  require(left.shape[0] == right.shape[0] && left.shape[2] == right.shape[1], "matching matrices");
  const Int shape[] = {left.shape[0], left.shape[1], right.shape[2]};
  const Int rows = shape[1], columns = shape[2];
  const int rank = strided(a).rank;

  const nb::object result = out.is_none() ? new_floats(rank, shape + 3 - rank) : nb::borrow(out);
  const Strided y = batch_of(writable(result));
  require(std::equal(shape, shape + 3, y.shape) && adjacent(y, 2), "a matching result");
  const Epilogue after = epilogue_of(epilogue, result, columns);

  nb::object of_left = nb::borrow(a), of_right = nb::borrow(b);
  // A single column would use one lane of each vector; transposed, it is a single row.
  const bool is_column = columns == 1 && rows > kThinRows && does_nothing(after) && adjacent(y, 1);
  if (!adjacent(left, 2) && !(is_column && adjacent(left, 1))) {
    if (does_nothing(after) && adjacent(left, 1) && adjacent(right, 2)) {
      submit(outer_product(kernels, left, right, dense_floats(result, y.size())), {a, b, result});
      return result;
    }
    left = strided(of_left = copied(left, a));
  }

  Task task;
  if (is_column) {
    if (!adjacent(right, 1)) right = strided(of_right = copied(right, b));
    task = thin_product(kernels, transposed(right), transposed(left), after, transposed(y));
  } else if (packed.is_none() && rows <= kThinRows && (adjacent(right, 1) || adjacent(right, 2))) {
    task = thin_product(kernels, left, right, after, y);
  } else if (packed.is_none()) {
    task = packing_product(kernels, as_conv(left, after, y), right);
  } else {
    Conv conv = as_conv(left, after, y);
    attach_weights(kernels, conv, packed, shape[0]);
    task = conv_task(kernels, conv, shape[0]);
  }
  submit(std::move(task), {of_left, of_right, packed, epilogue, result});
  return result;
}

}  // namespace gpugraph

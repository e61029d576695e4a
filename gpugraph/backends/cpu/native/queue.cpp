#include "queue.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <stdexcept>

#include "threads.h"

namespace gpugraph {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("a CPU kernel needs ") + what);
}

nb::handle writable(nb::handle object) {
  require(PyArray_Check(object.ptr()) &&
              PyArray_ISWRITEABLE(reinterpret_cast<PyArrayObject*>(object.ptr())),
          "a writable result");
  return object;
}

float* dense_floats(nb::handle object, Int size) {
  PyArrayObject* array = array_of(object.ptr(), NPY_FLOAT);
  require(array && PyArray_IS_C_CONTIGUOUS(array) && PyArray_SIZE(array) == size,
          "a C-ordered float32 array of the right size");
  return static_cast<float*>(PyArray_DATA(array));
}

namespace {

Strided strided(nb::handle object) {
  require(PyArray_Check(object.ptr()), "an array");
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  Strided x{PyArray_BYTES(array), PyArray_ITEMSIZE(array), PyArray_NDIM(array), {}, {}};
  require(x.rank <= kMaxRank, "fewer axes");
  for (int axis = 0; axis < x.rank; ++axis) {
    x.shape[axis] = PyArray_DIM(array, axis);
    x.strides[axis] = x.shape[axis] == 1 ? 0 : PyArray_STRIDE(array, axis);
  }
  return x;
}

Strided floats(nb::handle object, int rank) {
  require(array_of(object.ptr(), NPY_FLOAT), "aligned float32 arrays");
  const Strided x = strided(object);
  require(x.rank == rank && x.size() > 0, "non-empty arrays of its own rank");
  return x;
}

bool adjacent(const Strided& x, int axis) { return x.shape[axis] == 1 || x.strides[axis] == 4; }

bool same_shape(const Strided& a, const Strided& b) {
  return std::equal(a.shape, a.shape + a.rank, b.shape, b.shape + b.rank);
}

Image image(nb::handle object) {
  const Strided x = floats(object, 4);
  require(adjacent(x, 1), "channels-last images");
  return {x.floats(), x.shape[0],        x.shape[2],        x.shape[3],
          x.shape[1], x.float_stride(0), x.float_stride(2), x.float_stride(3)};
}

// The first matrix of a batch, as one row of pixels.
Image matrix(const Strided& x) {
  require(adjacent(x, 2), "matrices with adjacent columns");
  return {x.floats(), 1, 1, x.shape[1], x.shape[2], 0, 0, x.float_stride(1)};
}

Window window_of(nb::handle window) {
  auto get = [&](int field, int axis) { return nb::cast<Int>(nb::object(window[field])[axis]); };
  const Window w{get(0, 0), get(0, 1), get(1, 0), get(1, 1),
                 get(2, 0), get(2, 1), get(4, 0), get(4, 1)};
  require(std::min({w.height, w.width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x}) > 0,
          "a positive window");
  return w;
}

Epilogue epilogue_of(nb::handle given, nb::handle out, Int channels) {
  const nb::object bias = given[0], residual = given[1], activation = given[2];
  Epilogue epilogue{nullptr, nullptr, -kInfinity, kInfinity, Function::to_float32, {}};
  if (!bias.is_none()) epilogue.bias = dense_floats(bias, channels);
  if (!residual.is_none()) {
    const Strided y = strided(out), r = floats(residual, y.rank);
    require(same_shape(r, y) && std::equal(r.strides, r.strides + r.rank, y.strides),
            "a residual that lies like the result");
    epilogue.residual = r.floats();
  }
  if (const nb::object affine = given[4]; !affine.is_none()) {
    epilogue.scale = float(nb::cast<double>(affine[0]));
    epilogue.shift = float(nb::cast<double>(affine[1]));
    epilogue.activation = Function::multiply_add;
  }
  if (activation.is_none()) return epilogue;

  const nb::object parameters = given[3];
  for (size_t i = 0; i < std::min<size_t>(nb::len(parameters), 3); ++i) {
    epilogue.parameters[i] = float(nb::cast<double>(parameters[i]));
  }
  const Function function = function_named(nb::cast<std::string>(activation));
  if (function == Function::relu) {
    epilogue.low = 0;
  } else if (function == Function::clip) {
    epilogue.low = epilogue.parameters[0];
    epilogue.high = epilogue.parameters[1];
  } else {
    epilogue.activation = function;
    if (function == Function::hard_swish) epilogue.scale /= epilogue.parameters[1];
  }
  return epilogue;
}

Conv conv_of(nb::handle x, nb::handle window, nb::handle epilogue, nb::handle out) {
  Conv conv{};
  conv.x = image(x);
  conv.y = image(writable(out));
  require(conv.x.batch == conv.y.batch, "equal batches");
  conv.window = window_of(window);
  conv.epilogue = epilogue_of(epilogue, out, conv.y.channels);
  return conv;
}

// `packed` has a row for each group, or one for all.
void attach_weights(const Kernels& kernels, Conv& conv, nb::handle packed, Int groups) {
  const Int rows = floats(packed, 2).shape[0];
  const Int size = round_up(conv.y.channels, kernels.lanes) * conv.window.height *
                   conv.window.width * conv.x.channels;
  require(rows == groups || rows == 1, "weights for each group");
  conv.weights = dense_floats(packed, rows * size);
  conv.weights_group = rows == 1 ? 0 : size;
}

// An index of shape [layers, count].
Strided index_of(nb::handle object, Int layers, Int count) {
  const Strided index = strided(object);
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  require(PyArray_ISSIGNED(array) && index.itemsize >= 4 &&
              array_of(object.ptr(), PyArray_TYPE(array)) && index.rank == 2 &&
              index.shape[0] == layers && index.shape[1] == count,
          "a matching int32 or int64 index");
  return index;
}

bool is_dense(const Image& x) {
  return (x.width == 1 || x.pixel_stride == x.channels) &&
         (x.height == 1 || x.row_stride == x.width * x.channels) &&
         (x.batch == 1 || x.batch_stride == x.height * x.width * x.channels);
}

// Returns the size of the transformed weights.
Int check_winograd(const Kernels& kernels, const Strided& weights, Int tile) {
  const Int* shape = weights.shape;
  require((tile == 2 || tile == 4) && shape[0] == 1 && shape[2] == 3 && shape[3] == 3 &&
              shape[1] % kernels.lanes == 0 && shape[4] % kernels.lanes == 0 &&
              shape[4] <= kMaxDepth,
          "3x3 weights with whole vectors of channels");
  return (tile + 2) * (tile + 2) * shape[1] * shape[4];
}

}  // namespace

bool has_bfloat16() {
#ifdef GPUGRAPH_BFLOAT16
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void Queue::submit(Task task, std::initializer_list<Object> used) {
  if (records) {
    for (Object object : used) kept_.push_back(nb::borrow(object));
    tasks_.push_back(std::move(task));
  } else {
    without_gil(task);
  }
}

void Queue::replay() const {
  without_gil([&] {
    for (const Task& task : tasks_) task();
  });
}

void Queue::copy(Object x, Object out) {
  const Strided from = strided(x), to = strided(writable(out));
  const Int size = to.itemsize;
  require(same_shape(from, to) && from.itemsize == size &&
              (size == 1 || size == 2 || size == 4 || size == 8),
          "equal shapes and plain elements");
  submit(copy_task(from, to), {x, out});
}

void Queue::pack(Object weights, Object packed) {
  const Strided from = floats(weights, 5);
  float* to = dense_floats(writable(packed), from.shape[0] * packed_size(kernels, from));
  submit(pack_task(kernels, from, to), {weights, packed});
}

void Queue::conv(Object x, Object packed, Object window, Object epilogue, Object out) {
  Conv conv = conv_of(x, window, epilogue, out);
  const Int groups = floats(packed, 2).shape[0];
  require(conv.x.channels % groups == 0 && conv.y.channels % groups == 0, "whole groups");
  conv.x_group = conv.x.channels /= groups;
  conv.y_group = conv.bias_group = conv.y.channels /= groups;
  attach_weights(kernels, conv, packed, groups);
  submit(conv_task(kernels, conv, groups), {x, packed, epilogue, out});
}

void Queue::winograd_pack(Object weights, Int tile, Object packed) {
  const Strided from = floats(weights, 5);
  float* to = dense_floats(writable(packed), check_winograd(kernels, from, tile));
  submit(winograd_pack_task(kernels, from, tile, to), {weights, packed});
}

void Queue::winograd(Object x, Object packed, Int tile, Object weights, Object window,
                     Object epilogue, Object out) {
  Conv conv = conv_of(x, window, epilogue, out);
  const Strided plain = floats(weights, 5);
  const Window& w = conv.window;
  require(plain.shape[1] == conv.y.channels && plain.shape[4] == conv.x.channels,
          "fitting weights");
  require(
      w.height == 3 && w.width == 3 && w.stride_y * w.stride_x * w.dilation_y * w.dilation_x == 1,
      "a plain 3x3 window");
  conv.weights = dense_floats(packed, check_winograd(kernels, plain, tile));
  submit(winograd_task(kernels, conv, tile, plain), {x, packed, weights, epilogue, out});
}

void Queue::depthwise(Object x, Object weights, Object window, Object epilogue, Object out) {
  const Conv conv = conv_of(x, window, epilogue, out);
  require(conv.x.channels == conv.y.channels, "equal channels");
  const Int size = conv.window.height * conv.window.width * conv.y.channels;
  const Depthwise job{conv.x, conv.y, conv.window, conv.epilogue, dense_floats(weights, size), 0};
  submit(depthwise_task(kernels, job), {x, weights, epilogue, out});
}

void Queue::depthwise_grad(Object x, Object dy, Object window, Object out) {
  const DepthwiseGrad job{image(x), image(dy), window_of(window), nullptr, 0};
  require(job.x.batch == job.dy.batch && job.x.channels == job.dy.channels, "matching images");
  float* to = dense_floats(writable(out), job.x.channels * job.window.height * job.window.width);
  submit(depthwise_grad_task(kernels, job, to), {x, dy, out});
}

void Queue::weight_grad(Object x, Object dy, Object window, Int groups, Int tile, Object out) {
  WeightGrad job{image(x), image(dy), window_of(window), nullptr, groups, 0, 0, 0, 0, 0};
  require(groups > 0 && job.x.batch == job.dy.batch && job.x.channels % groups == 0 &&
              job.dy.channels % groups == 0,
          "matching images in whole groups");
  const Int inputs = job.x_group = job.x.channels /= groups;
  const Int outputs = job.dy_group = job.dy.channels /= groups;
  const Window& w = job.window;
  job.sums = dense_floats(writable(out), groups * outputs * w.height * w.width * inputs);
  if (!tile) return submit(weight_grad_task(kernels, job), {x, dy, out});
  check_winograd(kernels, {nullptr, 4, 5, {groups, outputs, w.height, w.width, inputs}, {}}, tile);
  require(w.stride_y * w.stride_x * w.dilation_y * w.dilation_x == 1 && outputs <= kMaxDepth,
          "a plain 3x3 window");
  submit(winograd_grad_task(kernels, job, tile), {x, dy, out});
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

void Queue::pool_grad(Object x, Object dy, Object window, Pooling how, Object out) {
  const PoolGrad job{image(x), image(dy), image(writable(out)), window_of(window), how, 0};
  require(same_shape(strided(x), strided(out)) && is_dense(job.dx) &&
              job.dy.batch == job.dx.batch && job.dy.channels == job.dx.channels,
          "matching images");
  submit(pool_grad_task(kernels, job), {x, dy, out});
}

void Queue::conv_pairs(Object x, Object packed, Object window, Object epilogue, Object out) {
  require(has_bfloat16() && kernels.lanes == 16, "AVX-512 BF16");
  Conv conv = conv_of(x, window, epilogue, out);
  require(is_dense(conv.y), "a dense result");
  const Int depth = conv.window.height * conv.window.width * ceil_div(conv.x.channels, 2);
  conv.weights = dense_floats(packed, round_up(conv.y.channels, kernels.lanes) * depth);
#ifdef GPUGRAPH_BFLOAT16
  submit(pairs_task(kernels, conv), {x, packed, epilogue, out});
#endif
}

void Queue::gather(Object x, Object index, const std::string& what, Object out) {
  const Strided from = strided(x), to = strided(writable(out));
  require(from.rank == 3 && to.rank == 3 && to.size() > 0 && from.itemsize == to.itemsize &&
              from.shape[0] == to.shape[0] && from.shape[2] == to.shape[2] &&
              (from.shape[2] == 1 || from.strides[2] == from.itemsize) &&
              PyArray_IS_C_CONTIGUOUS(reinterpret_cast<PyArrayObject*>(out.ptr())),
          "matching dense rows");
  submit(gather_task(from, index_of(index, to.shape[0], to.shape[1]), what, to.data),
         {x, index, out});
}

void Queue::scatter_add(Object updates, Object index, const std::string& what, Object out) {
  const Strided from = floats(updates, 3);
  const Int length = floats(out, 3).shape[1];
  require(adjacent(from, 2), "dense rows");
  float* to = dense_floats(writable(out), from.shape[0] * length * from.shape[2]);
  submit(scatter_add_task(from, index_of(index, from.shape[0], from.shape[1]), length, what, to),
         {updates, index, out});
}

void Queue::uniform(std::uint64_t seed, std::uint64_t stream, Object out) {
  const Int size = floats(out, 1).size();
  submit(uniform_task(seed, stream, size, dense_floats(writable(out), size)), {out});
}

void Queue::extreme(Object x, bool largest, Object out) {
  const Strided from = floats(x, 4);
  dense_floats(x, from.size());
  float* to = dense_floats(writable(out), from.shape[1] * from.shape[3]);
  submit(extreme_task(kernels, from, largest, to), {x, out});
}

void Queue::side_by_side(nb::tuple queues) {
  std::vector<std::vector<Task>> lanes;
  for (nb::handle queue : queues) lanes.push_back(nb::cast<const Queue&>(queue).tasks_);
  auto task = [lanes = std::move(lanes)] {
    std::vector<std::exception_ptr> errors(lanes.size());
    parallel_for({Int(lanes.size()), Int(1) << 30, 0}, [&](Int lane, Worker&) {
      const Alone alone;
      try {
        for (const Task& step : lanes[lane]) step();
      } catch (...) {
        errors[lane] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  };
  submit(std::move(task), {queues});
}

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

void Queue::pool(Object x, Object window, Pooling how, Object out) {
  const Pool job{image(x), image(writable(out)), window_of(window), how};
  require(job.x.batch == job.y.batch && job.x.channels == job.y.channels, "matching images");
  submit(pool_task(kernels, job), {x, out});
}

void Queue::sum(Object x, double divisor, Object out) {
  const Strided from = floats(x, 4);
  dense_floats(x, from.size());
  float* to = dense_floats(writable(out), from.shape[1] * from.shape[3]);
  submit(sum_task(kernels, from, divisor, to), {x, out});
}

nb::object Queue::fused(const Program& program, nb::tuple operands, Object out) {
  Formula formula;
  nb::object result =
      program.bind(PySequence_Fast_ITEMS(operands.ptr()), operands.size(), out, formula);
  if (!result) return nb::none();
  if (!records) {
    evaluate(kernels, formula);
    return result;
  }
  auto task = [&kernels = kernels, formula, steps = program.steps] {
    Formula own = formula;
    own.steps = steps.data();
    run_formula(kernels, own);
  };
  submit(task, {operands, result});
  return result;
}

nb::object Queue::update(const Program& program, nb::tuple operands, nb::tuple results) {
  if (records || program.boolean || results.size() > kMaxKept) return nb::none();
  Formula formula;
  nb::object last =
      program.bind(PySequence_Fast_ITEMS(operands.ptr()), operands.size(), nb::none(), formula);
  if (!last) return nb::none();
  auto* like = reinterpret_cast<PyArrayObject*>(last.ptr());
  Int shape[kMaxRank], strides[kMaxRank];
  std::copy_n(PyArray_DIMS(like), PyArray_NDIM(like), shape);
  std::copy_n(PyArray_STRIDES(like), PyArray_NDIM(like), strides);
  nb::list arrays;
  for (nb::handle value : results) {
    const int step = nb::cast<int>(value) - formula.arity;
    if (step < 0 || step >= formula.step_count) throw std::invalid_argument("no such step");
    if (step == formula.step_count - 1) {
      arrays.append(last);
      continue;
    }
    nb::object kept = new_array(PyArray_DESCR(like), PyArray_NDIM(like), shape, strides);
    formula.kept_steps[formula.kept_count] = step;
    formula.kept[formula.kept_count++] =
        PyArray_BYTES(reinterpret_cast<PyArrayObject*>(kept.ptr()));
    arrays.append(kept);
  }
  evaluate(kernels, formula);
  return arrays;
}

}  // namespace gpugraph

#include "operands.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <stdexcept>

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

std::int64_t* dense_integers(nb::handle object, Int size) {
  const Strided x = strided(object);
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  require(PyArray_ISSIGNED(array) && x.itemsize == 8 && PyArray_ISCARRAY_RO(array) &&
              x.size() == size,
          "a dense int64 array of the right size");
  return reinterpret_cast<std::int64_t*>(x.data);
}

nb::tuple fields(nb::handle object, size_t count) {
  require(PyTuple_Check(object.ptr()) && size_t(PyTuple_GET_SIZE(object.ptr())) == count,
          "a tuple of its settings");
  return nb::borrow<nb::tuple>(object);
}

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

Strided index_of(nb::handle object, Int layers, Int count) {
  const Strided index = strided(object);
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  require(PyArray_ISSIGNED(array) && index.itemsize >= 4 &&
              array_of(object.ptr(), PyArray_TYPE(array)) && index.rank == 2 &&
              index.shape[0] == layers && index.shape[1] == count,
          "a matching int32 or int64 index");
  return index;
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

bool is_dense(const Image& x) {
  return (x.width == 1 || x.pixel_stride == x.channels) &&
         (x.height == 1 || x.row_stride == x.width * x.channels) &&
         (x.batch == 1 || x.batch_stride == x.height * x.width * x.channels);
}

Image matrix(const Strided& x) {
  require(adjacent(x, 2), "matrices with adjacent columns");
  return {x.floats(), 1, 1, x.shape[1], x.shape[2], 0, 0, x.float_stride(1)};
}

Window window_of(nb::handle object) {
  const nb::tuple window = fields(object, 5);
  auto get = [&](int field, int axis) { return nb::cast<Int>(nb::object(window[field])[axis]); };
  const Window w{get(0, 0), get(0, 1), get(1, 0), get(1, 1),
                 get(2, 0), get(2, 1), get(4, 0), get(4, 1)};
  require(std::min({w.height, w.width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x}) > 0,
          "a positive window");
  return w;
}

Epilogue epilogue_of(nb::handle object, nb::handle out, Int channels) {
  const nb::tuple given = fields(object, 5);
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

void attach_weights(const Kernels& kernels, Conv& conv, nb::handle packed, Int groups) {
  const Int rows = floats(packed, 2).shape[0];
  const Int size = round_up(conv.y.channels, kernels.lanes) * conv.window.height *
                   conv.window.width * conv.x.channels;
  require(rows == groups || rows == 1, "weights for each group");
  conv.weights = dense_floats(packed, rows * size);
  conv.weights_group = rows == 1 ? 0 : size;
}

}  // namespace gpugraph

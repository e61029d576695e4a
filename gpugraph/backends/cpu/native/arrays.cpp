// Allocation, broadcasting, and the path of an eager elementwise call.

#include "arrays.h"

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "memory.h"

// Before 3.13, Python's headers declare these without C linkage.
namespace tracing {
extern "C" __attribute__((visibility("default"))) int PyTraceMalloc_Track(unsigned, std::uintptr_t,
                                                                          std::size_t);
extern "C" __attribute__((visibility("default"))) int PyTraceMalloc_Untrack(unsigned,
                                                                            std::uintptr_t);
}  // namespace tracing

namespace gpugraph {
namespace {

constexpr Int kAlignedBytes = 4096;
constexpr Int kElementsUnderGil = 8192;
constexpr unsigned kNumpyDomain = 389047;  // where tracemalloc counts the data of arrays

nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

// A capsule that owns a block, and has its size for a context.
nb::object new_block(std::size_t bytes) {
  void* block = take_memory(bytes);
  PyObject* capsule = PyCapsule_New(block, nullptr, [](PyObject* self) {
    void* own = PyCapsule_GetPointer(self, nullptr);
    tracing::PyTraceMalloc_Untrack(kNumpyDomain, reinterpret_cast<std::uintptr_t>(own));
    give_memory(own, reinterpret_cast<std::size_t>(PyCapsule_GetContext(self)));
  });
  if (!capsule) {
    give_memory(block, bytes);
    throw nb::python_error();
  }
  PyCapsule_SetContext(capsule, reinterpret_cast<void*>(bytes));
  tracing::PyTraceMalloc_Track(kNumpyDomain, reinterpret_cast<std::uintptr_t>(block), bytes);
  return nb::steal(capsule);
}

bool read_scalar(PyObject* object, float& value) {
  if (PyFloat_Check(object)) {
    value = float(PyFloat_AS_DOUBLE(object));
    return true;
  }
  if (!PyLong_Check(object)) return false;
  int overflow;
  value = float(PyLong_AsLongLongAndOverflow(object, &overflow));
  return !overflow;
}

// If an operand with these broadcast strides is dense and has the whole shape, writes its axes
// from the fastest to the slowest.
bool dense_order(const Formula& formula, const Int* strides, Int itemsize, int* order) {
  const int rank = formula.rank;
  for (int i = 0; i < rank; ++i) {
    int at = i;
    const int axis = rank - 1 - i;
    for (; at > 0 && strides[order[at - 1]] > strides[axis]; --at) order[at] = order[at - 1];
    order[at] = axis;
  }
  Int step = itemsize;
  for (int i = 0; i < rank; step *= formula.shape[order[i++]]) {
    if (formula.shape[order[i]] != 1 && strides[order[i]] != step) return false;
  }
  return true;
}

// Gives the result the strides that layout.order_like asks for.
void choose_strides(Formula& formula, PyArrayObject* const* arrays) {
  int order[kMaxRank];
  bool c_order = true;
  for (int i = 0; i < formula.arity; ++i) {
    PyArrayObject* array = arrays[i];
    if (!array || PyArray_NDIM(array) != formula.rank ||
        !std::equal(formula.shape, formula.shape + formula.rank, PyArray_DIMS(array))) {
      continue;
    }
    if (PyArray_IS_C_CONTIGUOUS(array)) break;
    if (dense_order(formula, PyArray_STRIDES(array), PyArray_ITEMSIZE(array), order)) {
      c_order = false;
      break;
    }
  }
  Int step = formula.result.boolean ? 1 : sizeof(float);
  for (int i = 0; i < formula.rank; ++i) {
    const int axis = c_order ? formula.rank - 1 - i : order[i];
    formula.result.strides[axis] = step;
    step *= formula.shape[axis];
  }
}

struct EagerFunction {
  const Kernels& kernels;
  std::vector<Program> programs;
  nb::object fallback;
};

PyObject* call_eager(PyObject* self, PyObject* const* operands, Py_ssize_t count) {
  const auto& function = *static_cast<EagerFunction*>(PyCapsule_GetPointer(self, nullptr));
  try {
    Formula formula;
    for (const Program& program : function.programs) {
      if (nb::object result = program.bind(operands, count, nb::handle(), formula)) {
        evaluate(function.kernels, formula);
        return result.release().ptr();
      }
    }
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  return PyObject_Vectorcall(function.fallback.ptr(), operands, count, nullptr);
}

}  // namespace

nb::object new_array(PyArray_Descr* dtype, int rank, const Int* shape, const Int* strides) {
  double bytes = double(PyDataType_ELSIZE(dtype));
  for (int axis = 0; axis < rank; ++axis) bytes *= double(shape[axis]);

  nb::object owner;
  char* data = nullptr;
  // NumPy reports the sizes that are too large, with the shape.
  if (bytes >= kAlignedBytes && bytes < 0x1p52) {
    try {
      owner = new_block(std::size_t(bytes));
      data = static_cast<char*>(PyCapsule_GetPointer(owner.ptr(), nullptr));
    } catch (const std::bad_alloc&) {
    }
  }
  Py_INCREF(dtype);
  nb::object array = checked(PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, data,
                                                  data ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (owner && PyArray_SetBaseObject(as_array(array), owner.release().ptr()) < 0) {
    throw nb::python_error();
  }
  return array;
}

nb::object Program::bind(PyObject* const* operands, size_t count, nb::handle out,
                         Formula& formula) const {
  if (count != kinds.size()) return {};
  formula.steps = steps.data();
  formula.step_count = int(steps.size());
  formula.arity = int(count);
  formula.result.boolean = boolean;

  PyArrayObject* arrays[kMaxOperands];
  int rank = 0;
  for (size_t i = 0; i < count; ++i) {
    Operand& operand = formula.operands[i];
    operand.boolean = kinds[i] == 'b';
    if (kinds[i] == 's') {
      arrays[i] = nullptr;
      operand.data = nullptr;
      if (!read_scalar(operands[i], operand.scalar)) return {};
    } else {
      arrays[i] = array_of(operands[i], operand.boolean ? NPY_BOOL : NPY_FLOAT);
      if (!arrays[i]) return {};
      operand.data = PyArray_BYTES(arrays[i]);
      rank = std::max(rank, PyArray_NDIM(arrays[i]));
    }
  }

  formula.rank = rank;
  std::fill_n(formula.shape, rank, 1);
  for (size_t i = 0; i < count; ++i) {
    if (!arrays[i]) continue;
    const int missing = rank - PyArray_NDIM(arrays[i]);
    for (int axis = 0; axis < rank; ++axis) {
      const Int length = axis < missing ? 1 : PyArray_DIM(arrays[i], axis - missing);
      if (length == 0) return {};
      formula.operands[i].strides[axis] =
          length == 1 ? 0 : PyArray_STRIDE(arrays[i], axis - missing);
      if (length == 1) continue;
      if (formula.shape[axis] != 1 && formula.shape[axis] != length) return {};
      formula.shape[axis] = length;
    }
  }

  nb::object result;
  if (out && !out.is_none()) {
    PyArrayObject* array = array_of(out.ptr(), boolean ? NPY_BOOL : NPY_FLOAT);
    int order[kMaxRank];
    if (!array || !PyArray_ISWRITEABLE(array) || PyArray_NDIM(array) != rank ||
        !std::equal(formula.shape, formula.shape + rank, PyArray_DIMS(array)) ||
        !dense_order(formula, PyArray_STRIDES(array), PyArray_ITEMSIZE(array), order)) {
      return {};
    }
    std::copy_n(PyArray_STRIDES(array), rank, formula.result.strides);
    result = nb::borrow(out);
  } else {
    static PyArray_Descr* const floats = PyArray_DescrFromType(NPY_FLOAT);
    static PyArray_Descr* const booleans = PyArray_DescrFromType(NPY_BOOL);
    choose_strides(formula, arrays);
    result = new_array(boolean ? booleans : floats, rank, formula.shape, formula.result.strides);
  }
  formula.result.data = PyArray_BYTES(as_array(result));
  prepare_formula(formula);
  return result;
}

Function function_named(const std::string& name) {
#define X(function) \
  if (name == #function) return Function::function;
  GPUGRAPH_FUNCTIONS(X)
#undef X
  throw std::invalid_argument("no vector form of " + name);
}

void evaluate(const Kernels& kernels, Formula& formula) {
  Int elements = 1;
  for (int axis = 0; axis < formula.rank; ++axis) elements *= formula.shape[axis];
  if (elements <= kElementsUnderGil) return run_formula(kernels, formula);
  without_gil([&] { run_formula(kernels, formula); });
}

nb::object eager_function(const Kernels& kernels, std::vector<Program> programs,
                          nb::object fallback) {
  static PyMethodDef method{"elementwise", PyCFunction(reinterpret_cast<void*>(call_eager)),
                            METH_FASTCALL, nullptr};
  auto function = std::make_unique<EagerFunction>(
      EagerFunction{kernels, std::move(programs), std::move(fallback)});
  nb::object capsule = checked(PyCapsule_New(function.get(), nullptr, [](PyObject* self) {
    delete static_cast<EagerFunction*>(PyCapsule_GetPointer(self, nullptr));
  }));
  function.release();
  return checked(PyCFunction_New(&method, capsule.ptr()));
}

}  // namespace gpugraph

// Allocation, broadcasting, and the path of an eager elementwise call.

#include "arrays.h"

#include <algorithm>
#include <cstring>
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

constexpr int kNumpyTypes[] = {NPY_FLOAT, NPY_INT32, NPY_INT64, NPY_DOUBLE, NPY_BOOL};

template <class Number>
bool put(Number value, Operand& operand) {
  std::memcpy(operand.scalar, &value, sizeof value);
  return true;
}

// An integer operand takes only whole numbers that it can hold.
bool read_scalar(PyObject* object, Operand& operand) {
  const bool is_float = operand.type == Type::float32;
  const bool is_double = operand.type == Type::float64;
  if (PyFloat_Check(object)) {
    const double value = PyFloat_AS_DOUBLE(object);
    return is_double ? put(value, operand) : is_float && put(float(value), operand);
  }
  if (!PyLong_Check(object)) return false;
  int overflow;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow) return false;
  if (is_float) return put(float(value), operand);
  if (is_double) return put(double(value), operand);
  if (operand.type == Type::int64) return put(value, operand);
  return value == std::int32_t(value) && put(std::int32_t(value), operand);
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
  Int step = size_of(formula.result.type);
  for (int i = 0; i < formula.rank; ++i) {
    const int axis = c_order ? formula.rank - 1 - i : order[i];
    formula.result.strides[axis] = step;
    step *= formula.shape[axis];
  }
}

// A letter for each operand, as programs.py has them.
std::string kinds_of(PyObject* const* operands, size_t count) {
  std::string kinds(count, 's');
  for (size_t i = 0; i < count; ++i) {
    if (!PyArray_Check(operands[i])) continue;
    const int type = PyArray_TYPE(as_array(operands[i]));
    kinds[i] = "fildb?"[std::find(kNumpyTypes, kNumpyTypes + 5, type) - kNumpyTypes];
  }
  return kinds;
}

struct EagerFunction {
  struct Known {
    std::string kinds;
    nb::object owner;
    const Program* program;  // null if there is none
  };

  const Kernels& kernels;
  nb::object translate, fallback;
  std::vector<Known> known;

  const Program* program_for(const std::string& kinds) {
    for (const Known& each : known) {
      if (each.kinds == kinds) return each.program;
    }
    const nb::object found = translate(nb::str(kinds.c_str()));
    known.push_back({kinds, found, found.is_none() ? nullptr : nb::cast<const Program*>(found)});
    return known.back().program;
  }
};

PyObject* call_eager(PyObject* self, PyObject* const* operands, Py_ssize_t count) {
  auto& function = *static_cast<EagerFunction*>(PyCapsule_GetPointer(self, nullptr));
  try {
    Formula formula;
    if (const Program* program = function.program_for(kinds_of(operands, count))) {
      if (nb::object result = program->bind(operands, count, nb::handle(), formula)) {
        evaluate(function.kernels, formula);
        return result.release().ptr();
      }
    }
  } catch (const Refusal& error) {
    set_error(error);
    return nullptr;
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  return PyObject_Vectorcall(function.fallback.ptr(), operands, count, nullptr);
}

}  // namespace

void set_error(const Refusal& error) {
  const nb::object kind = nb::module_::import_("gpugraph.errors").attr(error.kind);
  PyErr_SetString(kind.ptr(), error.what());
}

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
  if (count != given) return {};
  count = sources.size();
  formula.steps = steps.data();
  formula.step_count = int(steps.size());
  formula.arity = int(count);
  formula.words = words;
  formula.result.type = result;

  PyArrayObject* arrays[kMaxOperands];
  int rank = 0;
  for (size_t i = 0; i < count; ++i) {
    Operand& operand = formula.operands[i];
    PyObject* object = operands[sources[i].position];
    operand.type = sources[i].type;
    if (sources[i].is_scalar) {
      arrays[i] = nullptr;
      operand.data = nullptr;
      if (!read_scalar(object, operand)) return {};
    } else {
      arrays[i] = array_of(object, kNumpyTypes[int(operand.type)]);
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

  const int type = kNumpyTypes[int(result)];
  nb::object made;
  if (out && !out.is_none()) {
    PyArrayObject* array = array_of(out.ptr(), type);
    int order[kMaxRank];
    if (!array || !PyArray_ISWRITEABLE(array) || PyArray_NDIM(array) != rank ||
        !std::equal(formula.shape, formula.shape + rank, PyArray_DIMS(array)) ||
        !dense_order(formula, PyArray_STRIDES(array), PyArray_ITEMSIZE(array), order)) {
      return {};
    }
    std::copy_n(PyArray_STRIDES(array), rank, formula.result.strides);
    made = nb::borrow(out);
  } else {
    choose_strides(formula, arrays);
    PyArray_Descr* dtype = PyArray_DescrFromType(type);
    const nb::object reference = nb::steal(reinterpret_cast<PyObject*>(dtype));
    made = new_array(dtype, rank, formula.shape, formula.result.strides);
  }
  formula.result.data = PyArray_BYTES(as_array(made));
  prepare_formula(formula);
  return made;
}

Function function_named(const std::string& name) {
#define X(function) \
  if (name == #function) return Function::function;
  GPUGRAPH_FUNCTIONS(X)
  GPUGRAPH_OTHER_FUNCTIONS(X)
  GPUGRAPH_EPILOGUE_FUNCTIONS(X)
#undef X
  throw std::invalid_argument("no vector form of " + name);
}

void evaluate(const Kernels& kernels, Formula& formula) {
  Int elements = 1;
  for (int axis = 0; axis < formula.rank; ++axis) elements *= formula.shape[axis];
  if (elements <= kElementsUnderGil) return run_formula(kernels, formula);
  without_gil([&] { run_formula(kernels, formula); });
}

nb::object eager_function(const Kernels& kernels, nb::object translate, nb::object fallback) {
  static PyMethodDef method{"elementwise", PyCFunction(reinterpret_cast<void*>(call_eager)),
                            METH_FASTCALL, nullptr};
  auto function = std::make_unique<EagerFunction>(
      EagerFunction{kernels, std::move(translate), std::move(fallback), {}});
  nb::object capsule = checked(PyCapsule_New(function.get(), nullptr, [](PyObject* self) {
    delete static_cast<EagerFunction*>(PyCapsule_GetPointer(self, nullptr));
  }));
  function.release();
  return checked(PyCFunction_New(&method, capsule.ptr()));
}

}  // namespace gpugraph

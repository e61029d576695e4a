// NumPy arrays as the kernels see them. NumPy's own C interface is used because going through
// DLPack or the buffer protocol would cost more than a small kernel does.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL gpugraph_numpy_api
#ifndef GPUGRAPH_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#if NPY_ABI_VERSION < 0x02000000
#define PyDataType_ELSIZE(dtype) ((dtype)->elsize)
#endif

#include <unistd.h>

#include <exception>
#include <string>
#include <vector>

#include "tasks.h"

namespace gpugraph {

namespace nb = nanobind;

// The array, if it is one of this element type that kernels can read in place; otherwise null.
inline PyArrayObject* array_of(PyObject* object, int type) {
  if (!PyArray_Check(object)) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  const bool usable = PyArray_TYPE(array) == type && PyArray_ISALIGNED(array) &&
                      PyArray_ISNOTSWAPPED(array) && PyArray_NDIM(array) <= kMaxRank;
  return usable ? array : nullptr;
}

// Whether it is None, or such an array of float32 that is not empty.
inline bool takes(nb::handle object) {
  if (object.is_none()) return true;
  PyArrayObject* array = array_of(object.ptr(), NPY_FLOAT);
  return array && PyArray_SIZE(array) > 0;
}

// Runs `work` while other Python threads go on.
template <class Work>
void without_gil(const Work& work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // Python ends a daemon thread at exit by unwinding it, which would abort the process here.
    while (true) pause();
  }
  if (error) std::rethrow_exception(error);
}

// A dense array with these strides, or else in C order. A large one starts on a cache line.
nb::object new_array(PyArray_Descr* dtype, int rank, const Int* shape, const Int* strides);

// Makes it Python's current error.
void set_error(const Refusal&);

// A formula of formula.py, for operands of certain types.
struct Program {
  // One of the operands that a call gives. A scalar is a source for each type that it is used in.
  struct Source {
    int position;
    Type type;
    bool is_scalar;
  };

  std::vector<Step> steps;
  std::vector<Source> sources;
  Type result;
  size_t given;  // operands in a call
  Int words;

  // Fills in `formula` and returns the result, allocated unless `out` is an array. Returns an
  // empty object if the operands are not of the right kinds or do not broadcast.
  nb::object bind(PyObject* const* operands, size_t count, nb::handle out, Formula& formula) const;
};

// Throws for a name that has no vector form.
Function function_named(const std::string& name);

// Runs a bound formula, without the GIL unless it is tiny.
void evaluate(const Kernels& kernels, Formula& formula);

// A function of positional operands. It runs the program that `translate` gives for their kinds,
// which it asks for once, or else `fallback`.
nb::object eager_function(const Kernels& kernels, nb::object translate, nb::object fallback);

}  // namespace gpugraph

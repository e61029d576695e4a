// Describes Python's arguments in the plain structures that the kernels take.
#pragma once

#include "arrays.h"

namespace gpugraph {

// The Python side sees to all these conditions. They are checked again because breaking one
// would corrupt memory.
void require(bool condition, const char* what);
nb::handle writable(nb::handle object);
float* dense_floats(nb::handle object, Int size);
std::int64_t* dense_integers(nb::handle object, Int size);

// A named tuple, whose items are slow to get through a plain handle.
nb::tuple fields(nb::handle object, size_t count);

Strided strided(nb::handle object);
Strided floats(nb::handle object, int rank);
// An index of shape [layers, count].
Strided index_of(nb::handle object, Int layers, Int count);
bool adjacent(const Strided& x, int axis);
bool same_shape(const Strided& a, const Strided& b);

Image image(nb::handle object);
bool is_dense(const Image& x);
// The first matrix of a batch, as one row of pixels.
Image matrix(const Strided& x);

Window window_of(nb::handle window);
Epilogue epilogue_of(nb::handle given, nb::handle out, Int channels);
// `packed` has a row for each group, or one for all.
void attach_weights(const Kernels& kernels, Conv& conv, nb::handle packed, Int groups);

}  // namespace gpugraph

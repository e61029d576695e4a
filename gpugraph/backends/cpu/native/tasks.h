// Kernel calls that are ready to run: cut into pieces for the caches and the threads, and free of
// Python. The pieces never change the order of a sum, so results do not depend on the thread count.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

namespace gpugraph {

using Task = std::function<void()>;

// Python sees it as the error of that name in gpugraph.errors.
struct Refusal : std::runtime_error {
  Refusal(const char* kind, const std::string& what) : std::runtime_error(what), kind(kind) {}
  const char* kind;
};

// An array of any type, with strides in bytes.
struct Strided {
  char* data;
  Int itemsize;
  int rank;
  Int shape[kMaxRank], strides[kMaxRank];

  float* floats() const { return reinterpret_cast<float*>(data); }
  Int float_stride(int axis) const { return strides[axis] / Int(sizeof(float)); }
  Int size() const {
    Int count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }
};

// copy.cpp

Task copy_task(const Kernels&, const Strided& from, const Strided& to);

// gradients.cpp

// The shape's `sums` is the result.
Task weight_grad_task(const Kernels&, WeightGrad shape);
Task winograd_grad_task(const Kernels&, const WeightGrad& direct, Int tile);
Task pool_grad_task(const Kernels&, PoolGrad);

// indexing.cpp

// A copy of an index of one row, in which all but `ignored` lie in [0, length).
std::vector<std::int64_t> checked_labels(const Strided& index, Int length, std::int64_t ignored,
                                         const std::string& what);

// Arrays of rank 3 whose last axis is adjacent, an index of rank 2, and a C-ordered result.
Task gather_task(const Strided& x, const Strided& index, const std::string& what, char* out);
Task scatter_add_task(const Kernels&, const Strided& updates, const Strided& index, Int length,
                      const std::string& what, bool integers, char* out);
// Matrices of one width whose last axis is adjacent, and an index of one row.
Task gather_joined_task(const std::vector<Strided>& tables, const Strided& index,
                        const std::string& what, char* out);
// Matrices whose last axis is adjacent, and an int64 id for each of `rows`.
Task merge_rows_task(const std::int64_t* ids, const Strided& rows, Int length,
                     std::int64_t* distinct, float* sums);
Task put_rows_task(const std::int64_t* ids, const Strided& rows, const Strided& table);

// random.cpp

Task uniform_task(std::uint64_t seed, std::uint64_t stream, Int size, float* out);

// products.cpp

// Floats in a core's second-level cache.
Int cache_floats();
// The size, in whole units, of the fewest near-equal pieces that are no larger than about `most`.
Int even_piece(Int total, Int most, Int unit = 1);

// Packs weights of shape [groups, outputs, height, width, inputs] for Conv. Each group takes
// packed_size floats.
Task pack_task(const Kernels&, const Strided& weights, float* packed);
Int packed_size(const Kernels&, const Strided& weights);
Task conv_task(const Kernels&, Conv conv, Int groups);
Task pairs_task(const Kernels&, Conv conv);
Task winograd_pack_task(const Kernels&, const Strided& weights, Int tile, float* packed);
// `weights` are the untransformed ones, shaped as for pack_task.
Task winograd_task(const Kernels&, Conv conv, Int tile, const Strided& weights);
Task depthwise_task(const Kernels&, Depthwise);
// `out` is [channel][tap].
Task depthwise_grad_task(const Kernels&, DepthwiseGrad, float* out);
Task thin_matmul_task(const Kernels&, const ThinMatmul&, Int batch);

// reductions.cpp

Task pool_task(const Kernels&, const Pool&);
// Sums axes 0 and 2 of a dense array of rank 4 and divides.
Task sum_task(const Kernels&, const Strided& x, double divisor, float* out);
Task extreme_task(const Kernels&, const Strided& x, bool largest, float* out);

// elementwise.cpp

// `formula` comes with the result's shape and with strides for each of its axes.
void prepare_formula(Formula& formula);
void run_formula(const Kernels&, const Formula& formula);
// Formulas of floats, in one loop, so that even small ones are shared among threads.
void run_formulas(const Kernels&, const std::vector<Formula>& formulas);

}  // namespace gpugraph

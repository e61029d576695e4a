// Cuts a formula's arrays into blocks.

#include "axes.h"
#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kCachedFloats = 4096;  // all the values of a block, in half a first-level cache
constexpr Int kTaskElements = 16384;

}  // namespace

void prepare_formula(Formula& formula) {
  Int* strides[kMaxOperands + 1] = {formula.result.strides};
  int arrays = 1;
  for (int i = 0; i < formula.arity; ++i) {
    if (formula.operands[i].data) strides[arrays++] = formula.operands[i].strides;
  }
  formula.rank = simplify_axes(formula.rank, formula.shape, strides, arrays);

  const Int height = formula.shape[formula.rank - 2], width = formula.shape[formula.rank - 1];
  const Int values = formula.arity + formula.step_count;
  const Int capacity = std::clamp<Int>(kCachedFloats / values / 64 * 64, 256, 1024);
  // A row is cut only if it is much too long, since whole rows can reuse per-channel operands.
  formula.block_columns = width <= 2 * capacity ? width : capacity;
  formula.block_rows = std::clamp<Int>(capacity / width, 1, height);
}

void run_formula(const Kernels& kernels, const Formula& formula) {
  const int row = formula.rank - 2;
  Int blocks = ceil_div(formula.shape[row], formula.block_rows) *
               ceil_div(formula.shape[row + 1], formula.block_columns);
  for (int axis = 0; axis < row; ++axis) blocks *= formula.shape[axis];

  const Int elements = formula.block_rows * formula.block_columns;
  const Int per_task = ceil_div(kTaskElements, elements);
  const Loop loop{ceil_div(blocks, per_task), blocks * elements * (formula.step_count + 1) / 4,
                  (formula.arity + formula.step_count) * (round_up(elements, kLine) + kLine)};
  parallel_for(loop, [&](Int task, Worker& worker) {
    kernels.formula(formula, task * per_task, smaller((task + 1) * per_task, blocks), worker);
  });
}

}  // namespace gpugraph

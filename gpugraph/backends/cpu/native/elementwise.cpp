// Cuts a formula's arrays into blocks.

#include <atomic>

#include "axes.h"
#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kCachedFloats = 6144;  // all the values of a block, within a first-level cache
constexpr Int kTaskElements = 16384;

// A formula's blocks, grouped into tasks of about `task_elements`.
struct Blocks {
  Int count, per_task;
  Loop loop;

  Blocks(const Formula& formula, Int task_elements) {
    const int row = formula.rank - 2;
    count = ceil_div(formula.shape[row], formula.block_rows) *
            ceil_div(formula.shape[row + 1], formula.block_columns);
    for (int axis = 0; axis < row; ++axis) count *= formula.shape[axis];

    const Int elements = formula.block_rows * formula.block_columns;
    per_task = ceil_div(task_elements, elements);
    loop = {
        ceil_div(count, per_task), count * elements * (formula.step_count + 1) / 4,
        (formula.arity + formula.step_count) * (round_up(elements * formula.words, kLine) + kLine)};
  }

  bool run(const Kernels& kernels, const Formula& formula, Int task, Worker& worker) const {
    return kernels.formula(formula, task * per_task, smaller((task + 1) * per_task, count), worker);
  }
};

}  // namespace

void prepare_formula(Formula& formula) {
  Int* strides[kMaxOperands + 1] = {formula.result.strides};
  int arrays = 1;
  for (int i = 0; i < formula.arity; ++i) {
    if (formula.operands[i].data) strides[arrays++] = formula.operands[i].strides;
  }
  formula.rank = simplify_axes(formula.rank, formula.shape, strides, arrays);

  const Int height = formula.shape[formula.rank - 2], width = formula.shape[formula.rank - 1];
  const Int values = (formula.arity + formula.step_count) * formula.words;
  const Int capacity = std::clamp<Int>(kCachedFloats / values / 64 * 64, 256, 1024);
  // A row is cut only if it is much too long, since whole rows can reuse per-channel operands.
  formula.block_columns = width <= 2 * capacity ? width : capacity;
  formula.block_rows = std::clamp<Int>(capacity / width, 1, height);
}

void run_formula(const Kernels& kernels, const Formula& formula) {
  const Blocks blocks(formula, kTaskElements);
  std::atomic<bool> failed{false};
  parallel_for(blocks.loop, [&](Int task, Worker& worker) {
    if (!blocks.run(kernels, formula, task, worker)) failed = true;
  });
  if (failed) {
    throw Refusal("ArgumentError", "cannot divide integers by zero, but the divisor holds 0");
  }
}

void run_formulas(const Kernels& kernels, const std::vector<Formula>& formulas) {
  std::vector<Blocks> blocks;
  std::vector<Int> firsts;  // each formula's first task
  Loop all{0, 0, 0};
  for (const Formula& formula : formulas) {
    const Loop own = blocks.emplace_back(formula, kTaskElements / 2).loop;
    firsts.push_back(all.tasks);
    all = {all.tasks + own.tasks, all.cycles + own.cycles, larger(all.scratch, own.scratch)};
  }
  parallel_for(all, [&](Int task, Worker& worker) {
    const Int i = std::upper_bound(firsts.begin(), firsts.end(), task) - firsts.begin() - 1;
    // The scratch memory holds the scalars of the formula that this thread ran last.
    if (worker.memo != i) worker.memo = -1;
    blocks[i].run(kernels, formulas[i], task - firsts[i], worker);
    worker.memo = i;
  });
}

}  // namespace gpugraph

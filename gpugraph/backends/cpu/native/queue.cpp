#include "queue.h"

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "threads.h"

namespace gpugraph {
namespace {

// Stores the values that `results` names in `out`, or in new arrays. All lie as `last` does, which
// holds the last of them.
nb::list bind_results(Formula& formula, nb::handle last, nb::tuple results, nb::handle out) {
  auto* like = reinterpret_cast<PyArrayObject*>(last.ptr());
  nb::list arrays;
  for (nb::handle value : results) {
    const int step = nb::cast<int>(value) - formula.arity;
    require(step >= 0 && step < formula.step_count, "results that are steps");
    if (step == formula.step_count - 1) {
      arrays.append(last);
      continue;
    }
    nb::object kept = out.is_none() ? new_array(PyArray_DESCR(like), PyArray_NDIM(like),
                                                PyArray_DIMS(like), PyArray_STRIDES(like))
                                    : nb::object(out[arrays.size()]);
    if (!out.is_none()) {
      const Strided a = floats(writable(kept), PyArray_NDIM(like)), b = strided(last);
      require(same_shape(a, b) && std::equal(a.strides, a.strides + a.rank, b.strides),
              "results that lie alike");
    }
    formula.kept_steps[formula.kept_count] = step;
    formula.kept[formula.kept_count++] =
        PyArray_BYTES(reinterpret_cast<PyArrayObject*>(kept.ptr()));
    arrays.append(kept);
  }
  return arrays;
}

}  // namespace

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
  submit(copy_task(kernels, from, to), {x, out});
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

void Queue::gather_joined(nb::tuple tables, Object index, const std::string& what, Object out) {
  const Strided to = strided(writable(out));
  require(tables.size() && to.rank == 2 && to.size() > 0 &&
              PyArray_IS_C_CONTIGUOUS(reinterpret_cast<PyArrayObject*>(out.ptr())),
          "tables, and a dense matrix for its result");
  std::vector<Strided> from;
  for (nb::handle table : tables) {
    const Strided& x = from.emplace_back(strided(table));
    require(x.rank == 2 && x.itemsize == to.itemsize && x.shape[1] == to.shape[1] &&
                (x.shape[1] == 1 || x.strides[1] == x.itemsize),
            "matching dense rows");
  }
  submit(gather_joined_task(from, index_of(index, 1, to.shape[0]), what, to.data),
         {tables, index, out});
}

void Queue::scatter_add(Object updates, Object index, const std::string& what, Object out) {
  const Strided from = strided(updates), to = strided(writable(out));
  auto* array = reinterpret_cast<PyArrayObject*>(out.ptr());
  const bool integers = PyArray_ISINTEGER(array) && (to.itemsize == 4 || to.itemsize == 8);
  require(from.rank == 3 && to.rank == 3 && from.size() > 0 && to.size() > 0 &&
              from.shape[0] == to.shape[0] && from.shape[2] == to.shape[2] &&
              (from.shape[2] == 1 || from.strides[2] == from.itemsize) &&
              (integers || takes(out)) && array_of(updates.ptr(), PyArray_TYPE(array)) &&
              PyArray_ISCARRAY(array),
          "matching dense rows");
  submit(scatter_add_task(kernels, from, index_of(index, from.shape[0], from.shape[1]), to.shape[1],
                          what, integers, to.data),
         {updates, index, out});
}

void Queue::merge_rows(Object ids, Object rows, Int length, Object distinct, Object sums) {
  const Strided from = floats(rows, 2);
  require(adjacent(from, 1), "dense rows");
  submit(merge_rows_task(dense_integers(ids, from.shape[0]), from, length,
                         dense_integers(writable(distinct), from.shape[0]),
                         dense_floats(writable(sums), from.size())),
         {ids, rows, distinct, sums});
}

void Queue::put_rows(Object ids, Object rows, Object table) {
  const Strided from = strided(rows), to = strided(writable(table));
  auto is_dense = [](const Strided& x) { return x.shape[1] == 1 || x.strides[1] == x.itemsize; };
  require(from.rank == 2 && to.rank == 2 && from.size() > 0 && from.itemsize == to.itemsize &&
              from.shape[1] == to.shape[1] && is_dense(from) && is_dense(to),
          "matching dense rows");
  submit(put_rows_task(dense_integers(ids, from.shape[0]), from, to), {ids, rows, table});
}

void Queue::uniform(std::uint64_t seed, std::uint64_t stream, Object out) {
  const Int size = floats(out, 1).size();
  submit(uniform_task(seed, stream, size, dense_floats(writable(out), size)), {out});
}

void Queue::draw(Object key, Object out) {
  const Strided words = index_of(key, 1, 2);
  require(words.itemsize == 8 && words.strides[1] == 8, "a dense int64 key");
  const Int size = floats(out, 1).size();
  auto task = [at = reinterpret_cast<const std::uint64_t*>(words.data), size,
               to = dense_floats(writable(out), size)] { uniform_task(at[0], at[1], size, to)(); };
  submit(task, {key, out});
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

nb::object Queue::update(const Program& program, nb::list jobs, nb::tuple literals,
                         nb::tuple results, Object outs) {
  const bool fits = program.result == Type::float32 && results.size() <= kMaxKept;
  size_t final = 0;  // the position of the last step among the results
  for (size_t i = 1; i < results.size(); ++i) {
    if (nb::cast<int>(results[i]) > nb::cast<int>(results[final])) final = i;
  }
  nb::list found, used;
  std::vector<Formula> formulas;
  formulas.reserve(jobs.size());
  for (nb::handle job : jobs) {
    const nb::object operands = nb::tuple(job) + literals;
    const nb::object out = outs.is_none() ? nb::none() : nb::object(outs[found.size()]);
    const nb::object target = out.is_none() ? out : nb::object(out[final]);
    Formula formula;
    const nb::object last =
        program.bind(PySequence_Fast_ITEMS(operands.ptr()), nb::len(operands), target, formula);
    if (!fits || !last) {
      found.append(nb::none());
      continue;
    }
    found.append(bind_results(formula, last, results, out));
    formulas.push_back(formula);
    used.append(operands);
  }
  if (!records) {
    without_gil([&] { run_formulas(kernels, formulas); });
  } else if (formulas.size() == jobs.size()) {
    auto steps = std::make_shared<std::vector<Step>>(program.steps);
    for (Formula& formula : formulas) formula.steps = steps->data();
    auto task = [&kernels = kernels, formulas = std::move(formulas), steps] {
      run_formulas(kernels, formulas);
    };
    submit(std::move(task), {used, found});
  }
  return found;
}

}  // namespace gpugraph

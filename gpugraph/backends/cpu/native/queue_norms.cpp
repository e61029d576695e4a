// The Queue's norms and softmax: checks their arrays, and shares them among threads.

#include "norms.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "queue.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kTaskElements = 16384, kMostParts = 64;

Int size_of(nb::handle object) {
  require(PyArray_Check(object.ptr()), "an array");
  return PyArray_SIZE(reinterpret_cast<PyArrayObject*>(object.ptr()));
}

const float* optional(nb::handle object, Int size) {
  return object.is_none() ? nullptr : dense_floats(object, size);
}

float* result(nb::handle object, Int size) { return dense_floats(writable(object), size); }

// A batch norm, cut into blocks by its shape alone, with the vectors that its passes read.
class Channels {
 public:
  Channels(const Kernels& kernels, nb::handle x, nb::handle dy, nb::tuple norm, Int inner,
           nb::handle out)
      : kernels_(*kernels.norms) {
    const Int size = size_of(x), count = size_of(norm[1]);
    require(size > 0 && count > 0 && inner > 0 && size % inner == 0 && size / inner % count == 0,
            "whole channels");
    const nb::object activation = norm[6];
    job.x = dense_floats(x, size), job.dy = optional(dy, size), job.out = result(out, size);
    job.outer = size / inner / count, job.channels = count, job.inner = inner;
    job.activation = activation.is_none() ? Function::to_float32
                                          : function_named(nb::cast<std::string>(activation));
    job.parameter = float(nb::cast<double>(norm[7]));
    scale_ = dense_floats(norm[1], count), job.bias = dense_floats(norm[2], count);
    job.mean = dense_floats(norm[3], count), variance = dense_floats(norm[4], count);
    epsilon_ = float(nb::cast<double>(norm[5]));

    width_ = inner == 1 ? smaller(count, kNormColumns)
                        : std::clamp<Int>(kTaskElements / (job.outer * inner), 1, count);
    across_ = ceil_div(count, width_);
    const Int least = larger(kTaskElements / (width_ * inner), inner == 1 ? kNormTerms : 1);
    height_ = larger(least, ceil_div(job.outer, ceil_div(kMostParts, across_)));
    parts_ = ceil_div(job.outer, height_);
  }

  double terms() const { return double(job.outer * job.inner); }
  float inverse(Int c) const { return 1 / std::sqrt(variance[c] + epsilon_); }

  void find_factors() {
    factors_.resize(job.channels);
    for (Int c = 0; c < job.channels; ++c) factors_[c] = scale_[c] * inverse(c);
    job.factor = factors_.data();
  }

  // The first sum of each channel, then the second of each.
  std::vector<double> sum(BatchNorm::Pass pass) const {
    const Int count = 2 * job.channels;
    std::vector<double> sums(parts_ * count);
    run(pass, sums.data());
    for (Int part = 1; part < parts_; ++part) {
      for (Int i = 0; i < count; ++i) sums[i] += sums[part * count + i];
    }
    return sums;
  }

  void run(BatchNorm::Pass pass, double* sums = nullptr) const {
    const Int tasks = parts_ * across_, count = job.channels;
    const bool backwards = !sums;
    parallel_for({tasks, job.outer * count * job.inner / 2, 0, backwards}, [&](Int task, Worker&) {
      const Int part = task / across_, top = part * height_, left = task % across_ * width_;
      double* own = sums ? sums + 2 * part * count : nullptr;
      kernels_.batch_norm(job, pass,
                          {top, smaller(top + height_, job.outer), left,
                           smaller(left + width_, count), own, own ? own + count : nullptr});
    });
  }

  BatchNorm job{};
  const float* variance;

 private:
  const NormKernels& kernels_;
  const float* scale_;
  float epsilon_;
  Int width_, across_, height_, parts_;
  std::vector<float> factors_;
};

Rows rows_of(nb::handle x, Int length) {
  const Int size = size_of(x);
  require(size > 0 && length > 0 && size % length == 0, "whole rows");
  return {dense_floats(x, size), nullptr, nullptr, size / length, length};
}

// With a gradient, if any, and a result that are like `x`.
Rows rows_of(nb::handle x, nb::handle dy, Int length, nb::handle out) {
  Rows rows = rows_of(x, length);
  rows.dy = optional(dy, rows.count * length), rows.out = result(out, rows.count * length);
  return rows;
}

template <class Job>
Task row_task(void (*kernel)(const Job&, Int, Int), const Job& job) {
  const Int count = job.rows.count, height = ceil_div(kTaskElements / 4, job.rows.length);
  return [=] {
    parallel_for({ceil_div(count, height), count * (job.rows.length + 64), 0},
                 [&](Int task, Worker&) {
                   kernel(job, task * height, smaller((task + 1) * height, count));
                 });
  };
}

}  // namespace

void Queue::batch_norm(Object x, Object norm, Object residual, Int inner, Object out) {
  Channels given(kernels, x, nb::none(), fields(norm, 8), inner, out);
  given.job.residual = optional(residual, size_of(x));
  const auto task = [=] {
    Channels channels = given;
    channels.find_factors();
    channels.run(BatchNorm::forward);
  };
  submit(task, {x, norm, residual, out});
}

void Queue::batch_norm_training(Object x, Object norm, Object residual, Int inner, double momentum,
                                Object out, nb::tuple statistics) {
  require(statistics.size() == 4, "four statistics");
  Channels given(kernels, x, nb::none(), fields(norm, 8), inner, out);
  given.job.residual = optional(residual, size_of(x));
  float* found[4];
  for (int i = 0; i < 4; ++i) found[i] = result(statistics[i], given.job.channels);
  const float kept = float(momentum), taken = float(1 - momentum);
  const auto task = [=] {
    Channels channels = given;
    BatchNorm& job = channels.job;
    const std::vector<double> sums = channels.sum(BatchNorm::sums);
    for (Int c = 0; c < job.channels; ++c) {
      const double offset = sums[c] / channels.terms();
      const double variance = sums[job.channels + c] / channels.terms() - offset * offset;
      found[0][c] = float(job.x[c * inner] + offset);
      found[1][c] = float(variance < 0 ? 0 : variance);
      found[2][c] = job.mean[c] * kept + found[0][c] * taken;
      found[3][c] = channels.variance[c] * kept + found[1][c] * taken;
    }
    job.mean = found[0], channels.variance = found[1];
    channels.find_factors();
    channels.run(BatchNorm::forward);
  };
  submit(task, {x, norm, residual, out, statistics});
}

void Queue::batch_norm_grad(Object x, Object dy, Object norm, Int inner, bool of_batch, Object dx,
                            Object dscale, Object dbias) {
  require(!dy.is_none(), "a gradient");
  const Channels given(kernels, x, dy, fields(norm, 8), inner, dx);
  const Int count = given.job.channels;
  const bool sums_wanted = of_batch || !dscale.is_none();
  float* of_scale = sums_wanted ? result(dscale, count) : nullptr;
  float* of_bias = sums_wanted ? result(dbias, count) : nullptr;
  const auto task = [=] {
    Channels channels = given;
    BatchNorm& job = channels.job;
    channels.find_factors();
    std::vector<float> slopes(count), levels(count);
    if (sums_wanted) {
      const std::vector<double> sums = channels.sum(BatchNorm::gradient_sums);
      for (Int c = 0; c < count; ++c) {
        const double inverse = channels.inverse(c), share = job.factor[c] / channels.terms();
        of_scale[c] = float(sums[count + c] * inverse), of_bias[c] = float(sums[c]);
        slopes[c] = float(sums[count + c] * inverse * inverse * share);
        levels[c] = float(sums[c] * share);
      }
    }
    if (of_batch) job.slope = slopes.data(), job.level = levels.data();
    channels.run(BatchNorm::backward);
  };
  submit(task, {x, dy, norm, dx, dscale, dbias});
}

void Queue::softmax(Object x, Object dy, Int length, double floor, bool logarithm, Object out) {
  const Softmax job{rows_of(x, dy, length, out), float(floor), logarithm};
  submit(row_task(kernels.norms->softmax, job), {x, dy, out});
}

void Queue::layer_norm(Object x, Object scale, Object bias, Int length, double epsilon,
                       Object out) {
  const LayerNorm job{rows_of(x, nb::none(), length, out), optional(scale, length),
                      optional(bias, length), float(epsilon)};
  submit(row_task(kernels.norms->layer_norm, job), {x, scale, bias, out});
}

void Queue::layer_norm_grad(Object x, Object dy, Object scale, Int length, double epsilon,
                            Object dx, Object dscale, Object dbias) {
  require(!dy.is_none(), "a gradient");
  const LayerNorm job{rows_of(x, dy, length, dx), optional(scale, length), nullptr, float(epsilon)};
  float* of_scale = dscale.is_none() ? nullptr : result(dscale, length);
  float* of_bias = of_scale ? result(dbias, length) : nullptr;
  // Each part has sums of its own, which must cost little beside its rows.
  const Int count = job.rows.count, least = larger(kTaskElements / length, of_scale ? 16 : 1);
  const Int height = larger(least, ceil_div(count, kMostParts)), parts = ceil_div(count, height);
  const auto task = [=, kernel = kernels.norms->layer_norm_grad] {
    const Int size = of_scale ? 2 * length : 0;
    std::vector<double> sums(parts * size);
    parallel_for({parts, count * (length + 64), 2 * length}, [&](Int part, Worker& worker) {
      double* own = size ? &sums[part * size] : nullptr;
      kernel(job, part * height, smaller((part + 1) * height, count), own, worker);
    });
    if (!size) return;
    for (Int part = 1; part < parts; ++part) {
      for (Int i = 0; i < size; ++i) sums[i] += sums[part * size + i];
    }
    std::copy_n(sums.begin(), length, of_scale);
    std::copy_n(sums.begin() + length, length, of_bias);
  };
  submit(task, {x, dy, scale, dx, dscale, dbias});
}

void Queue::cross_entropy(Object x, Object label, Object dy, Int length, std::int64_t ignore_index,
                          const std::string& what, Object statistics, Object out) {
  CrossEntropy job{rows_of(x, length), nullptr, nullptr, ignore_index, nullptr};
  const Int count = job.rows.count;
  job.rows.dy = optional(dy, count);
  job.rows.out = result(out, job.rows.dy ? count * length : count);
  job.statistics = result(statistics, 2 * count);
  if (array_of(label.ptr(), NPY_FLOAT)) {
    job.weights = dense_floats(label, count * length);
    return submit(row_task(kernels.norms->cross_entropy, job), {x, label, dy, statistics, out});
  }
  const auto task = [=, index = index_of(label, 1, count), kernel = kernels.norms->cross_entropy] {
    // The labels that are used must be the ones checked, whoever else can write to their array.
    const std::vector<std::int64_t> labels = checked_labels(index, length, ignore_index, what);
    CrossEntropy checked = job;
    checked.labels = labels.data();
    row_task(kernel, checked)();
  };
  submit(task, {x, label, dy, statistics, out});
}

void bind_norms(nb::class_<Queue>& queue) {
  const auto given = nb::arg();
  const auto maybe = nb::arg().none();
  queue.def("batch_norm", &Queue::batch_norm, given, given, maybe, given, given)
      .def("batch_norm_training", &Queue::batch_norm_training, given, given, maybe, given, given,
           given, given)
      .def("batch_norm_grad", &Queue::batch_norm_grad, given, given, given, given, given, given,
           maybe, maybe)
      .def("softmax", &Queue::softmax, given, maybe, given, given, given, given)
      .def("layer_norm", &Queue::layer_norm, given, maybe, maybe, given, given, given)
      .def("layer_norm_grad", &Queue::layer_norm_grad, given, given, maybe, given, given, given,
           maybe, maybe)
      .def("cross_entropy", &Queue::cross_entropy, given, given, maybe, given, given, given, given,
           given);
}

}  // namespace gpugraph

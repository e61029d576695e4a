// Softmax, layer norm and cross-entropy. A row is read from memory once, and then from the cache.
#pragma once

#include "../norms.h"
#include "functions.h"

namespace gpugraph {
namespace {

#define LAMBDA __attribute__((always_inline))

// The first `count` lanes of `x`, and `other` in the rest.
INLINE Vec first_lanes_of(Vec x, Int count, float other = 0) {
  return count >= kLanes ? x : lane_numbers() < std::int32_t(count) ? x : splat(other);
}

// Joins the lanes as a tree, since short rows spend much of their time here.
template <class Vector, class Join>
INLINE float join_lanes(Vector x, Join join) {
  if constexpr (sizeof x == 16) {
    return join(join(x[0], x[2]), join(x[1], x[3]));
  } else {
    typedef float Half __attribute__((vector_size(sizeof x / 2)));
    Half low, high;
    __builtin_memcpy(&low, &x, sizeof low);
    __builtin_memcpy(&high, reinterpret_cast<const char*>(&x) + sizeof low, sizeof high);
    return join_lanes(join(low, high), join);
  }
}

// Calls body(position, lanes) for each vector of a run. All calls but the last know their lanes.
template <class Body>
INLINE void each_vector(Int length, Body body) {
  Int i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, kLanes);
  if (i < length) body(i, length - i);
}

// Joins term(position, lanes) over a run, in four chains that do not wait for each other.
template <class Term, class Join>
INLINE float join_run(Int first, Int end, float start, Term term, Join join) {
  Vec totals[4] = {splat(start), splat(start), splat(start), splat(start)};
  Int i = first;
  for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
    UNROLL for (int v = 0; v < 4; ++v) totals[v] = join(totals[v], term(i + v * kLanes, kLanes));
  }
  for (; i + kLanes <= end; i += kLanes) totals[0] = join(totals[0], term(i, kLanes));
  if (i < end) totals[1] = join(totals[1], first_lanes_of(term(i, end - i), end - i, start));
  return join_lanes(join(join(totals[0], totals[1]), join(totals[2], totals[3])), join);
}

template <class Term>
INLINE double sum_run(Int length, Term term) {
  constexpr Int kSpan = kNormTerms * kLanes;
  double total = 0;
  for (Int i = 0; i < length; i += kSpan) {
    total += join_run(i, smaller(i + kSpan, length), 0, term, [](auto a, auto b) { return a + b; });
  }
  return total;
}

// Passes over NaN, which then spreads through the sum of the powers.
INLINE float largest(const float* x, Int length) {
  return join_run(
      0, length, -kInfinity, [=](Int i, Int n) LAMBDA { return load(x + i, n); },
      [](auto a, auto b) { return b > a ? b : a; });
}

// Powers below this cannot change a sum that holds a 1, and subnormal numbers are slow.
constexpr float kNegligible = -80;

INLINE double sum_of_powers(const float* x, Int length, float top, float floor = kNegligible) {
  const Vec limit = splat(floor > kNegligible ? floor : kNegligible);
  return sum_run(length, [=](Int i, Int n)
                             LAMBDA { return math::exp(at_least(load(x + i, n) - top, limit)); });
}

INLINE void softmax_row(const float* x, float* y, Int length, float floor, bool logarithm) {
  const float top = largest(x, length);
  auto shifted = [=](Int i, Int n) LAMBDA { return at_least(load(x + i, n) - top, splat(floor)); };
  if (logarithm) {
    const float level = __builtin_logf(float(sum_of_powers(x, length, top, floor)));
    return each_vector(length,
                       [=](Int i, Int n) LAMBDA { store(y + i, shifted(i, n) - level, n); });
  }
  if (length <= kLanes) {  // in a register, so that no row waits for its own stores
    const Vec powers =
        first_lanes_of(math::exp(first_lanes_of(shifted(0, length), length)), length);
    return store(y, powers * (1 / join_lanes(powers, [](auto a, auto b) { return a + b; })),
                 length);
  }
  auto store_powers = [=](auto exp) LAMBDA {
    return sum_run(length, [=](Int i, Int n) LAMBDA {
      const Vec power = exp(first_lanes_of(shifted(i, n), n));
      store(y + i, power, n);
      return power;
    });
  };
  const double total = floor >= kNegligible
                           ? store_powers([](Vec x) LAMBDA { return math::normal_exp(x); })
                           : store_powers([](Vec x) LAMBDA { return math::exp(x); });
  const float share = 1 / float(total);
  each_vector(length, [=](Int i, Int n) LAMBDA { store(y + i, load(y + i, n) * share, n); });
}

INLINE void softmax_grad_row(const float* y, const float* dy, float* dx, Int length,
                             bool logarithm) {
  const float total = float(sum_run(length, [=](Int i, Int n) LAMBDA {
    return logarithm ? load(dy + i, n) : load(dy + i, n) * load(y + i, n);
  }));
  each_vector(length, [=](Int i, Int n) LAMBDA {
    const Vec g = load(dy + i, n), result = load(y + i, n);
    store(dx + i, logarithm ? g - math::exp(result) * total : result * (g - total), n);
  });
}

void softmax(const Softmax& job, Int first, Int end) {
  const auto [x, dy, out, count, length] = job.rows;
  for (Int at = first * length; at < end * length; at += length) {
    dy ? softmax_grad_row(x + at, dy + at, out + at, length, job.logarithm)
       : softmax_row(x + at, out + at, length, job.floor, job.logarithm);
  }
}

struct Spread {
  float mean, inverse;  // of the standard deviation
};

INLINE Spread spread_of(const float* x, Int length, float epsilon) {
  // Measuring from the first element keeps the mean accurate for values far from zero.
  const float pivot = x[0];
  const double share = 1.0 / double(length);
  const float mean = float(
      pivot + share * sum_run(length, [=](Int i, Int n) LAMBDA { return load(x + i, n) - pivot; }));
  const double squares = sum_run(length, [=](Int i, Int n) LAMBDA {
    const Vec d = load(x + i, n) - mean;
    return d * d;
  });
  return {mean, 1 / __builtin_sqrtf(float(squares * share) + epsilon)};
}

void layer_norm(const LayerNorm& job, Int first, Int end) {
  const Int length = job.rows.length;
  const float *scale = job.scale, *bias = job.bias;
  for (Int row = first; row < end; ++row) {
    const float* x = job.rows.x + row * length;
    float* y = job.rows.out + row * length;
    const Spread spread = spread_of(x, length, job.epsilon);
    each_vector(length, [=](Int i, Int n) LAMBDA {
      Vec result = (load(x + i, n) - spread.mean) * spread.inverse;
      if (scale) result *= load(scale + i, n);
      if (bias) result += load(bias + i, n);
      store(y + i, result, n);
    });
  }
}

void layer_norm_grad(const LayerNorm& job, Int first, Int end, double* sums, Worker& worker) {
  const Int length = job.rows.length;
  const float* scale = job.scale;
  float *of_scale = worker.scratch, *of_bias = of_scale + length;
  for (Int row = first; row < end; ++row) {
    const float *x = job.rows.x + row * length, *dy = job.rows.dy + row * length;
    float* dx = job.rows.out + row * length;
    const Int term = (row - first) % kNormTerms;
    if (sums && term == 0) __builtin_memset(of_scale, 0, 2 * length * sizeof(float));

    const Spread spread = spread_of(x, length, job.epsilon);
    auto unit = [=](Int i, Int n)
                    LAMBDA { return (load(x + i, n) - spread.mean) * spread.inverse; };
    auto scaled = [=](Int i, Int n) LAMBDA {
      return scale ? load(dy + i, n) * load(scale + i, n) : load(dy + i, n);
    };
    auto product = [=](Int i, Int n) LAMBDA { return scaled(i, n) * unit(i, n); };
    const float level = float(sum_run(length, scaled)) / float(length);
    const float slope = float(sum_run(length, product)) / float(length);
    each_vector(length, [=](Int i, Int n) LAMBDA {
      const Vec g = load(dy + i, n), u = unit(i, n);
      store(dx + i, (scaled(i, n) - fma(u, slope, splat(level))) * spread.inverse, n);
      if (!sums) return;
      store(of_scale + i, fma(g, u, load(of_scale + i, n)), n);
      store(of_bias + i, g + load(of_bias + i, n), n);
    });

    if (sums && (term == kNormTerms - 1 || row == end - 1)) {
      for (Int i = 0; i < 2 * length; ++i) sums[i] += of_scale[i];
    }
  }
}

INLINE void cross_entropy_row(const CrossEntropy& job, Int row) {
  const Int length = job.rows.length;
  const float* x = job.rows.x + row * length;
  const float top = largest(x, length);
  const double total = sum_of_powers(x, length, top);
  const float level = float(__builtin_log(total));
  if (job.labels) {
    job.rows.out[row] = level - (x[job.labels[row]] - top);
  } else {
    const float* weights = job.weights + row * length;
    job.rows.out[row] = float(sum_run(length, [=](Int i, Int n) LAMBDA {
      // A class of weight 0 adds nothing, even where its logit is minus infinity.
      const Vec w = load(weights + i, n);
      return w == 0 ? Vec{} : w * (level - (load(x + i, n) - top));
    }));
  }
  job.statistics[2 * row] = top;
  job.statistics[2 * row + 1] = float(1 / total);
}

INLINE void cross_entropy_grad_row(const CrossEntropy& job, Int row) {
  const Int length = job.rows.length;
  const float* x = job.rows.x + row * length;
  const float* weights = job.labels ? nullptr : job.weights + row * length;
  float* dx = job.rows.out + row * length;
  const float g = job.rows.dy[row], top = job.statistics[2 * row];
  const float factor = g * job.statistics[2 * row + 1];
  each_vector(length, [=](Int i, Int n) LAMBDA {
    const Vec share = math::exp(first_lanes_of(load(x + i, n) - top, n)) * factor;
    store(dx + i, weights ? share - load(weights + i, n) * g : share, n);
  });
  if (job.labels) dx[job.labels[row]] -= g;
}

void cross_entropy(const CrossEntropy& job, Int first, Int end) {
  const Int results = job.rows.dy ? job.rows.length : 1;
  for (Int row = first; row < end; ++row) {
    if (job.labels && job.labels[row] == job.ignore_index) {
      __builtin_memset(job.rows.out + row * results, 0, results * sizeof(float));
    } else {
      job.rows.dy ? cross_entropy_grad_row(job, row) : cross_entropy_row(job, row);
    }
  }
}

}  // namespace
}  // namespace gpugraph

// Queue's walks along sequences, which backends/trellis.py describes. A task is one sequence.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "queue.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();
// Beside a sum that is larger than this, whatever has underflowed does not count.
template <class Value>
constexpr Value kSound = sizeof(Value) == 4 ? 1e-20 : 1e-200;
// Smaller shares count as zero, which keeps clear of the slow denormal numbers.
template <class Value>
constexpr double kLeastLog = sizeof(Value) == 4 ? -69 : -600;

template <class T>
T* dense(nb::handle object, Int size) {
  PyArrayObject* array = array_of(object.ptr(), sizeof(T) == 4 ? NPY_FLOAT : NPY_DOUBLE);
  require(array && PyArray_IS_C_CONTIGUOUS(array) && PyArray_SIZE(array) == size,
          "a C-ordered array of the right type and size");
  return static_cast<T*>(PyArray_DATA(array));
}

// NaN beats every number.
template <class T>
T greater(T a, T b) {
  return (b > a) | (b != b) ? b : a;
}

// exp(part - whole), for a part that only rounding can make the larger.
template <class Value>
Value share(double part, double whole) {
  const double gap = part - whole;
  if (part == kNever || gap < kLeastLog<Value>) return 0;
  return gap >= 0 ? Value(1) : std::exp(Value(gap));
}

template <class Term>
double greatest(Int count, const Term& term) {
  double top = kNever;
  for (Int k = 0; k < count; ++k) top = greater(top, term(k));
  return top;
}

template <class Value, class Term>
double log_sum(Int count, const Term& term) {
  const double top = greatest(count, term);
  Value sum = 0;
  for (Int k = 0; k < count; ++k) sum += share<Value>(term(k), top);
  return sum == 1 ? top : top + std::log(sum);
}

// Divides `whole` in proportion to exp(term). Terms such as -1e30 round to their own log-sum, so
// shares of that would add up to more than the whole, and grow at every step.
template <class Value, class Term>
void apportion(Value whole, Int count, const Term& term, Value* parts) {
  const double top = greatest(count, term);
  Value sum = 0;
  for (Int k = 0; k < count; ++k) sum += parts[k] = share<Value>(term(k), top);
  const Value scale = sum == 0 ? 0 : whole / sum;
  for (Int k = 0; k < count; ++k) parts[k] *= scale;
}

template <class Value>
struct Trellis {
  const Value *scores, *moves;
  const std::int64_t* lengths;
  Int batch, steps, states, sources;
  bool banded;

  Trellis(nb::handle given_scores, nb::handle given_moves, nb::handle given_lengths) {
    const Strided x = strided(given_scores), m = strided(given_moves);
    require(x.rank == 3 && x.size() > 0 && (m.rank == 2 || m.rank == 3), "scores and moves");
    batch = x.shape[0], steps = x.shape[1], states = x.shape[2], banded = m.rank == 3;
    sources = banded ? m.shape[1] - 2 : states;
    require(sources > 0, "a way into each state");
    scores = dense<Value>(given_scores, x.size());
    moves = dense<Value>(given_moves, (banded ? batch : 1) * move_count());
    lengths = dense_integers(given_lengths, batch);
  }

  Int cells() const { return steps * states; }
  Int move_count() const { return (sources + 2) * states; }
  Int length(Int b) const { return std::clamp<Int>(lengths[b], 0, steps); }
  const Value* moves_of(Int b) const { return moves + (banded ? b * move_count() : 0); }
  Int ways_into(Int j) const { return banded ? smaller(sources, j + 1) : sources; }
  Int source(Int j, Int k) const { return banded ? j - k : k; }
  Loop loop(Int values) const {
    return {batch, batch * cells() * (32 + sources / 2), values * Int(sizeof(Value) / 4)};
  }
};

// A dense step as a product of probabilities, with one exponential for each state, not each move.
template <class Value>
struct Factors {
  Int n;
  std::vector<Value> tops, into, out_of;  // exp(move - top of its column), and the transpose

  explicit Factors(const Trellis<Value>& x)
      : n(x.banded ? 0 : x.states), tops(n, Value(kNever)), into(n * n), out_of(n * n) {
    const Value* moves = x.moves + 2 * n;
    for (Int at = 0; at < n * n; ++at) tops[at % n] = greater(tops[at % n], moves[at]);
    for (Int i = 0; i < n; ++i) {
      for (Int j = 0; j < n; ++j) {
        into[i * n + j] = out_of[j * n + i] = share<Value>(moves[i * n + j], tops[j]);
      }
    }
  }

  void multiply(const Value* row, const Value* matrix, Value* __restrict out) const {
    std::fill_n(out, n, 0);
    for (Int i = 0; i < n; ++i) {
      for (Int j = 0; j < n; ++j) out[j] += row[i] * matrix[i * n + j];
    }
  }

  // Returns the logarithm of the scale that `weights` and `sums` lack.
  double step(const double* before, Value* weights, Value* sums) const {
    const double top = greatest(n, [&](Int i) { return before[i]; });
    for (Int i = 0; i < n; ++i) weights[i] = share<Value>(before[i], top);
    multiply(weights, into.data(), sums);
    return top;
  }
};

template <class Value>
double sum_paths(const Trellis<Value>& x, const Factors<Value>& factors, Int b, double* alphas,
                 Value* scratch) {
  const Int n = x.states, length = x.length(b);
  const Value *scores = x.scores + b * x.cells(), *moves = x.moves_of(b);
  Value *weights = scratch, *sums = scratch + n;
  std::fill(alphas + length * n, alphas + x.cells(), 0);
  if (!length) return 0;
  for (Int j = 0; j < n; ++j) alphas[j] = double(scores[j]) + moves[j];
  for (Int at = n; at < length * n; at += n) {
    const double *before = alphas + at - n, top = factors.step(before, weights, sums);
    for (Int j = 0; j < n; ++j) {
      auto way = [&](Int k) { return before[x.source(j, k)] + moves[(k + 2) * n + j]; };
      const double reached = !x.banded && sums[j] > kSound<Value>
                                 ? top + factors.tops[j] + std::log(sums[j])
                                 : log_sum<Value>(x.ways_into(j), way);
      alphas[at + j] = reached + scores[at + j];
    }
  }
  return log_sum<Value>(n, [&](Int j) { return alphas[(length - 1) * n + j] + moves[n + j]; });
}

// The probability of each state at each step, and how often each dense move is expected.
template <class Value>
void expect(const Trellis<Value>& x, const Factors<Value>& factors, Int b, const double* alphas,
            Value* chances, Value* counts, Value* scratch) {
  const Int n = x.states, length = x.length(b), last = (length - 1) * n;
  const Value* moves = x.moves_of(b);
  Value *weights = scratch, *sums = scratch + n, *ratios = scratch + 2 * n;
  std::fill_n(chances, x.cells(), 0);
  if (counts) std::fill_n(counts, x.move_count(), 0);
  if (!length) return;
  apportion(Value(1), n, [&](Int j) { return alphas[last + j] + moves[n + j]; }, chances + last);
  for (Int at = last; at > 0; at -= n) {
    const double* before = alphas + at - n;
    Value *now = chances + at, *earlier = now - n;
    if (!x.banded) {
      factors.step(before, weights, sums);
      for (Int j = 0; j < n; ++j) ratios[j] = sums[j] > kSound<Value> ? now[j] / sums[j] : 0;
      factors.multiply(ratios, factors.out_of.data(), earlier);
      for (Int i = 0; i < n; ++i) {
        const Value weight = weights[i], *into = &factors.into[i * n];
        Value* __restrict row = counts + (i + 2) * n;
        earlier[i] *= weight;
        for (Int j = 0; j < n; ++j) row[j] += weight * ratios[j] * into[j];
      }
    }
    for (Int j = 0; j < n; ++j) {
      if (now[j] < kSound<Value> || (!x.banded && sums[j] > kSound<Value>)) continue;
      auto way = [&](Int k) { return before[x.source(j, k)] + moves[(k + 2) * n + j]; };
      apportion(now[j], x.ways_into(j), way, weights);
      for (Int k = 0; k < x.ways_into(j); ++k) {
        earlier[x.source(j, k)] += weights[k];
        if (counts) counts[(k + 2) * n + j] += weights[k];
      }
    }
  }
  if (counts) std::copy_n(chances, n, counts), std::copy_n(chances + last, n, counts + n);
}

// The best score of paths into LANES states from `first` on. NaN is left to the caller.
template <Int LANES, class Value>
void best_ways(const Value* before, const Value* moves, Int n, Int first, Value* out) {
  typedef Value Vector __attribute__((vector_size(16), aligned(alignof(Value)), may_alias));
  constexpr Int kWidth = 16 / sizeof(Value), kCount = LANES / kWidth;
  Vector best[kCount];
  for (Vector& each : best) each = Vector{} + Value(kNever);
  for (Int i = 0; i < n; ++i) {
    const auto* row = reinterpret_cast<const Vector*>(moves + i * n + first);
    for (Int k = 0; k < kCount; ++k) {
      const Vector way = row[k] + before[i];
      best[k] = best[k] > way ? best[k] : way;
    }
  }
  for (Int k = 0; k < kCount; ++k) reinterpret_cast<Vector*>(out + first)[k] = best[k];
}

template <class Value>
bool stays_ordered(const Value* x, Int count) {
  int odd = 0;  // infinity would give NaN with its opposite
  for (Int i = 0; i < count; ++i) odd |= !(x[i] < -Value(kNever));
  return !odd;
}

// Only the states on the best path need their source, so that is found on the way back.
template <class Value>
void find_best(const Trellis<Value>& x, bool plain_moves, Int b, std::int64_t* path, Value* bests) {
  const Int n = x.states, length = x.length(b);
  const Value *scores = x.scores + b * x.cells(), *between = x.moves + 2 * n;
  std::fill(path + length, path + x.steps, 0);
  for (Int j = 0; j < n; ++j) bests[j] = scores[j] + x.moves[j];
  for (Int at = n; at < length * n; at += n) {
    Value *now = bests + at, *before = now - n;
    if (n >= 4 && plain_moves && stays_ordered(before, n)) {
      Int j = 0;
      for (; j + 16 <= n; j += 16) best_ways<16>(before, between, n, j, now);
      for (; j < n; j += 4) best_ways<4>(before, between, n, smaller(j, n - 4), now);
    } else {
      std::fill_n(now, n, Value(kNever));
      for (Int i = 0; i < n; ++i) {
        for (Int j = 0; j < n; ++j) now[j] = greater(now[j], before[i] + between[i * n + j]);
      }
    }
    for (Int j = 0; j < n; ++j) now[j] += scores[at + j];
  }
  const Value* onward = x.moves + n;
  for (Int t = length - 1, stride = 1; t >= 0; --t, stride = n) {
    Int winner = 0;
    Value best = bests[t * n] + onward[0];
    for (Int i = 1; i < n && best == best; ++i) {
      const Value way = bests[t * n + i] + onward[i * stride];
      if (!(way <= best)) winner = i, best = way;
    }
    path[t] = winner, onward = between + winner;
  }
}

// Calls `make` with the Trellis of the scores' type.
template <class Make>
Task with_trellis(nb::handle scores, nb::handle moves, nb::handle lengths, const Make& make) {
  if (array_of(scores.ptr(), NPY_DOUBLE)) return make(Trellis<double>(scores, moves, lengths));
  return make(Trellis<float>(scores, moves, lengths));
}

}  // namespace

void Queue::path_sums(Object scores, Object moves, Object lengths, Object totals, Object alphas) {
  auto make = [&]<class Value>(const Trellis<Value>& x) -> Task {
    double* total = dense<double>(writable(totals), x.batch);
    double* logs = dense<double>(writable(alphas), x.batch * x.cells());
    return [=] {
      const Factors<Value> factors(x);
      parallel_for(x.loop(2 * x.states), [&](Int b, Worker& worker) {
        auto* scratch = reinterpret_cast<Value*>(worker.scratch);
        total[b] = sum_paths(x, factors, b, logs + b * x.cells(), scratch);
      });
    };
  };
  submit(with_trellis(scores, moves, lengths, make), {scores, moves, lengths, totals, alphas});
}

void Queue::path_sums_grad(Object scores, Object moves, Object lengths, Object alphas, Object dy,
                           Object dscores, Object dmoves) {
  auto make = [&]<class Value>(const Trellis<Value>& x) -> Task {
    const double* logs = dense<double>(alphas, x.batch * x.cells());
    const double* seeds = dense<double>(dy, x.batch);
    Value* all_chances = dense<Value>(writable(dscores), x.batch * x.cells());
    const Int count = x.banded ? 0 : x.move_count();
    Value* all_counts = count ? dense<Value>(writable(dmoves), x.batch * count) : nullptr;
    return [=] {
      const Factors<Value> factors(x);
      parallel_for(x.loop(3 * x.states), [&](Int b, Worker& worker) {
        Value *chances = all_chances + b * x.cells(), *counts = all_counts + b * count;
        auto* scratch = reinterpret_cast<Value*>(worker.scratch);
        expect(x, factors, b, logs + b * x.cells(), chances, counts, scratch);
        const Value seed = seeds[b];
        for (Int i = 0, end = x.length(b) * x.states; i < end; ++i) chances[i] *= seed;
        for (Int i = 0; i < count; ++i) counts[i] *= seed;
      });
    };
  };
  submit(with_trellis(scores, moves, lengths, make),
         {scores, moves, lengths, alphas, dy, dscores, dmoves});
}

void Queue::best_path(Object scores, Object moves, Object lengths, Object out) {
  auto make = [&]<class Value>(const Trellis<Value>& x) -> Task {
    require(!x.banded, "dense moves");
    std::int64_t* paths = dense_integers(writable(out), x.batch * x.steps);
    return [=] {
      const bool plain = stays_ordered(x.moves, x.move_count());
      parallel_for(x.loop(x.cells()), [&](Int b, Worker& worker) {
        find_best(x, plain, b, paths + b * x.steps, reinterpret_cast<Value*>(worker.scratch));
      });
    };
  };
  submit(with_trellis(scores, moves, lengths, make), {scores, moves, lengths, out});
}

void Queue::edit_distance(Object hyps, Object refs, Object hyps_lengths, Object refs_lengths,
                          Object out) {
  const Strided h = strided(hyps), r = strided(refs);
  require(h.rank == 2 && r.rank == 2, "two matrices of tokens");
  const Int batch = h.shape[0], steps = h.shape[1], width = r.shape[1];
  const std::int64_t* guesses = dense_integers(hyps, batch * steps);
  const std::int64_t* truths = dense_integers(refs, batch * width);
  const std::int64_t* heights = dense_integers(hyps_lengths, batch);
  const std::int64_t* widths = dense_integers(refs_lengths, batch);
  float* distances = dense_floats(writable(out), batch);
  auto task = [=] {
    parallel_for({batch, 3 * batch * steps * width, 2 * width + 2}, [&](Int b, Worker& worker) {
      const Int m = std::clamp<Int>(heights[b], 0, steps), n = std::clamp<Int>(widths[b], 0, width);
      const std::int64_t* truth = truths + b * width;
      auto* row = reinterpret_cast<Int*>(worker.scratch);
      std::iota(row, row + n + 1, 0);
      for (Int i = 0; i < m; ++i) {
        const std::int64_t token = guesses[b * steps + i];
        Int corner = i, left = row[0] = i + 1;
        for (Int j = 1; j <= n; ++j) {
          const Int above = row[j], best = std::min(above + 1, corner + (truth[j - 1] != token));
          row[j] = left = std::min(left + 1, best);
          corner = above;
        }
      }
      distances[b] = float(row[n]);
    });
  };
  submit(task, {hyps, refs, hyps_lengths, refs_lengths, out});
}

}  // namespace gpugraph

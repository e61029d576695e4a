// Sums and maxima over the paths through a sequence, as backends/trellis.py describes them.
//
// A block walks along one sequence, with a barrier after each step, and a thread serves a state.
// Logarithms of sums grow with the length, so they are doubles; their differences are Values.
//
// Value   float or double
// PASS    SUMS, GRADIENT or BEST
// BANDED  whether each sequence has banded moves of its own
#include "functions.cuh"
#include "index.cuh"

enum { SUMS, GRADIENT, BEST };

struct Args {
  const Value* scores;  // [batch, steps, states], dense like all the others
  const Value* moves;
  const i64* lengths;
  double* alphas;  // written by SUMS and read by GRADIENT
  double* totals;  // written by SUMS; GRADIENT reads their gradients here
  Value* cells;    // like the scores: their gradient, or scratch for BEST
  Value* counts;   // GRADIENT, unless BANDED: [batch, 2 + states, states]
  int* sources;    // scratch for BEST, like the scores
  i64* path;       // BEST: [batch, steps]
  Index steps, states, band;
};

// One sequence. `at` is always the offset of a step's first state.
struct Sequence {
  const Value *scores, *moves;
  Index n, band, end;

  INLINE Value move(Index from, Index to) const {
    return moves[(2 + (BANDED ? to - from : from)) * n + to];
  }
  INLINE Index first_source(Index to) const { return BANDED && to >= band ? to - band + 1 : 0; }
  INLINE Index end_of_sources(Index to) const { return BANDED ? to + 1 : n; }
};

// exp(part - whole), for a part that only rounding can make the larger.
INLINE Value share(double part, double whole) {
  if (part == lowest<double>()) return 0;
  return part >= whole ? Value(1) : fn::exp(Value(part - whole));
}

// The sum of exp(term) is exp(top) * sum.
struct Powers {
  double top = lowest<double>();
  Value sum = 0;

  template <class Term> INLINE Powers(Index first, Index end, const Term& term) {
    for (Index i = first; i < end; ++i) top = fn::maximum(top, term(i));
    for (Index i = first; i < end; ++i) sum += share(term(i), top);
  }
  INLINE double logarithm() const { return top + fn::log(sum); }
  INLINE Value part(double term) const { return sum == 0 ? 0 : share(term, top) / sum; }
};

INLINE Powers ending(const Sequence& s, const double* alphas) {
  return {0, s.n, [&](Index i) { return alphas[s.end - s.n + i] + s.moves[s.n + i]; }};
}

INLINE Powers ways_into(const Sequence& s, const double* before, Index j) {
  return {s.first_source(j), s.end_of_sources(j), [&](Index i) { return before[i] + s.move(i, j); }};
}

INLINE void sum_paths(const Sequence& s, double* alphas, double* total) {
  for (Index at = 0; at < s.end; at += s.n) {
    for (Index j = threadIdx.x; j < s.n; j += THREADS) {
      const double reached = at ? ways_into(s, alphas + at - s.n, j).logarithm() : s.moves[j];
      alphas[at + j] = reached + s.scores[at + j];
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) *total = s.end ? ending(s, alphas).logarithm() : 0;
}

// The part of the gradient of state j at a step that came by way of state i.
INLINE Value flow(const Sequence& s, const double* alphas, const Value* cells, Index at, Index i,
                  Index j) {
  const Value whole = cells[at + j];
  if (whole == 0) return 0;
  const double way = alphas[at - s.n + i] + s.move(i, j), alpha = alphas[at + j];
  // Sums as large as -1e30 have lost the digits that make the shares add up to 1.
  if (alpha < -1e8 || alpha > 1e8) return whole * ways_into(s, alphas + at - s.n, j).part(way);
  return whole * share(way, alpha - s.scores[at + j]);
}

INLINE void differentiate(const Sequence& s, const double* alphas, Value seed, Value* cells) {
  const Index last = s.end - s.n;
  if (Index(threadIdx.x) < s.n) {
    const Powers total = ending(s, alphas);
    for (Index i = threadIdx.x; i < s.n; i += THREADS)
      cells[last + i] = seed * total.part(alphas[last + i] + s.moves[s.n + i]);
  }
  __syncthreads();
  for (Index at = last; at > 0; at -= s.n) {
    for (Index i = threadIdx.x; i < s.n; i += THREADS) {
      Value sum = 0;
      for (Index j = BANDED ? i : 0; j < (BANDED ? lesser(i + s.band, s.n) : s.n); ++j)
        sum += flow(s, alphas, cells, at, i, j);
      cells[at - s.n + i] = sum;
    }
    __syncthreads();
  }
}

// No step waits for another here, so a thread serves a move.
INLINE void count_moves(const Sequence& s, const double* alphas, const Value* cells, Value* out) {
  for (Index move = threadIdx.x; move < (s.n + 2) * s.n; move += THREADS) {
    const Index i = move / s.n - 2, j = move % s.n;
    Value sum = 0;
    if (i >= 0)
      for (Index at = s.n; at < s.end; at += s.n) sum += flow(s, alphas, cells, at, i, j);
    else if (s.end)
      sum = cells[i == -2 ? j : s.end - s.n + j];
    out[move] = sum;
  }
}

// The first state with the best sum of `before` and every `stride`-th of `onward`.
INLINE int winner(const Value* before, const Value* onward, Index stride, Index n, Value& best) {
  int found = 0;
  best = before[0] + onward[0];
  for (Index i = 1; i < n; ++i) {
    const Value way = before[i] + onward[i * stride];
    if (above(way, best)) found = i, best = way;
  }
  return found;
}

INLINE void find_best(const Sequence& s, Value* bests, int* sources, i64* path) {
  for (Index at = 0; at < s.end; at += s.n) {
    for (Index j = threadIdx.x; j < s.n; j += THREADS) {
      Value best = s.moves[j];
      if (at) sources[at + j] = winner(bests + at - s.n, s.moves + 2 * s.n + j, s.n, s.n, best);
      bests[at + j] = best + s.scores[at + j];
    }
    __syncthreads();
  }
  if (threadIdx.x || !s.end) return;
  Value best;
  int state = winner(bests + s.end - s.n, s.moves + s.n, 1, s.n, best);
  for (Index t = s.end / s.n - 1; t > 0; --t) path[t] = state, state = sources[t * s.n + state];
  path[0] = state;
}

template <class T> INLINE void clear(T* x, Index first, Index end) {
  for (Index i = first + threadIdx.x; i < end; i += THREADS) x[i] = 0;
}

KERNEL __launch_bounds__(THREADS, 1) NAME(const Args a) {
  await_earlier_kernels();
  const Index b = blockIdx.x, n = a.states, size = a.steps * n, first = b * size;
  const Index length = lesser<i64>(fn::maximum<i64>(a.lengths[b], 0), a.steps);
  const Value* moves = a.moves + (BANDED ? b * (a.band + 2) * n : 0);
  const Sequence s{a.scores + first, moves, n, a.band, length * n};
  if constexpr (PASS == SUMS) {
    clear(a.alphas + first, s.end, size);
    sum_paths(s, a.alphas + first, a.totals + b);
  } else if constexpr (PASS == GRADIENT) {
    clear(a.cells + first, s.end, size);
    if (length) differentiate(s, a.alphas + first, a.totals[b], a.cells + first);
    if (!BANDED) count_moves(s, a.alphas + first, a.cells + first, a.counts + b * (n + 2) * n);
  } else {
    clear(a.path + b * a.steps, length, a.steps);
    find_best(s, a.cells + first, a.sources + first, a.path + b * a.steps);
  }
}

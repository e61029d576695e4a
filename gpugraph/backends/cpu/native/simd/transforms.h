// Winograd's transforms along one axis: `Tile` outputs of `Taps` taps take Tile + Taps - 1 products.
#pragma once

#include "vector.h"

namespace gpugraph {
namespace {

// Polynomials are evaluated at 0, at pairs of opposite points, and at infinity, in that order.
template <int Pairs>
struct Points {
  double at[Pairs]{};
  // In powers of x squared from the lowest: the polynomials with all the pairs as roots, and with
  // all but one.
  double all[Pairs + 1]{1}, others[Pairs][Pairs]{};
  double scale[Pairs]{};

  constexpr Points() {
    // These round the least, several times less than the textbook's 1 and 2.
    constexpr double best[3][3] = {{1}, {0.625, 1.5}, {0.5, 1, 2}};
    auto add_root = [](double* terms, int count, double square) {
      for (int k = count - 1; k >= 0; --k) terms[k] = (k ? terms[k - 1] : 0) - square * terms[k];
    };
    for (int i = 0; i < Pairs; ++i) at[i] = best[Pairs - 1][i];
    for (int i = 0; i < Pairs; ++i) {
      add_root(all, Pairs + 1, at[i] * at[i]);
      others[i][0] = 1, scale[i] = 0.5 / (at[i] * at[i]);
      for (int j = 0; j < Pairs; ++j) {
        if (j == i) continue;
        add_root(others[i], Pairs, at[j] * at[j]);
        scale[i] /= at[i] * at[i] - at[j] * at[j];
      }
    }
  }
};

template <int Tile, int Taps>
struct Transform {
  static constexpr int kTile = Tile, kTaps = Taps, kSide = Tile + Taps - 1;

  static INLINE void input(const Vec* d, Vec* v) {
    v[0] = correlate(d, kPoints.all, kPairs);
    UNROLL for (int i = 0; i < kPairs; ++i) {
      const double* terms = kPoints.others[i];
      pair(correlate(d + 2, terms, kPairs - 1), correlate(d + 1, terms, kPairs - 1), i, v);
    }
    v[kSide - 1] = correlate(d + 1, kPoints.all, kPairs);
  }
  static INLINE void weight(const Vec* g, Vec* u) { evaluate<Taps>(g, u), scale(u, u); }
  static INLINE void output(const Vec* m, Vec* y) { combine<Tile>(m, y); }

  // The transposes of the last two, for the weights' gradient.
  static INLINE void output_grad(const Vec* y, Vec* m) { evaluate<Tile>(y, m); }
  static INLINE void weight_grad(const Vec* u, Vec* g) {
    Vec scaled[kSide];
    scale(u, scaled), combine<Taps>(scaled, g);
  }

 private:
  static constexpr int kPairs = kSide / 2 - 1;
  static constexpr Points<kPairs> kPoints{};

  // Of every second element. The highest term is 1.
  static INLINE Vec correlate(const Vec* d, const double* terms, int degree) {
    Vec sum = d[2 * degree];
    UNROLL for (int k = degree - 1; k >= 0; --k) sum = fma(d[2 * k], float(terms[k]), sum);
    return sum;
  }

  static INLINE void pair(Vec even, Vec odd, int i, Vec* v) {
    v[2 * i + 1] = fma(odd, float(kPoints.at[i]), even);
    v[2 * i + 2] = fma(odd, float(-kPoints.at[i]), even);
  }

  static INLINE float power(int i, int exponent) {
    double result = 1;
    UNROLL for (int k = 0; k < exponent; ++k) result *= kPoints.at[i];
    return float(result);
  }

  template <int Terms>
  static INLINE void evaluate(const Vec* g, Vec* u) {
    u[0] = g[0], u[kSide - 1] = g[Terms - 1];
    UNROLL for (int i = 0; i < kPairs; ++i) {
      Vec sums[2] = {g[0], g[1]};
      UNROLL for (int k = 2; k < Terms; ++k) {
        sums[k % 2] = fma(g[k], power(i, k - k % 2), sums[k % 2]);
      }
      pair(sums[0], sums[1], i, u);
    }
  }

  // The transpose of `evaluate`.
  template <int Terms>
  static INLINE void combine(const Vec* m, Vec* y) {
    UNROLL for (int i = 0; i < kPairs; ++i) {
      const Vec parts[2] = {m[2 * i + 1] + m[2 * i + 2], m[2 * i + 1] - m[2 * i + 2]};
      UNROLL for (int k = 0; k < Terms; ++k) {
        if (i == 0 && k > 0 && k < Terms - 1) {
          y[k] = parts[k % 2] * power(i, k);
        } else {
          const Vec before = i ? y[k] : m[k ? kSide - 1 : 0];
          y[k] = k ? fma(parts[k % 2], power(i, k), before) : parts[0] + before;
        }
      }
    }
  }

  static INLINE void scale(const Vec* u, Vec* scaled) {
    scaled[0] = u[0] * float(1 / kPoints.all[0]), scaled[kSide - 1] = u[kSide - 1];
    UNROLL for (int k = 1; k < kSide - 1; ++k) scaled[k] = u[k] * float(kPoints.scale[(k - 1) / 2]);
  }
};

// An axis along which the window has one tap.
template <int Tile>
struct Transform<Tile, 1> {
  static constexpr int kTile = 1, kTaps = 1, kSide = 1;

  static INLINE void input(const Vec* d, Vec* v) { *v = *d; }
  static INLINE void weight(const Vec* g, Vec* u) { *u = *g; }
  static INLINE void output(const Vec* m, Vec* y) { *y = *m; }
};

// A transform of `From` vectors into `To`.
template <int From, int To, void (*Apply)(const Vec*, Vec*)>
struct Line {
  static constexpr int kFrom = From, kTo = To;
  static INLINE void apply(const Vec* from, Vec* to) { Apply(from, to); }
};

// Applies one Line down the columns of a block, then the other along its rows.
template <class Down, class Across, class Read, class Write>
INLINE void transform_block(Read read, Write write) {
  Vec half[Down::kTo][Across::kFrom];
  for (int j = 0; j < Across::kFrom; ++j) {
    Vec line[Down::kFrom], result[Down::kTo];
    UNROLL for (int i = 0; i < Down::kFrom; ++i) line[i] = read(i, j);
    Down::apply(line, result);
    UNROLL for (int i = 0; i < Down::kTo; ++i) half[i][j] = result[i];
  }
  for (int i = 0; i < Down::kTo; ++i) {
    Vec result[Across::kTo];
    Across::apply(half[i], result);
    UNROLL for (int j = 0; j < Across::kTo; ++j) write(i, j, result[j]);
  }
}

}  // namespace
}  // namespace gpugraph

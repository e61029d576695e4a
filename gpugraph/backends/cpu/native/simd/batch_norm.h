// The passes of batch norm. Gradients recompute the activation's input, bit for bit, from x.
#pragma once

#include "rows.h"

namespace gpugraph {
namespace {

// Rows that share one load of their channels' coefficients.
constexpr Int kBandRows = 8;
// The fewest floats between a band and the memory that it fetches.
constexpr Int kLeastAhead = 1024;

// The arithmetic on one vector, whose lanes are neighbouring channels or all of one channel.
template <BatchNorm::Pass Pass, Function Activation>
struct Lanes {
  static constexpr bool kSums = Pass == BatchNorm::sums || Pass == BatchNorm::gradient_sums;
  Vec mean{}, factor{}, bias{}, slope{}, level{};

  template <class Read>
  INLINE Lanes(const BatchNorm& job, Read read) {
    if (Pass == BatchNorm::sums) return;
    mean = read(job.mean), factor = read(job.factor), bias = read(job.bias);
    if (Pass == BatchNorm::backward && job.slope) slope = read(job.slope), level = read(job.level);
  }

  INLINE static Vec activated(Vec z, float parameter) {
    if (Activation == Function::relu) return math::relu(z);
    if (Activation == Function::clip) return at_most(math::relu(z), splat(parameter));
    return Activation == Function::leaky_relu ? math::leaky_relu(z, splat(parameter)) : z;
  }

  INLINE static Vec passed(Vec g, Vec z, float parameter) {
    if (Activation == Function::relu) return z > 0 ? g : Vec{};
    if (Activation == Function::clip) return z > 0 ? (z < parameter ? g : Vec{}) : Vec{};
    return Activation == Function::leaky_relu ? (z > 0 ? g : g * parameter) : g;
  }

  INLINE static void fetch(const BatchNorm& job, Int at) {
    prefetch_to_l2(address(job.x, at));
    if (Pass >= BatchNorm::gradient_sums) prefetch_to_l2(address(job.dy, at));
    if (Pass == BatchNorm::forward && job.residual) prefetch_to_l2(address(job.residual, at));
    if (!kSums) prefetch_to_l2(address(job.out, at));
  }

  // Stores a result, or adds to the sums.
  INLINE void visit(const BatchNorm& job, Int at, Int count, Vec& first, Vec& second) const {
    const Vec d = load(job.x + at, count) - mean, z = fma(d, factor, bias);
    if (Pass == BatchNorm::forward) {
      const Vec sum = job.residual ? z + load(job.residual + at, count) : z;
      return store(job.out + at, activated(sum, job.parameter), count);
    }
    const Vec g = Pass == BatchNorm::sums ? d : passed(load(job.dy + at, count), z, job.parameter);
    if (Pass == BatchNorm::backward) {
      return store(job.out + at, job.slope ? g * factor - fma(d, slope, level) : g * factor, count);
    }
    first += first_lanes_of(g, count);
    second += first_lanes_of(g * d, count);
  }
};

// Adds sums of `count` terms. Those of the forward pass were measured from the mean of a few of
// them, which keeps float32 accurate, and are moved here to be measured from the channel's first
// element.
INLINE void add_sums(double first, double second, double shift, Int count, double& firsts,
                     double& seconds) {
  firsts += first + double(count) * shift;
  seconds += second + (shift == 0 ? 0 : shift * (2 * first + double(count) * shift));
}

template <BatchNorm::Pass Pass, Function Activation>
void channels_last(const BatchNorm job, const Block block) {
  using Work = Lanes<Pass, Activation>;
  const Int left = block.first_channel, width = block.end_channel - left;
  alignas(64) float pivots[kNormColumns], firsts[kNormColumns], seconds[kNormColumns];
  // A band is walked down its columns, which the processor's own prefetching follows badly.
  const Int ahead = larger(kBandRows * job.channels, kLeastAhead);
  for (Int top = block.first_row; top < block.end_row; top += kNormTerms) {
    const Int bottom = smaller(top + kNormTerms, block.end_row);
    for (Int row = top; row < bottom; row += kBandRows) {
      const Int rows = smaller(kBandRows, bottom - row);
      Int next = row * job.channels + ahead;
      each_vector(width, [&](Int c, Int n) LAMBDA {
        Work work(job, [&](const float* values) LAMBDA { return load(values + left + c, n); });
        if (Pass == BatchNorm::sums && row == top) {
          const float* x = job.x + top * job.channels + left + c;
          Vec total{};
          for (Int r = 0; r < rows; ++r) total += load(x + r * job.channels, n);
          store(pivots + c, total / float(rows));
        }
        if (Pass == BatchNorm::sums) work.mean = load(pivots + c);
        Vec first{}, second{};
        for (Int r = row; r < row + rows; ++r) {
          const Int at = r * job.channels + left + c;
          work.fetch(job, width == job.channels ? next : at + ahead);
          work.visit(job, at, n, first, second);
          next += kLanes;
        }
        if (!Work::kSums) return;
        store(firsts + c, row == top ? first : first + load(firsts + c));
        store(seconds + c, row == top ? second : second + load(seconds + c));
      });
    }
    for (Int c = 0; Work::kSums && c < width; ++c) {
      const double shift = Pass == BatchNorm::sums ? double(pivots[c]) - job.x[left + c] : 0;
      add_sums(firsts[c], seconds[c], shift, bottom - top, block.firsts[left + c],
               block.seconds[left + c]);
    }
  }
}

template <BatchNorm::Pass Pass, Function Activation>
void planes(const BatchNorm job, const Block block) {
  using Work = Lanes<Pass, Activation>;
  constexpr Int kSpan = kNormTerms * kLanes;
  const auto add = [](auto a, auto b) { return a + b; };
  for (Int row = block.first_row; row < block.end_row; ++row) {
    for (Int c = block.first_channel; c < block.end_channel; ++c) {
      Work work(job, [&](const float* values) LAMBDA { return splat(values[c]); });
      for (Int done = 0; done < job.inner; done += kSpan) {
        const Int at = (row * job.channels + c) * job.inner + done;
        const Int count = smaller(kSpan, job.inner - done);
        if (Pass == BatchNorm::sums) {
          work.mean = splat(join_lanes(load(job.x + at, count), add) / smaller(count, kLanes));
        }
        // Four chains of sums, which do not wait for each other.
        Vec firsts[4] = {}, seconds[4] = {};
        Int i = 0;
        for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
          UNROLL for (int v = 0; v < 4; ++v) {
            if (Work::kSums) work.fetch(job, at + i + v * kLanes + kLeastAhead);
            work.visit(job, at + i + v * kLanes, kLanes, firsts[v], seconds[v]);
          }
        }
        Vec first = (firsts[0] + firsts[1]) + (firsts[2] + firsts[3]);
        Vec second = (seconds[0] + seconds[1]) + (seconds[2] + seconds[3]);
        each_vector(count - i,
                    [&](Int j, Int n) LAMBDA { work.visit(job, at + i + j, n, first, second); });
        if (!Work::kSums) continue;
        const double shift =
            Pass == BatchNorm::sums ? double(work.mean[0]) - job.x[c * job.inner] : 0;
        add_sums(join_lanes(first, add), join_lanes(second, add), shift, count, block.firsts[c],
                 block.seconds[c]);
      }
    }
  }
}

template <BatchNorm::Pass Pass, Function Activation = Function::to_float32>
void in_layout(const BatchNorm& job, const Block& block) {
  (job.inner == 1 ? channels_last<Pass, Activation> : planes<Pass, Activation>)(job, block);
}

template <BatchNorm::Pass Pass>
void with_activation(const BatchNorm& job, const Block& block) {
  switch (job.activation) {
    case Function::relu:
      return in_layout<Pass, Function::relu>(job, block);
    case Function::clip:
      return in_layout<Pass, Function::clip>(job, block);
    case Function::leaky_relu:
      return in_layout<Pass, Function::leaky_relu>(job, block);
    default:
      return in_layout<Pass>(job, block);
  }
}

void batch_norm(const BatchNorm& job, BatchNorm::Pass pass, const Block& block) {
  switch (pass) {
    case BatchNorm::sums:
      return in_layout<BatchNorm::sums>(job, block);
    case BatchNorm::forward:
      return with_activation<BatchNorm::forward>(job, block);
    case BatchNorm::gradient_sums:
      return with_activation<BatchNorm::gradient_sums>(job, block);
    case BatchNorm::backward:
      return with_activation<BatchNorm::backward>(job, block);
  }
}

constexpr NormKernels kNormKernels = {batch_norm, softmax, layer_norm, layer_norm_grad,
                                      cross_entropy};

}  // namespace
}  // namespace gpugraph

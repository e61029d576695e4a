// What the kernels of the norms and of softmax are given. Like kernels.h, it holds plain data only.
#pragma once

#include "kernels.h"

namespace gpugraph {

constexpr Int kNormColumns = 1024;  // most channels in a block
constexpr Int kNormTerms = 64;      // added in float32 before they join a sum in float64

// One pass of a batch norm over dense arrays of [outer, channels, inner].
struct BatchNorm {
  enum Pass { sums, forward, gradient_sums, backward };

  const float *x, *dy;
  float* out;
  Int outer, channels, inner;
  Function activation;  // to_float32, relu, clip (from 0) or leaky_relu
  float parameter;
  // With d = x - mean, the result is activation(d * factor + bias). With g the gradient before the
  // activation, that of x is g * factor, less d * slope + level unless those are null.
  const float *mean, *factor, *bias, *slope, *level;
  const float* residual;  // if not null, the forward pass adds it before the activation
};

// The part of a batch norm that one task takes.
struct Block {
  Int first_row, end_row, first_channel, end_channel;
  // Per channel: the sums of d and d * d, with d measured from the channel's first element; or
  // those of g and g * d.
  double *firsts, *seconds;
};

// Dense rows. Each kernel says what it reads.
struct Rows {
  const float *x, *dy;
  float* out;
  Int count, length;
};

struct Softmax {
  Rows rows;  // for the gradient, x holds the results
  float floor;
  bool logarithm;
};

struct LayerNorm {
  Rows rows;
  const float *scale, *bias;  // either may be null
  float epsilon;
};

struct CrossEntropy {
  Rows rows;                   // dy has one element for each row, as has the loss
  const std::int64_t* labels;  // in range, or ignore_index; null if there are weights
  const float* weights;
  std::int64_t ignore_index;
  float* statistics;  // per row: its maximum, and the inverse of the sum of exp(x - maximum)
};

// The row kernels take the rows from `first` to before `end`. Given dy, they compute gradients.
struct NormKernels {
  void (*batch_norm)(const BatchNorm&, BatchNorm::Pass, const Block&);
  void (*softmax)(const Softmax&, Int first, Int end);
  void (*layer_norm)(const LayerNorm&, Int first, Int end);
  // Adds the gradients of the scale and then of the bias to `sums`, unless that is null. The
  // scratch memory is as long.
  void (*layer_norm_grad)(const LayerNorm&, Int first, Int end, double* sums, Worker&);
  void (*cross_entropy)(const CrossEntropy&, Int first, Int end);
};

}  // namespace gpugraph

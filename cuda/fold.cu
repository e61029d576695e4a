// Folds every batch norm of a model into the weight and bias before it, in one launch.
//
// A table describes the folds. Each block finds its fold there, and makes either CHUNK elements of
// the new weight or THREADS elements of the new bias. Factors are computed in float64.
//
// CHUNK  weight elements per block, a multiple of 4 * THREADS
#include "table.cuh"

// The table is all 64-bit words; folding.py writes them in this order.
struct Vector {
  const char* data;
  i64 itemsize, byte_stride;

  INLINE double operator[](i64 i) const {
    const char* item = data + i * byte_stride;
    if (itemsize == 2) return widen(*reinterpret_cast<const half*>(item));
    if (itemsize == 4) return *reinterpret_cast<const float*>(item);
    return *reinterpret_cast<const double*>(item);
  }
};

struct Fold {
  i64 first_block, weight_blocks;
  const void* weight;
  void* new_weight;
  void* new_bias;
  i64 itemsize, packed;        // `packed`: dense and aligned, with `inner` a multiple of 4
  i64 sizes[4], strides[4];    // of the weight, from its fastest axis in C order
  i64 groups, outer, channels, inner;
  Vector bias, scale, offset, mean, variance;
  double epsilon;

  INLINE double factor(i64 channel) const {
    return scale[channel] / sqrt(variance[channel] + epsilon);
  }
};

struct Args {
  const Fold* folds;
  int count;
};

// One factor for each run of `inner` elements that the block's chunk touches.
struct Factors {
  double of_run[CHUNK];
};

template <class T> INLINE void fold_bias(const Fold& fold, i64 block) {
  const i64 channel = block * THREADS + threadIdx.x;
  if (channel >= fold.groups * fold.channels) return;
  const double shift = (fold.bias.data ? fold.bias[channel] : 0.0) - fold.mean[channel];
  static_cast<T*>(fold.new_bias)[channel] =
      convert<T>(shift * fold.factor(channel) + fold.offset[channel]);
}

INLINE i64 source_offset(const Fold& fold, i64 i) {
  i64 offset = 0;
#pragma unroll 1
  for (int axis = 0; axis < 4 && i > 0; ++axis) {
    const i64 size = fold.sizes[axis];
    offset += (i < size ? i : i % size) * fold.strides[axis];
    i = i < size ? 0 : i / size;
  }
  return offset;
}

template <class T> INLINE void fold_weight(const Fold& fold, i64 block, Factors& factors) {
  // The host keeps the number of runs and their length below 2^30.
  const u32 inner = fold.inner, channels = fold.channels, group_runs = fold.outer * channels;
  const i64 start = block * CHUNK;
  const int length = lesser(i64(CHUNK), fold.groups * group_runs * inner - start);
  const u32 first_run = start / inner, lead = start - i64(first_run) * inner;
  const T* weight = static_cast<const T*>(fold.weight);
  T* out = static_cast<T*>(fold.new_weight) + start;

  // The weights are on their way while the factors are computed; float64 would not fit registers.
  const bool packed = sizeof(T) <= 4 && fold.packed;
  constexpr int STEPS = CHUNK / (4 * THREADS);
  Pack<T, 4> packs[STEPS] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int i = (step * THREADS + threadIdx.x) * 4;
    if (packed && i < length) packs[step] = load<4>(weight + start + i);
  }

  const int runs = (lead + length - 1) / inner + 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < runs; i += THREADS) {
    const u32 run = first_run + i;
    factors.of_run[i] = fold.factor(run / group_runs * channels + run % channels);
  }
  __syncthreads();

  const auto scaled = [&](T value, int i) {
    return convert<T>(widen(value) * Wide<T>(factors.of_run[(lead + i) / inner]));
  };
  if (packed) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int i = (step * THREADS + threadIdx.x) * 4;
      if (i >= length) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) packs[step][j] = scaled(packs[step][j], i);
      aligned_cast<Pack<T, 4>>(out)[step * THREADS + threadIdx.x] = packs[step];  // see update.cu
    }
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < length; i += THREADS)
      out[i] = scaled(weight[source_offset(fold, start + i)], i);
  }
}

template <class T> INLINE void fold_part(const Fold& fold, Factors& factors) {
  const i64 block = blockIdx.x - fold.first_block;
  if (block < fold.weight_blocks) fold_weight<T>(fold, block, factors);
  else fold_bias<T>(fold, block - fold.weight_blocks);
}

KERNEL __launch_bounds__(THREADS, 3) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Factors, factors);
  const Fold& fold = entry_of_block(a.folds, a.count);
  if (fold.itemsize == 2) fold_part<half>(fold, factors);
  else if (fold.itemsize == 4) fold_part<float>(fold, factors);
  else fold_part<double>(fold, factors);
}

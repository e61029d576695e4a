// Folds every batch norm of a model into the weight and bias before it, in one launch.
//
// A table describes the folds. Each block finds its fold there, and makes either CHUNK elements of
// the new weight or THREADS elements of the new bias. Factors are computed in float64.
//
// CHUNK  weight elements per block, a multiple of 4 * THREADS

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
  for (int axis = 0; axis < 4 && i > 0; ++axis) {
    const i64 size = fold.sizes[axis];
    offset += (i < size ? i : i % size) * fold.strides[axis];
    i = i < size ? 0 : i / size;
  }
  return offset;
}

template <class T> INLINE void fold_weight(const Fold& fold, i64 block, Factors& factors) {
  const i64 start = block * CHUNK, group_runs = fold.outer * fold.channels;
  const int length = lesser(i64(CHUNK), fold.groups * group_runs * fold.inner - start);
  const i64 first_run = start / fold.inner;
  // The host keeps `inner` below 2^31, so positions from the first run's start fit in 32 bits.
  const u32 inner = fold.inner, lead = start - first_run * fold.inner;
  const int runs = (lead + length - 1) / inner + 1;
  for (int i = threadIdx.x; i < runs; i += THREADS) {
    const i64 run = first_run + i;
    factors.of_run[i] = fold.factor(run / group_runs * fold.channels + run % fold.channels);
  }
  __syncthreads();

  const T* weight = static_cast<const T*>(fold.weight);
  T* out = static_cast<T*>(fold.new_weight) + start;
  if (!fold.packed) {
    for (int i = threadIdx.x; i < length; i += THREADS) {
      const Wide<T> factor = factors.of_run[(lead + i) / inner];
      out[i] = convert<T>(widen(weight[source_offset(fold, start + i)]) * factor);
    }
    return;
  }

  constexpr int STEPS = CHUNK / (4 * THREADS);
  Pack<Wide<T>, 4> values[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int i = (step * THREADS + threadIdx.x) * 4;
    if (i < length) values[step] = load_wide<4>(weight + start + i);
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int i = (step * THREADS + threadIdx.x) * 4;
    if (i >= length) continue;
    const Wide<T> factor = factors.of_run[(lead + i) / inner];
#pragma unroll
    for (int j = 0; j < 4; ++j) values[step][j] *= factor;
    store(out + i, convert_all<T>(values[step]));
  }
}

template <class T> INLINE void fold_part(const Fold& fold, Factors& factors) {
  const i64 block = blockIdx.x - fold.first_block;
  if (block < fold.weight_blocks) fold_weight<T>(fold, block, factors);
  else fold_bias<T>(fold, block - fold.weight_blocks);
}

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  SHARED(Factors, factors);
  int low = 0, high = a.count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (a.folds[middle].first_block <= blockIdx.x) low = middle;
    else high = middle - 1;
  }
  const Fold& fold = a.folds[low];
  if (fold.itemsize == 2) fold_part<half>(fold, factors);
  else if (fold.itemsize == 4) fold_part<float>(fold, factors);
  else fold_part<double>(fold, factors);
}

// Batched products of strided matrices, into a dense result. The settings are those of product.cuh.
#include ENGINE

struct Args {
  const Value* a;
  const Value* b;
  const Bias* bias;
  const Residual* residual;
  Number* partials;
  Result* out;
  Complaint* complaint;
  int what;
  Number p0, p1, p2;
  int m, n, k, split_depth;
  Index out_size;
  Divisor column_tiles, row_tiles, splits;
  Index a_strides[3], b_strides[3];  // batch, line, depth
};

struct Matmul {
  Matrix a, b;
  int m, n, k;
  Index first_row, first_bias = 0;

  INLINE Matmul(const Args& args, Index batch)
      : a{args.a + batch * args.a_strides[0], args.a_strides[1], args.a_strides[2]},
        b{args.b + batch * args.b_strides[0], args.b_strides[1], args.b_strides[2]},
        m(args.m), n(args.n), k(args.k), first_row(batch * args.m) {}

  INLINE Index row(int i) const { return (first_row + i) * n; }
};

KERNEL __launch_bounds__(THREADS, RESIDENT) NAME(const Args args) {
  await_earlier_kernels();
  multiply<Matmul>(args);
}

// How a kernel reports a fault in its data to complaints.py. Its Args have `complaint` and `what`.
#pragma once

// In host memory, where it is read after each wait for the device. The first one stays.
struct Complaint {
  i64 what, index, length;
};

constexpr i64 DIVISION_BY_ZERO = 1;

INLINE void complain(volatile Complaint* complaint, i64 what) {
  if (complaint->what == 0) complaint->what = what;
}

// For Args that have a `length` too.
template <class Arguments> INLINE void complain_of_index(const Arguments& a, i64 index) {
  volatile Complaint* complaint = a.complaint;
  if (complaint->what != 0) return;
  complaint->index = index;
  complaint->length = a.length;
  __threadfence_system();
  complaint->what = a.what;
}

// Whether a finite number rounds to infinity in float16.
INLINE bool overflows(float x) {
  const float size = ::fabs(x);
  return (size >= 65520.0f) & (size < highest<float>());
}

// `convert_all`, which complains of an overflow in float16 unless `what` is 0.
template <class To, int N, class From, class Arguments>
INLINE Pack<To, N> narrowed(const Arguments& a, const Pack<From, N>& values) {
  if constexpr (is_same<To, half>) {
    bool any = false;
#pragma unroll
    for (int i = 0; i < N; ++i) any |= overflows(values[i]);
    if (any && a.what) complain(a.complaint, a.what);
  }
  return convert_all<To>(values);
}

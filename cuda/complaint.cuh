// How a kernel reports an index out of range. Its Args have `complaint`, `what` and `length`.
#pragma once

// In host memory, where it is read after each wait for the device.
struct Complaint {
  i64 what, index, length;
};

template <class Arguments> INLINE void complain(const Arguments& a, i64 index) {
  volatile Complaint* complaint = a.complaint;
  if (complaint->what != 0) return;
  complaint->index = index;
  complaint->length = a.length;
  __threadfence_system();
  complaint->what = a.what;
}

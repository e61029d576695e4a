// For kernels that serve many arrays in one launch, from a table with an entry for each.
#pragma once

// The entry that this block works on. Entries are in the order of their `first_block`.
template <class Entry> INLINE const Entry& entry_of_block(const Entry* entries, int count) {
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (entries[middle].first_block <= blockIdx.x) low = middle;
    else high = middle - 1;
  }
  return entries[low];
}

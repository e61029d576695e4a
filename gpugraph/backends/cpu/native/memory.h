// Memory for large arrays and for scratch. Any thread may call these.
#pragma once

#include <cstddef>

namespace gpugraph {

// A block that starts on a cache line. Throws std::bad_alloc.
void* take_memory(std::size_t bytes);
// `bytes` is the size that was asked for.
void give_memory(void* block, std::size_t bytes) noexcept;

// Returns the pages that no block uses to the system.
void trim_memory();

// The bytes of all segments, in use or not.
std::size_t reserved_memory();

}  // namespace gpugraph

// Philox 4x64 with ten rounds, giving the very numbers that NumPy's generator does.

#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

using Word = std::uint64_t;

constexpr Int kTaskFloats = 8192;

// Returns the low half of the product.
inline Word multiply_wide(Word a, Word b, Word& high) {
#ifdef __SIZEOF_INT128__
  high = Word((static_cast<unsigned __int128>(a) * b) >> 64);
#else
  const Word middle =
      (a >> 32) * std::uint32_t(b) + (Word(std::uint32_t(a)) * std::uint32_t(b) >> 32);
  const Word other = std::uint32_t(a) * (b >> 32) + std::uint32_t(middle);
  high = (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32);
#endif
  return a * b;
}

// Eight numbers of 24 bits.
inline void draw(Word counter, Word seed, Word stream, std::int32_t* out) {
  Word state[4] = {counter, 0, 0, 0};
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    Word high0, high1;
    const Word low0 = multiply_wide(0xD2E7470EE14C6C93, state[0], high0);
    const Word low1 = multiply_wide(0xCA5A826395121157, state[2], high1);
    state[0] = high1 ^ state[1] ^ seed, state[1] = low1;
    state[2] = high0 ^ state[3] ^ stream, state[3] = low0;
    seed += 0x9E3779B97F4A7C15, stream += 0xBB67AE8584CAA73B;
  }
  for (int i = 0; i < 4; ++i) {
    out[2 * i] = std::int32_t(std::uint32_t(state[i]) >> 8);
    out[2 * i + 1] = std::int32_t(state[i] >> 40);
  }
}

}  // namespace

Task uniform_task(Word seed, Word stream, Int size, float* out) {
  return [=] {
    parallel_for({ceil_div(size, kTaskFloats), size * 4, 0}, [&](Int task, Worker&) {
      const Int first = task * kTaskFloats, count = smaller(kTaskFloats, size - first);
      std::int32_t bits[kTaskFloats];
      for (Int i = 0; i < count; i += 8) draw(Word(first + i) / 8 + 1, seed, stream, bits + i);
      for (Int i = 0; i < count; ++i) out[first + i] = float(bits[i]) * 0x1p-24f;
    });
  };
}

}  // namespace gpugraph

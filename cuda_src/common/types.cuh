// The types that every source shares. No system header is included: each would slow compilation.
#pragma once

// The threads of a block, in a kernel that has that as a constant. Those count a wide histogram.
#ifndef FIXED_THREADS
#define FIXED_THREADS 0
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

enum class Dtype : u32 { float4_e2m1fn, float8_e4m3fn, bfloat16, float16, float32, int8, uint8 };

template <u32 kBytes>
DEVICE auto unsigned_zero() {
  if constexpr (kBytes == 1) return u8();
  if constexpr (kBytes == 2) return u16();
  if constexpr (kBytes == 4) return u32();
  if constexpr (kBytes == 8) return u64();
}

template <u32 kBytes>
using Unsigned = decltype(unsigned_zero<kBytes>());

// Words that are loaded and stored together.
template <u32 kCount>
struct alignas(4 * kCount) Words {
  u32 word[kCount];
};

// Sixteen bytes of a row: the unit of loading, filtering and storage.
using Vec = Words<4>;

struct alignas(8) Pair {
  float first, second;
};

template <class T>
DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

// A range-for is not always unrolled, and then moves its array from registers to local memory.
template <class T, u32 kCount, class F>
DEVICE void for_each(T (&array)[kCount], F f) {
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) f(array[i]);
}

// Calls use(i, load(i)) for every step-th i from `first` to below `stop`, with kAtOnce loads under
// way together. An unrolled loop would wait for each, since it tests for its end in between.
template <u32 kAtOnce, class Load, class Use>
DEVICE void each_loaded(u32 first, u32 stop, u32 step, Load load, Use use) {
#pragma unroll 1
  for (; first < stop; first += kAtOnce * step) {
    decltype(load(0)) held[kAtOnce];
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) held[i] = load(lesser(first + i * step, stop - 1));
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      if (first + i * step < stop) use(first + i * step, held[i]);
    }
  }
}

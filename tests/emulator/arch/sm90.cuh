// Stands in for cuda_src/arch/sm90.cuh, which documents each function.
#pragma once

#include "machine.h"

#define DEVICE inline
#define COLD inline
#define BOUNDED_KERNEL(name, Params, threads, blocks) KERNEL(name, Params)
#define KERNEL(name, Params)                                                            \
  static void name(const Params& p);                                                    \
  extern "C" __attribute__((visibility("default"))) void kernel(const Params* params) { \
    name(*params);                                                                      \
  }                                                                                     \
  static void name(const Params& p)

#include "common/types.cuh"

namespace ptx {

using machine::Access;
using machine::cluster_arrive;
using machine::cluster_wait;
using machine::mbarrier_expect;
using machine::mbarrier_init;
using machine::mbarrier_wait;
using machine::pdl_wait;
using machine::sync_block;

inline u32 thread() { return machine::here.thread; }
inline u32 threads() { return machine::here.threads; }
inline u32 block() { return machine::here.block; }
inline u32 blocks() { return machine::here.blocks; }
inline u32 cluster_rank() { return machine::here.rank; }
inline u8* shared_memory() { return machine::here.shared; }

template <class F>
u32 fold_lanes(u32 x, F f) {
  const u32* lanes = machine::exchange(x);
  u32 result = lanes[0];
  for (u32 i = 1; i < 32; ++i) result = f(result, lanes[i]);
  return result;
}

inline void sync_warp() { machine::exchange(0); }
inline u32 warp_sum(u32 x) {
  return fold_lanes(x, [](u32 a, u32 b) { return a + b; });
}
inline u32 warp_min(u32 x) { return fold_lanes(x, lesser<u32>); }
inline u32 warp_max(u32 x) { return fold_lanes(x, greater<u32>); }
inline u32 ballot(bool vote) { return warp_sum(u32(vote) << thread() % 32); }

inline u32 from_lane(u32 x, u32 lane) { return machine::exchange(x)[lane]; }

inline u32 add_lane_below(u32 x, u32 distance) {
  const u32* lanes = machine::exchange(x);
  return thread() % 32 < distance ? x : x + lanes[thread() % 32 - distance];
}

template <class F>
u32 by_halves(u32 a, u32 b, F f) {
  return (f(a & 0xffff, b & 0xffff) & 0xffff) | f(a >> 16, b >> 16) << 16;
}

inline u32 popcount(u32 x) { return __builtin_popcount(x); }
inline u32 highest_bit(u32 x) { return 31 - __builtin_clz(x); }
inline u32 bits_from(u32 low, u32 high, u32 first) { return (u64(high) << 32 | low) >> first % 32; }
inline u32 add_if_below(u32 count, u64 a, u64 b) { return count + (a < b); }
inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
inline double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
inline double logarithm(double x) { return __builtin_log(x); }
inline float rough_log2(float x) { return __builtin_log2f(x); }
inline float rough_exp2(float x) { return __builtin_exp2f(x); }
inline float quotient(float a, float b) { return a / b; }
inline double quotient(double a, double b) { return a / b; }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline float product(float a, float b) { return a * b; }
inline float positive_part(float x) { return x > 0 ? x : 0; }
inline u32 saturated(float x) { return x < 0x1p32f ? u32(x) : ~0u; }
inline i32 nearest(float x) { return magnitude(x) < 0x1p31f ? i32(__builtin_rintf(x)) : 0; }
inline float maximum(float x, float y) { return x != x || x > y ? x : y; }
inline float relu(float x) { return x <= 0 ? 0 : x; }
inline bool not_below(float x, float y) { return !(x < y); }
inline bool at_least(float x, float y) { return x >= y; }
inline float greater_number(float x, float y) { return __builtin_fmaxf(x, y); }
inline float fused(float a, float b, float c) {
  const float x = __builtin_fmaf(a, b, c);
  return x == x ? x : as_float(0x7fffffff);
}
inline float rounded_root(float x) { return __builtin_sqrtf(x); }
inline float across_lanes(float x, u32 mask) {
  return as_float(machine::exchange(as_bits(x))[thread() % 32 ^ mask]);
}

template <Dtype kType>
float widen(u32 word) {
  if (kType != Dtype::float16) return as_float(kType == Dtype::bfloat16 ? word << 16 : word);
  const u32 shifted = (word & 0x7fff) << 13;
  const float x =
      shifted >= 0x7c00 << 13 ? as_float(shifted | 0x7f800000) : as_float(shifted) * 0x1p112f;
  return word & 0x8000 ? -x : x;
}

template <Dtype kType>
u32 pack(float low, float high) {
  const auto half = [](float x) {
    if (kType == Dtype::bfloat16)
      return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
    const u32 sign = as_bits(x) >> 16 & 0x8000, bits = as_bits(magnitude(x));
    if (bits >= as_bits(65520)) return sign | (x != x ? 0x7fff : 0x7c00);
    if (bits < as_bits(0x1p-14f)) return sign | u32(__builtin_rintf(magnitude(x) * 0x1p24f));
    return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  };
  return half(low) | half(high) << 16;
}

inline u32 pack_halves_toward_zero(float low, float high) {
  const auto half = [](float x) {
    const u32 nearest = pack<Dtype::float16>(x, 0);
    return nearest - (magnitude(widen<Dtype::float16>(nearest)) > magnitude(x));
  };
  return half(low) | half(high) << 16;
}

inline float divide(float a, float b) { return a / b; }
inline float square_root(float x) { return __builtin_sqrtf(x); }
inline u32 add_halves(u32 a, u32 b) {
  return by_halves(a, b, [](u32 x, u32 y) { return x + y; });
}
inline u32 add_both_halves(u32 x, u32 sum) { return sum + (x & 0xffff) + (x >> 16); }
inline u32 min_halves(u32 a, u32 b) { return by_halves(a, b, lesser<u32>); }
inline u32 max_halves(u32 a, u32 b) { return by_halves(a, b, greater<u32>); }
inline u32 add_halves_clamped(u32 a, u32 b, u32 most) {
  const auto positive = [](u32 x, u32) { return x >> 15 ? 0 : x; };
  return min_halves(by_halves(add_halves(a, b), 0, positive), most);
}
inline u32 spread_half_signs(u32 x) { return (x >> 15 & 0x10001) * 0xffff; }

template <Dtype kType>
u32 canonical(u32 word, u32 units) {
  constexpr u32 kSign = kType == Dtype::float32 ? 0x80000000 : 0x8000;
  constexpr u32 kInfinity = kType == Dtype::float32   ? 0x7f800000
                            : kType == Dtype::float16 ? 0x7c00
                                                      : 0x7f80;
  const auto one = [](u32 x, u32 unit) {
    const u32 magnitude = x & ~kSign;
    return magnitude > kInfinity ? kSign - 1 : magnitude == 0 ? 0 : x ^ (unit & kSign);
  };
  return kType == Dtype::float32 ? one(word, units) : by_halves(word, units, one);
}

inline u32 multiply_halves(u32 a, u32 b) {
  return by_halves(a, b, [](u32 x, u32 y) {
    const u32 bits = as_bits(as_float(x << 16) * as_float(y << 16));
    return bits << 1 > 0xff000000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

inline Vec load_matrices(const Vec* first) {
  const u32* words = first->word + thread() % 32;
  return {{words[0], words[32], words[64], words[96]}};
}

inline Vec load_transposed(const Vec* first) {
  const u16* column = reinterpret_cast<const u16*>(first + thread() % 4 * 2) + thread() % 32 / 4;
  Vec v;
  for (u32 i = 0; i < 4; ++i) v.word[i] = column[64 * i] | u32(column[64 * i + 8]) << 16;
  return v;
}

template <Dtype kType>
void mma(float* d, const Vec& a, u32 b0, u32 b1) {
  static float all[32][24][16];  // each warp's rows of a, and then of b
  auto& rows = all[thread() / 32];
  const u32 g = thread() % 32 / 4, t = thread() % 4;
  const u32 words[6] = {a.word[0], a.word[1], b0, a.word[2], a.word[3], b1};
  sync_warp();
  for (u32 i = 0; i < 12; ++i) {
    rows[i / 2 % 3 * 8 + g][i / 6 * 8 + 2 * t + i % 2] = widen<kType>(words[i / 2] >> i % 2 * 16);
  }
  sync_warp();
  for (u32 i = 0; i < 64; ++i)
    d[i % 4] += rows[i / 2 % 2 * 8 + g][i / 4] * rows[16 + 2 * t + i % 2][i / 4];
}

inline u32 shared_add(u32* counter, u32 amount) { return (*counter += amount) - amount; }

inline void count_at(u32* base, u32 word, u32 weights) {
  i32 offset = 0;
  for (u32 at = 0; at < 32; at += 8)
    offset += u8(word >> at) * static_cast<signed char>(weights >> at);
  ++*reinterpret_cast<u32*>(reinterpret_cast<u8*>(base) + offset);
}

template <class T>
class Cursor {
 public:
  Cursor(T* list, u32 place) : next_(list + place) {}
  void skip(u32 count) { next_ += count; }
  void append_if(u32 wanted, u32 x) {
    if (wanted) *next_++ = x;
  }
  void prepend(u32 x) { *--next_ = x; }

 private:
  T* next_;
};

inline u32 computed_now(u32 x) { return x; }

inline void count_halves(u32* counters, u32 word) {
  ++counters[word & 0xffff], ++counters[word >> 16];
}

template <class T>
T* computed_once(T* address) {
  return address;
}

template <class T>
T load(const T* address) {
  machine::check(address, sizeof(T), sizeof(T), Access::read);
  return *address;
}

inline i32 load_if(bool wanted, const i32* address, i32 otherwise) {
  return wanted ? load(address) : otherwise;
}

template <class T>
void store(T* address, T value) {
  machine::check(address, sizeof(T), sizeof(T), Access::write);
  *address = value;
}

inline u32 global_add(u32* counter, u32 amount) {
  const u32 old = load(counter);
  store(counter, old + amount);
  return old;
}

inline void global_add(u64* counter, u64 amount) { store(counter, load(counter) + amount); }
inline void global_max(u32* most, u32 x) { store(most, greater(load(most), x)); }

inline Vec load_vector(const Vec* address) { return load(address); }
inline Vec load_vector_once(const Vec* address) { return load(address); }

inline u64 cache_policy(bool) { return 0; }

inline void stream_vector_if(bool wanted, Vec& v, const Vec* address, u64) {
  if (wanted) v = load(address);
}

inline u32 stream_word_if(bool wanted, const u8* address, u32 otherwise, u64) {
  return wanted ? load(reinterpret_cast<const u32*>(address)) : otherwise;
}

inline void prefetch_line(const u8* address) { machine::check(address, 1, 1, Access::hint); }

inline void prefetch(const Vec* address, u32 vectors) {
  machine::check(address, vectors * sizeof(Vec), sizeof(Vec), Access::hint);
}

inline void abort_for_nan(i64 row) { machine::fail("abort: NaN in row %lld", row); }
inline void abort_for_nan_score(i64 query, i64 vector) {
  machine::fail("abort: NaN score for row %lld of queries and row %lld of corpus", query, vector);
}
inline void pdl_inherit_wait() { pdl_wait(); }
inline void pdl_launch_dependents() {}
inline void check_shared_memory() {}

template <class T>
void store_remote(u32 rank, T* slot, T value, u64* mbarrier) {
  machine::store_remote(rank, slot, &value, sizeof(T), mbarrier);
}

}  // namespace ptx

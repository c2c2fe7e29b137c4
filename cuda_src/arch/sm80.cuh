// The instructions of every supported GPU that C++ cannot express. Include it through sm90.cuh.
#pragma once

#define DEVICE __device__ __forceinline__
#define COLD __device__ __noinline__  // rarely run, and kept out of its caller's registers
#define BOUNDED_KERNEL(name, Params, threads, blocks)           \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const __grid_constant__ Params p)
#define KERNEL(name, Params) BOUNDED_KERNEL(name, Params, 1024, 1)

#include "common/types.cuh"

namespace ptx {

// ---- Position ----

DEVICE u32 thread() { return threadIdx.x; }
DEVICE u32 threads() { return FIXED_THREADS ? FIXED_THREADS : blockDim.x; }
DEVICE u32 block() { return blockIdx.x; }
DEVICE u32 blocks() { return gridDim.x; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// On sm_90 a shared address includes the block's place in its cluster, which the compiler fetches
// again at every use. Outside a cluster the address is a constant; using it saves 2-3%.
extern __shared__ Vec dynamic_shared[];
#if __CUDA_ARCH__ == 900 && !CLUSTERED
constexpr u32 kSharedStart = 1024;
DEVICE u8* shared_memory() { return static_cast<u8*>(__cvta_shared_to_generic(kSharedStart)); }
DEVICE void check_shared_memory() {
  if (shared_address(dynamic_shared) != kSharedStart) __trap();
}
#elif __CUDA_ARCH__ >= 900 && FIXED_THREADS
// Adding a zero that it cannot know makes the compiler keep the address in a register.
DEVICE u8* shared_memory() {
  return static_cast<u8*>(__cvta_shared_to_generic(shared_address(dynamic_shared) + blockIdx.z));
}
DEVICE void check_shared_memory() {}
#else
DEVICE u8* shared_memory() { return reinterpret_cast<u8*>(dynamic_shared); }
DEVICE void check_shared_memory() {}
#endif

// ---- Block and warp. Every thread of the block or warp must take part. ----

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 warp_sum(u32 x) { return __reduce_add_sync(~0u, x); }
DEVICE u32 warp_min(u32 x) { return __reduce_min_sync(~0u, x); }
DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }

DEVICE u32 from_lane(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }

// The x of the lane whose number differs from this one's in the bits of `mask`.
DEVICE float across_lanes(float x, u32 mask) { return __shfl_xor_sync(~0u, x, mask); }

// x, plus the x of the lane `distance` below if there is one.
DEVICE u32 add_lane_below(u32 x, u32 distance) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.u32 %0, %0, y; }"
      : "+r"(x)
      : "r"(distance));
  return x;
}

// ---- Arithmetic ----

DEVICE u32 popcount(u32 x) { return __popc(x); }
DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
// The 32 bits of high:low from bit `first` on, which is taken modulo 32.
DEVICE u32 bits_from(u32 low, u32 high, u32 first) { return __funnelshift_r(low, high, first); }
DEVICE u32 add_halves(u32 a, u32 b) { return __vadd2(a, b); }
DEVICE u32 min_halves(u32 a, u32 b) { return __vminu2(a, b); }
DEVICE u32 max_halves(u32 a, u32 b) { return __vmaxu2(a, b); }

// sum + the two halves of x, in one instruction.
DEVICE u32 add_both_halves(u32 x, u32 sum) { return __dp2a_lo(x, 0x0101u, sum); }

// a + b in each signed half, clamped to [0, most]. It is one instruction on sm_90.
DEVICE u32 add_halves_clamped(u32 a, u32 b, u32 most) { return __viaddmin_s16x2_relu(a, b, most); }

// count + (a < b), in three instructions.
DEVICE u32 add_if_below(u32 count, u64 a, u64 b) {
  asm("{ .reg .pred p; setp.lt.u64 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count)
      : "l"(a), "l"(b));
  return count;
}

// The position of the highest set bit; x is not 0.
DEVICE u32 highest_bit(u32 x) {
  asm("bfind.u32 %0, %0;" : "+r"(x));
  return x;
}

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float x) { return __float_as_uint(x); }
DEVICE double as_double(u64 bits) { return __longlong_as_double(bits); }
DEVICE double logarithm(double x) { return log(x); }
DEVICE float rough_log2(float x) { return __log2f(x); }
DEVICE float magnitude(float x) { return fabsf(x); }
DEVICE float product(float a, float b) { return __fmul_rn(a, b); }  // never fused into a sum
DEVICE float positive_part(float x) { return fmaxf(x, 0); }         // 0 for NaN
DEVICE u32 saturated(float x) { return __float2uint_rz(x); }        // x is not negative
DEVICE i32 nearest(float x) { return __float2int_rn(x); }
DEVICE float divide(float a, float b) { return __fdividef(a, b); }

// The float in the low bits of a word.
template <Dtype kType>
DEVICE float widen(u32 word) {
  float x = as_float(kType == Dtype::bfloat16 ? word << 16 : word);
  if constexpr (kType == Dtype::float16) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(word)));
  return x;
}

// Two floats, rounded to a 16-bit type.
template <Dtype kType>
DEVICE u32 pack(float low, float high) {
  u32 word;
  if constexpr (kType == Dtype::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Packs two floats as float16, rounded toward zero, so that a finite float stays finite.
DEVICE u32 pack_halves_toward_zero(float low, float high) {
  u32 word;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// a * b + c, rounded once, with denormals kept. Any NaN comes out as `canonical` gives it.
DEVICE float fused(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(c) : "f"(a), "f"(b), "f"(c));
  return c;
}

// a / b, correctly rounded, with denormals kept.
DEVICE double quotient(double a, double b) { return a / b; }
DEVICE float quotient(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// As fmaxf, with denormals kept.
DEVICE float greater_number(float x, float y) {
  asm("max.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Unlike fmaxf, it lets NaN through.
DEVICE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

DEVICE float relu(float x) { return maximum(x, 0); }

// !(x < y), with denormals kept.
DEVICE bool not_below(float x, float y) {
  u32 result;
  asm("{ .reg .pred p; setp.geu.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(result)
      : "f"(x), "f"(y));
  return result;
}

// x >= y, with denormals kept.
DEVICE bool at_least(float x, float y) {
  u32 result;
  asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(result)
      : "f"(x), "f"(y));
  return result;
}

// 2^x, within 2 units in the last place.
DEVICE float rough_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float rounded_root(float x) { return __fsqrt_rn(x); }

DEVICE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each 16-bit half filled with its own sign bit.
DEVICE u32 spread_half_signs(u32 x) {
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(x));
  return x;
}

// x * unit + 0 for each float of a word, where unit is 1 or -1. This turns -0 into +0 and any NaN
// into the positive one with all bits set. It is PTX because CuPy's flags would flush denormals.
template <Dtype kType>
DEVICE u32 canonical(u32 x, u32 unit) {
  if constexpr (kType == Dtype::bfloat16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(unit), "r"(0));
  } else if constexpr (kType == Dtype::float16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(unit), "r"(0));
  } else {
    asm("fma.rn.f32 %0, %0, %1, %2;" : "+r"(x) : "r"(unit), "r"(0));
  }
  return x;
}

// The products of two pairs of bfloat16, with denormals kept.
DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

// ---- Tensor cores. Lane 4 * g + t has word t of row g of each matrix of 8 rows by 16 bytes. ----

// Four such matrices that lie one after another in shared memory.
DEVICE Vec load_matrices(const Vec* first) {
  Vec v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(shared_address(first + thread() % 32))
               : "memory");
  return v;
}

// The same, with each matrix of 16-bit elements transposed.
DEVICE Vec load_transposed(const Vec* first) {
  Vec v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(shared_address(first + thread() % 32))
               : "memory");
  return v;
}

#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))

// d += a * transpose(b), over 16 elements. a has 16 rows: its matrices are the upper left, the
// lower left, and then the right. d[2 * h + e] is the product of its row g + 8 * h and b's row 2 *
// t + e.
template <Dtype kType>
DEVICE void mma(float* d, const Vec& a, u32 b0, u32 b1) {
  if constexpr (kType == Dtype::bfloat16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
}

// ---- Shared memory ----

DEVICE u32 shared_add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }

// Adds 1 to the counter at a byte offset from `base`: the sum of the bytes of `word`, each times
// the signed byte of `weights` in the same place. One instruction extracts, scales and adds.
DEVICE void count_at(u32* base, u32 word, u32 weights) {
  u32 address;
  asm("dp4a.u32.s32 %0, %1, %2, %3;"
      : "=r"(address)
      : "r"(word), "r"(weights), "r"(shared_address(base)));
  asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(address) : "memory");
}

// A place in a list of u16 or u32 in shared memory. A pointer would be moved on in 64 bits.
template <class T>
class Cursor {
 public:
  DEVICE explicit Cursor(T* list, u32 place) : address_(shared_address(list) + sizeof(T) * place) {}

  DEVICE void skip(u32 count) { address_ += sizeof(T) * count; }

  DEVICE void append_if(u32 wanted, u32 x) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u%4 [%0], %2; @p add.u32 %0, %0, %3; }"
        : "+r"(address_)
        : "r"(wanted), "r"(x), "n"(u32(sizeof(T))), "n"(u32(8 * sizeof(T)))
        : "memory");
  }

  DEVICE void prepend(u32 x) {
    asm volatile("sub.u32 %0, %0, %2; st.shared.u%3 [%0], %1;"
                 : "+r"(address_)
                 : "r"(x), "n"(u32(sizeof(T))), "n"(u32(8 * sizeof(T)))
                 : "memory");
  }

 private:
  u32 address_;
};

// Adds 1 to each of the two counters that the halves of `word` number.
DEVICE void count_halves(u32* counters, u32 word) {
  const u32 base = shared_address(counters);
  asm volatile(
      "{ .reg .u32 low, high; dp2a.lo.u32.u32 low, %0, 4, %1; dp2a.lo.u32.u32 high, %0, 0x400, %1;"
      "  red.shared.add.u32 [low], 1; red.shared.add.u32 [high], 1; }"
      :
      : "r"(word), "r"(base)
      : "memory");
}

// ---- Global memory. Nothing is read through the non-coherent path: with PDL, the
// kernel before may still be writing when this one starts. ----

// Keeps the compiler from moving a computation from a time of waiting to where it is needed.
DEVICE u32 computed_now(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Keeps the compiler from computing an address again for each load that is offset from it.
template <class T>
DEVICE T* computed_once(T* address) {
  asm("" : "+l"(address));
  return address;
}

template <class T>
DEVICE T load(const T* address) {
  return __ldca(address);
}

DEVICE i32 load_if(bool wanted, const i32* address, i32 otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.s32 %0, [%2]; }"
               : "+r"(otherwise)
               : "r"(u32(wanted)), "l"(address));
  return otherwise;
}

template <class T>
DEVICE void store(T* address, T value) {
  __stwb(address, value);
}

DEVICE void store(Vec* address, Vec v) {
  __stwb(reinterpret_cast<uint4*>(address), {v.word[0], v.word[1], v.word[2], v.word[3]});
}

DEVICE u32 global_add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }
DEVICE void global_max(u32* most, u32 x) { atomicMax(most, x); }
DEVICE void global_add(u64* counter, u64 amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount) : "memory");
}

DEVICE Vec load_vector(const Vec* address) {
  Vec v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address));
  return v;
}

// Loads a vector without keeping it in L1, for data that is read once.
DEVICE Vec load_vector_once(const Vec* address) {
  Vec v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address));
  return v;
}

// How L2 is to treat data. What is read `once` is the first to leave it.
DEVICE u64 cache_policy(bool once) {
  u64 policy;
  if (once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Leaves v as it is unless `wanted`. It passes L1 by, and has L2 fetch the whole line.
DEVICE void stream_vector_if(bool wanted, Vec& v, const Vec* address, u64 policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0;"
      "  @p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(v.word[0]), "+r"(v.word[1]), "+r"(v.word[2]), "+r"(v.word[3])
      : "r"(u32(wanted)), "l"(address), "l"(policy));
}

DEVICE u32 stream_word_if(bool wanted, const u8* address, u32 otherwise, u64 policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.L2::cache_hint.u32 %0, [%2], %3; }"
      : "+r"(otherwise)
      : "r"(u32(wanted)), "l"(address), "l"(policy));
  return otherwise;
}

// Asks L2 for the line that holds a byte.
DEVICE void prefetch_line(const u8* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE void abort_for_nan(i64 row) {
  printf(
      "deepselect_cupy: NaN in row %lld of input. Pass abort_when_nan_found=False to mark such "
      "rows, or nan_rank to rank NaN.\n",
      row);
  __trap();
  __builtin_unreachable();
}

DEVICE void abort_for_nan_score(i64 query, i64 vector) {
  printf(
      "deepselect_cupy: NaN score for row %lld of queries and row %lld of corpus. Pass "
      "nan_rank=\"skip\" to pass over such vectors.\n",
      query, vector);
  __trap();
  __builtin_unreachable();
}

}  // namespace ptx

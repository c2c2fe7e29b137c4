// The instructions of sm_90a that only the tensor-core kernel uses. Unlike those in ptx.cuh, the
// tests cannot run them on a CPU.
#pragma once

#include <ptx.cuh>

namespace ptx {

DEVICE u32 from_lane(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float from_neighbour(float x) { return __shfl_xor_sync(~0u, x, 1); }

// A barrier of the first `threads` threads of the block.
DEVICE void sync_first(u32 threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// Makes this thread's shared stores visible to the tensor cores and the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Barriers in shared memory. A phase ends when `arrivals` have come, and all expected bytes.
// ----

DEVICE void open_barrier(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

DEVICE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void await_phase(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

// ---- Asynchronous copies ----

DEVICE void copy_float_async(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// Arrives once this thread's copy_float_async calls are done.
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Copies the box of a tensor map that starts at (x, y, z). What lies outside the tensor is zero.
// kOnce: the data is the first to leave L2.
template <bool kOnce>
DEVICE void copy_box(void* shared, const void* map, u32 x, u32 y, u32 z, u64* barrier) {
  u64 policy;
  if constexpr (kOnce) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)),
        "l"(policy)
      : "memory");
}

// ---- Tensor cores. All four warps of a warpgroup must take part. ----

// Describes a matrix in shared memory: rows of 128 bytes, swizzled as by a tensor map's 128B mode.
DEVICE u64 matrix(const void* shared) {
  return 1ull << 62 | 64ull << 32 | 1 << 16 | shared_address(shared) >> 4;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

#define SUMS_8(i)                                                                             \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS \
  SUMS_8(0), SUMS_8(8), SUMS_8(16), SUMS_8(24), SUMS_8(32), SUMS_8(40), SUMS_8(48), SUMS_8(56)
#define PRODUCT(shape_and_types, layout)                                                         \
  asm volatile("wgmma.mma_async.sync.aligned." shape_and_types                                   \
               " {"                                                                              \
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"           \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31," \
               "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
               "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"  \
               "}, %64, %65, %66, 1, 1" layout ";"                                               \
               : SUMS                                                                            \
               : "l"(a), "l"(b), "n"(int(kAdd)))

// d = a * transpose(b), or with kAdd, d += that: 64 rows of a by 128 of b, over 32 bytes of each.
// A thread's d[4 * j + 2 * h + e] is row 16 * warp + lane / 4 + 8 * h, column 8 * j + 2 * (lane %
// 4) + e.
template <u32 kElementBytes, bool kAdd>
DEVICE void product(float (&d)[64], u64 a, u64 b) {
  if constexpr (kElementBytes == 1) {
    PRODUCT("m64n128k32.f32.e4m3.e4m3", "");
  } else {
    PRODUCT("m64n128k16.f32.bf16.bf16", ", 0, 0");
  }
}

DEVICE void await_products(float (&d)[64]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
               : SUMS::"memory");
}

#undef PRODUCT
#undef SUMS
#undef SUMS_8

}  // namespace ptx

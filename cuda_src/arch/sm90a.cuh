// The instructions of sm_90a that only the tensor-core kernels use. Unlike those in sm90.cuh, the
// tests cannot run them on a CPU.
#pragma once

#include "arch/sm90.cuh"

namespace ptx {

// Starts a copy that is done once the same thread has called await_copies.
DEVICE void copy_vector_async(Vec* shared, const Vec* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// If `wanted` is not 0, stores x and then a tag at a shared address, and advances the address. As
// C++, this would compile to a branch.
template <u32 kStride>
DEVICE void append_if(u32 wanted, u32& address, const float (&x)[8], u32 tag) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0;"
      "  @p st.shared.v2.f32 [%0], {%2, %3}; @p st.shared.v2.f32 [%0 + 8], {%4, %5};"
      "  @p st.shared.v2.f32 [%0 + 16], {%6, %7}; @p st.shared.v2.f32 [%0 + 24], {%8, %9};"
      "  @p st.shared.u32 [%0 + 32], %10; @p add.u32 %0, %0, %11; }"
      : "+r"(address)
      : "r"(wanted), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]),
        "f"(x[7]), "r"(tag), "n"(kStride)
      : "memory");
}

template <u32 kStride>
DEVICE void append_if(u32 wanted, u32& address, float x, u32 tag) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0;"
      "  @p st.shared.v2.b32 [%0], {%2, %3}; @p add.u32 %0, %0, %4; }"
      : "+r"(address)
      : "r"(wanted), "r"(as_bits(x)), "r"(tag), "n"(kStride)
      : "memory");
}

// Returns x in a form that the compiler must keep in a register, and cannot recompute at every use.
DEVICE u32 opaque(u32 x) { return from_lane(x, thread() % 32); }

// A warpgroup sets its registers a thread. What one gives up, the others can take.
template <u32 kCount>
DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <u32 kCount>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Barrier `number`, from 0 to 14, of so many of the block's threads.
DEVICE void sync_warps(u32 number, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + number), "r"(threads) : "memory");
}

// Counts this warp in at such a barrier, and does not wait.
DEVICE void arrive_warps(u32 number, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + number), "r"(threads) : "memory");
}

// A store_atomically and a global_add may race with each other.
DEVICE void store_atomically(u64* address, u64 x) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(x) : "memory");
}

// Orders this thread's shared loads and stores before later accesses by the tensor cores and TMA.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Barriers in shared memory. A phase ends with its last arrival and expected byte. ----

DEVICE void mbarrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

DEVICE void mbarrier_arrive(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

DEVICE void mbarrier_wait_phase(u64* barrier, u32 parity) {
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

// Both addresses and the size are multiples of 16.
DEVICE void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier)),
        "l"(policy)
      : "memory");
}

DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Copies the box of a tensor map that starts at (x, y, z). What lies outside the tensor is zero.
// `once`: see cache_policy.
DEVICE void tma_load(void* shared, const void* map, u32 x, u32 y, u32 z, u64* barrier, bool once) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)),
        "l"(cache_policy(once))
      : "memory");
}

// ---- Tensor cores. All four warps of a warpgroup must take part. ----

// Describes a matrix in shared memory: rows of 128 bytes, swizzled as by a tensor map's 128B mode.
DEVICE u64 matrix(const void* shared) {
  return 1ull << 62 | 64ull << 32 | 1 << 16 | shared_address(shared) >> 4;
}

// Describes a matrix that is not swizzled: tiles of 8 rows by 16 bytes, `across` of them side by
// side.
DEVICE u64 tiled_matrix(const void* shared, u32 across) {
  return u64(8 * across) << 32 | 8 << 16 | shared_address(shared) >> 4;
}

// Describes such a matrix of 16-bit elements for product_transposed.
DEVICE u64 transposed_matrix(const void* shared, u32 across) {
  return 8ull << 32 | 8 * across << 16 | shared_address(shared) >> 4;
}

// The matrix that starts so many vectors later. A sum in 64 bits would take more instructions.
DEVICE u64 moved(u64 matrix, u32 vectors) { return matrix >> 32 << 32 | u32(matrix) + vectors; }

#define SUMS_8(i)                                                                             \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 \
  FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FIRST_128                                                                                \
  FIRST_64                                                                                       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "           \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// `adds` and `a_and_b` are the operands' numbers, and the rest is their constraints.
#define WGMMA(kind, layout, sums, adds, a_and_b, ...)                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " adds ", 0; wgmma.mma_async.sync.aligned." kind \
               " {" sums "}, " a_and_b ", p, 1, 1" layout "; }"                                 \
               : __VA_ARGS__)
#define PRODUCT(n, layout, ...)                                \
  if constexpr (2 * kSums != n) {                              \
  } else if constexpr (kType == Dtype::float8_e4m3fn) {        \
    WGMMA("m64n" #n "k32.f32.e4m3.e4m3", "", __VA_ARGS__);     \
  } else if constexpr (kType == Dtype::bfloat16) {             \
    WGMMA("m64n" #n "k16.f32.bf16.bf16", layout, __VA_ARGS__); \
  } else {                                                     \
    WGMMA("m64n" #n "k16.f32.f16.f16", layout, __VA_ARGS__);   \
  }
#define SHARED_PRODUCT(n, sums, adds, a_and_b, ...) \
  PRODUCT(n, ", 0, 0", sums, adds, a_and_b, __VA_ARGS__ : "r"(add), "l"(a), "l"(b))

// Starts d = a * transpose(b), or with `add`, d += that: 64 rows of a by 2 * kSums of b, over 32
// bytes of each. A thread's d[4 * j + 2 * h + e] is the product of
//   row 16 * warp + lane / 4 + 8 * h of a, and row 8 * j + 2 * (lane % 4) + e of b.
template <Dtype kType, u32 kSums>
DEVICE void product(float (&d)[kSums], u64 a, u64 b, u32 add) {
  static_assert(kSums == 16 || kSums == 32 || kSums == 48 || kSums == 64 || kSums == 128);
  SHARED_PRODUCT(32, FIRST_16, "%16", "%17, %18", SUMS_16(0))
  SHARED_PRODUCT(64, FIRST_32, "%32", "%33, %34", SUMS_32(0))
  SHARED_PRODUCT(96, FIRST_48, "%48", "%49, %50", SUMS_32(0), SUMS_16(32))
  SHARED_PRODUCT(128, FIRST_64, "%64", "%65, %66", SUMS_64(0))
  SHARED_PRODUCT(256, FIRST_128, "%128", "%129, %130", SUMS_64(0), SUMS_64(64))
}

// Starts the same product with each warp's rows of a in registers, laid out as for mma.
template <Dtype kType, u32 kSums>
DEVICE void product(float (&d)[kSums], const Vec& a, u64 b, u32 add) {
  static_assert(kSums == 16);
  PRODUCT(32, ", 0", FIRST_16, "%16", "{%17, %18, %19, %20}, %21", SUMS_16(0) : "r"(add),
          "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b))
}

// Starts d = transpose(a) * b, or with `add`, d += that, over 16 rows of each: 64 columns of a,
// and 32 of b.
template <Dtype kType, u32 kSums>
DEVICE void product_transposed(float (&d)[kSums], u64 a, u64 b, u32 add) {
  static_assert(kSums == 16 && kType != Dtype::float8_e4m3fn);
  PRODUCT(32, ", 1, 1", FIRST_16, "%16", "%17, %18", SUMS_16(0) : "r"(add), "l"(a), "l"(b))
}

// Starts d += a * b, over 16 rows and 32 columns of b, with a in registers.
template <Dtype kType, u32 kSums>
DEVICE void product_transposed(float (&d)[kSums], const Vec& a, u64 b) {
  static_assert(kSums == 16 && kType != Dtype::float8_e4m3fn);
  PRODUCT(32, ", 1", FIRST_16, "%16", "{%17, %18, %19, %20}, %21", SUMS_16(0) : "r"(1),
          "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b))
}

// A batch of products lies between these two.
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// A batch over the first kSteps * 32 bytes of two matrices' rows.
template <Dtype kType, u32 kSteps = 4, u32 kSums>
DEVICE void multiply(float (&d)[kSums], u64 a, u64 b, u32 add) {
  open_products();
#pragma unroll
  for (u32 step = 0; step < kSteps; ++step) {
    product<kType>(d, moved(a, 2 * step), moved(b, 2 * step), add | step);
  }
  commit_products();
}

// Waits for all but the last kPending batches.
template <u32 kPending>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Waits likewise, and keeps the compiler from reading d any earlier.
template <u32 kPending, u32 kSums>
DEVICE void await_products(float (&d)[kSums]) {
  await_products<kPending>();
  for_each(d, [](float& x) { asm volatile("" : "+f"(x)::"memory"); });
}

}  // namespace ptx

// The barriers of a ring of stages, which a producer fills in turn and warps of consumers release.
template <u32 kStages>
class Ring {
 public:
  DEVICE void open(u32 filling_arrivals, u32 releases) {
    for_each(full_, [&](u64& barrier) { ptx::mbarrier_init(&barrier, filling_arrivals); });
    for_each(empty_, [&](u64& barrier) { ptx::mbarrier_init(&barrier, releases); });
    ptx::publish_shared();
  }

  // Returns the barrier at which to report the stage full.
  DEVICE u64* await_empty(u32 turn) {
    ptx::mbarrier_wait_phase(&empty_[turn % kStages], (turn / kStages & 1) ^ 1);
    return &full_[turn % kStages];
  }

  DEVICE void await_full(u32 stage, u32 lap_parity) {
    ptx::mbarrier_wait_phase(&full_[stage], lap_parity);
  }

  // The warp's products from the stage must be complete. If its own loads read what TMA wrote, it
  // must have stored what depends on them, since an arrival does not wait for loads.
  DEVICE void release(u32 stage, u32 arrivals = 1) {
    ptx::sync_warp();
    if (ptx::thread() % 32 == 0) ptx::mbarrier_arrive(&empty_[stage], arrivals);
  }

  // The same, for a ring whose `releases` count threads. racecheck credits only the thread that
  // arrives, so a ring needs this if its producer writes to a stage other than by TMA.
  DEVICE void release_by_thread(u32 stage) { ptx::mbarrier_arrive(&empty_[stage], 1); }

 private:
  u64 full_[kStages], empty_[kStages];
};

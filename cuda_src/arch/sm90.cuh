// What sm_90 adds to sm80.cuh, but for the tensor cores' instructions in sm90a.cuh. The other
// sources use nothing else of CUDA, so the tests run them on a CPU by replacing this one header.
#pragma once

#include "arch/sm80.cuh"

namespace ptx {

// ---- Programmatic dependent launch (PDL) and bulk prefetch: sm_90 and later, and harmless to omit
// before. ----

#if __CUDA_ARCH__ >= 900
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// In place of pdl_wait, where the kernel before did that before it launched this one. It sees to it
// that nothing older is read from L1.
DEVICE void pdl_inherit_wait() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

DEVICE void prefetch(const Vec* address, u32 vectors) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(vectors * 16));
}
#else
DEVICE void pdl_wait() {}
DEVICE void pdl_launch_dependents() {}
DEVICE void pdl_inherit_wait() {}
DEVICE void prefetch(const Vec*, u32) {}
#endif

// ---- Clusters: sm_90 and later. Their mbarriers count arriving bytes. ----

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void mbarrier_init(u64* mbarrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               :
               : "r"(shared_address(mbarrier))
               : "memory");
}

// One thread says how many bytes complete the mbarrier's current delivery.
DEVICE void mbarrier_expect(u64* mbarrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :
               : "r"(shared_address(mbarrier)), "r"(bytes)
               : "memory");
}

// Waits for the mbarrier's delivery number `delivery`, counted from 0. It acquires shared memory
// only, because a full acquire would empty L1, from which the row is read again.
DEVICE void mbarrier_wait(u64* mbarrier, u32 delivery) {
  u32 done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(mbarrier)), "r"(delivery & 1)
        : "memory");
  } while (!done);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

DEVICE u32 address_in(u32 rank, const void* pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Stores to `slot` in block `rank` of the cluster, and counts the bytes in that block's mbarrier.
DEVICE void store_remote(u32 rank, Vec* slot, Vec v, u64* mbarrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%2, %3, %4, %5}, [%1];"
      :
      : "r"(address_in(rank, slot)), "r"(address_in(rank, mbarrier)), "r"(v.word[0]),
        "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
      : "memory");
}

DEVICE void store_remote(u32 rank, u32* slot, u32 value, u64* mbarrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %2, [%1];"
               :
               : "r"(address_in(rank, slot)), "r"(address_in(rank, mbarrier)), "r"(value)
               : "memory");
}

DEVICE void store_remote(u32 rank, Words<1>* slot, Words<1> value, u64* mbarrier) {
  store_remote(rank, slot->word, value.word[0], mbarrier);
}

DEVICE void store_remote(u32 rank, u64* slot, u64 value, u64* mbarrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u64 [%0], %2, [%1];"
               :
               : "r"(address_in(rank, slot)), "r"(address_in(rank, mbarrier)), "l"(value)
               : "memory");
}

}  // namespace ptx

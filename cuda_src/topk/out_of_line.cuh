// Rare paths are functions of their own, which keeps the usual path's instructions together.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

// A kernel's parameters, for such a function. It could not address them as constants, and reading
// them through a pointer takes 0.6 microseconds, so it gets a copy in shared memory.
template <class AllParams>
class SharedParams {
 public:
  // The whole block makes it. It is a barrier.
  DEVICE explicit SharedParams(const AllParams& p) : at_(p.plan.params_at) {
#pragma unroll 1
    for (u32 i = warp(); i < sizeof(p) / sizeof(u64); i += ptx::threads() / 32) {
      const u64 word = reinterpret_cast<const u64*>(&p)[i];
      if (lane() == 0) shared_at<u64>(at_)[i] = word;
    }
    ptx::sync_block();
  }

  DEVICE const AllParams& operator*() const { return *shared_at<AllParams>(at_); }

 private:
  u32 at_;
};

// Rare paths are functions of their own, which keeps the usual path's instructions together.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

// Marks parameters that lie in shared memory already.
template <class AllParams>
struct Copied : AllParams {};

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

  // One such function may call another. It must not write the copy that its other warps are
  // reading.
  DEVICE explicit SharedParams(const Copied<AllParams>& p) : at_(p.plan.params_at) {
    ptx::sync_block();
  }

  DEVICE const Copied<AllParams>& operator*() const { return *shared_at<Copied<AllParams>>(at_); }

 private:
  u32 at_;
};

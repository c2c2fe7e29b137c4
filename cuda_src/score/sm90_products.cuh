// The `Products` of unit_heads.cuh, with wgmma. All four warps of a warpgroup must take part.
#pragma once

#include "arch/sm90a.cuh"
#include "score/fragments.cuh"

struct WarpgroupProducts {
  static constexpr u32 kHeads = HEAD_STEP, kUnrolled = 1;

  static DEVICE void publish() { ptx::publish_shared(); }

  // The keys are Fragments, or the ptx::matrix of SwizzledKeys.
  template <class Keys>
  static DEVICE void multiply(float (&dots)[kTiles][kHeads / 2], const Keys& keys,
                              const HeadTile* heads, u32 first) {
    ptx::open_products();
#pragma unroll
    for (u32 i = 0; i < kSteps * kTiles; ++i) {
      const u32 tile = i % kTiles, step = i / kTiles;
      const u64 b = ptx::moved(ptx::tiled_matrix(heads, kWords), first * kWords + 2 * step * 8);
      ptx::product<kProduct>(dots[tile], operand(keys, tile, step), b, step);
    }
    ptx::commit_products();
    for_each(dots, [](auto& tile) { ptx::await_products<0>(tile); });
  }

 private:
  static DEVICE const Vec& operand(const Fragments& keys, u32 tile, u32 step) {
    return keys[tile][step];
  }
  static DEVICE u64 operand(u64 keys, u32, u32 step) {
    return ptx::moved(keys, step / 4 * sizeof SwizzledKeys::slabs[0] / sizeof(Vec) + step % 4 * 2);
  }
};

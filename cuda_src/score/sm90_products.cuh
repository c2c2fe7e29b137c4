// The `Products` of unit_heads.cuh, with wgmma. All four warps of a warpgroup must take part.
#pragma once

#include "arch/sm90a.cuh"
#include "score/fragments.cuh"

struct WarpgroupProducts {
  static constexpr u32 kHeads = HEAD_STEP, kUnrolled = 1;

  static DEVICE void publish() { ptx::publish_shared(); }

  static DEVICE void multiply(float (&dots)[kTiles][16], const Fragments& keys,
                              const HeadTile* heads) {
    ptx::open_products();
#pragma unroll
    for (u32 i = 0; i < kSteps * kTiles; ++i) {
      const u32 tile = i % kTiles, step = i / kTiles;
      const u64 b = ptx::tiled_matrix(heads, kWords) + 2 * step * 8;
      ptx::product<kProduct>(dots[tile], keys[tile][step], b, step);
    }
    ptx::commit_products();
    for_each(dots, [](auto& own) { ptx::await_products<0>(own); });
  }
};

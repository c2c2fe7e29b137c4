// gather.cuh with mma.sync, which every supported GPU has.
#include "score/gather.cuh"

struct WarpProducts {
  static constexpr u32 kHeads = 8, kUnrolled = 2;

  static DEVICE void publish() {}

  static DEVICE void multiply(float (&dots)[kTiles][4], const Vec (&keys)[kTiles][kSteps],
                              const HeadTile* heads) {
    for_each(dots, [](auto& own) { for_each(own, [](float& dot) { dot = 0; }); });
#pragma unroll
    for (u32 step = 0; step < kSteps; step += 2) {
      const Vec b = ptx::load_matrices(reinterpret_cast<const Vec*>(heads->words[2 * step]));
#pragma unroll
      for (u32 i = 0; i < 2 * kTiles; ++i) {
        const u32 tile = i % kTiles, half = i / kTiles;
        ptx::mma<kProduct>(dots[tile], keys[tile][step + half], b.word[2 * half],
                           b.word[2 * half + 1]);
      }
    }
  }
};

BOUNDED_KERNEL(sm80_gather, ScoreParams, kThreads, RESIDENT) { gather<WarpProducts>(p); }

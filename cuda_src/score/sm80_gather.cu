// gather.cuh with mma.sync, which every supported GPU has.
#include "score/gather.cuh"

struct WarpProducts {
  static constexpr u32 kHeads = HEAD_STEP, kUnrolled = kHeads == 8 ? 2 : 1;

  static DEVICE void publish() {}

  static DEVICE void multiply(float (&dots)[kTiles][kHeads / 2], const Fragments& keys,
                              const HeadTile* heads, u32 first) {
    heads += first / 8;
    for_each(dots, [](auto& tile) { for_each(tile, [](float& dot) { dot = 0; }); });
#pragma unroll
    for (u32 step = 0; step < kSteps; step += 2) {
      Vec b[kHeads / 8];
#pragma unroll
      for (u32 j = 0; j < kHeads / 8; ++j) {
        b[j] = ptx::load_matrices(reinterpret_cast<const Vec*>(heads[j].words[2 * step]));
      }
#pragma unroll
      for (u32 i = 0; i < 2 * kTiles * kHeads / 8; ++i) {
        const u32 tile = i % kTiles, j = i / kTiles % (kHeads / 8),
                  half = i / (kTiles * kHeads / 8);
        ptx::mma<kProduct>(dots[tile] + 4 * j, keys[tile][step + half], b[j].word[2 * half],
                           b[j].word[2 * half + 1]);
      }
    }
  }
};

BOUNDED_KERNEL(sm80_gather, ScoreParams, kThreads, RESIDENT) { gather<WarpProducts>(p); }

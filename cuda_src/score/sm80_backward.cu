// backward_tiles.cuh with mma.sync, which every supported GPU has.
#include "score/backward_tiles.cuh"

struct WarpProducts {
  static constexpr u32 kSummedKeys = kTileKeys;

  static DEVICE void publish() {}

  static DEVICE void dots(float (&dots)[16], const Vectors* keys) {
    for_each(dots, [](float& dot) { dot = 0; });
#pragma unroll
    for (u32 at = 0; at < kAcross; at += 4) {
      const Vec upper = ptx::load_matrices(rows()[2 * warp()][at]);
      const Vec lower = ptx::load_matrices(rows()[2 * warp() + 1][at]);
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        const Vec b = ptx::load_matrices(keys[j][at]);
#pragma unroll
        for (u32 i = 0; i < 4; i += 2) {
          const Vec a = {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}};
          ptx::mma<kOperand>(dots + 4 * j, a, b.word[i], b.word[i + 1]);
        }
      }
    }
  }

  static DEVICE void over_keys(RowSums& sums, const Vec (&passed)[2], const Vectors* keys) {
#pragma unroll
    for (u32 i = 0; i < kAcross / 2; ++i) {
      const u32 step = i / (kAcross / 4), part = i % (kAcross / 4);
      const Vec early = ptx::load_transposed(keys[2 * step][4 * part]);
      const Vec late = ptx::load_transposed(keys[2 * step + 1][4 * part]);
#pragma unroll
      for (u32 j = 0; j < 4; ++j)
        ptx::mma<kOperand>(sums[part] + 4 * j, passed[step], early.word[j], late.word[j]);
    }
  }

  static DEVICE void over_rows(float (&sums)[32], u32 part, u32) {
    for_each(sums, [](float& sum) { sum = 0; });
#pragma unroll 1
    for (u32 group = 0; group < row_groups(); group += 2) {
      const Vec upper = ptx::load_transposed(rows()[group][part / 2 * 4]);
      const Vec lower = ptx::load_transposed(rows()[group + 1][part / 2 * 4]);
      const Vec a = part % 2 ? Vec{{upper.word[2], upper.word[3], lower.word[2], lower.word[3]}}
                             : Vec{{upper.word[0], upper.word[1], lower.word[0], lower.word[1]}};
#pragma unroll
      for (u32 at = 0; at < kKeyGroups; at += 4) {
        const Vec early = ptx::load_transposed(through()[group][at]);
        const Vec late = ptx::load_transposed(through()[group + 1][at]);
#pragma unroll
        for (u32 j = 0; j < 4; ++j)
          ptx::mma<kOperand>(sums + 4 * (at + j), a, early.word[j], late.word[j]);
      }
    }
  }
};

BOUNDED_KERNEL(sm80_backward, BackwardParams, kMostThreads, kResident) {
  backward<WarpProducts>(p);
}

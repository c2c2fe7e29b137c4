// backward_tiles.cuh with wgmma. A block has one warpgroup or two.
#include "arch/sm90a.cuh"
#include "score/backward_tiles.cuh"

struct WarpgroupProducts {
  static constexpr u32 kSummedKeys = 32;  // more would leave too few registers for two blocks

  static DEVICE void publish() { ptx::publish_shared(); }

  static DEVICE void dots(float (&dots)[16], const Vectors* keys) {
    const u64 a = ptx::tiled_matrix(rows() + ptx::warp_min(warp()) / 4 * 8, kAcross),
              b = ptx::tiled_matrix(keys, kAcross);
    ptx::open_products();
#pragma unroll
    for (u32 step = 0; step < kAcross / 2; ++step) {
      ptx::product<kOperand>(dots, ptx::moved(a, 16 * step), ptx::moved(b, 16 * step), step);
    }
    ptx::commit_products();
    ptx::await_products<0>(dots);
  }

  static DEVICE void over_keys(RowSums& sums, const Vec (&passed)[2], const Vectors* keys) {
    const u64 b = ptx::transposed_matrix(keys, kAcross);
    ptx::open_products();
#pragma unroll
    for (u32 i = 0; i < kAcross / 2; ++i) {
      const u32 step = i / (kAcross / 4), part = i % (kAcross / 4);
      ptx::product_transposed<kOperand>(sums[part], passed[step],
                                        ptx::moved(b, 16 * kAcross * step + 32 * part));
    }
    ptx::commit_products();
    for_each(sums, [](auto& part) { ptx::await_products<0>(part); });
  }

  static DEVICE void over_rows(float (&sums)[16], u32 part, u32 key_group) {
    const u64 a = ptx::transposed_matrix(rows()[0] + part / 4 * 8, kAcross);
    const u64 b = ptx::transposed_matrix(through()[0] + key_group, kKeyGroups);
    const auto batch = [&](u32 first) {
      ptx::open_products();
#pragma unroll
      for (u32 group = first; group < first + 8; group += 2) {
        ptx::product_transposed<kOperand>(sums, ptx::moved(a, 8 * kAcross * group),
                                          ptx::moved(b, 8 * kKeyGroups * group), group);
      }
      ptx::commit_products();
      ptx::await_products<0>(sums);
    };
    batch(0);
    if (row_groups() > 8) batch(8);
  }
};

BOUNDED_KERNEL(sm90_backward, BackwardParams, kMostThreads, kResident) {
  backward<WarpgroupProducts>(p);
}

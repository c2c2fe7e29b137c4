// How the blocks that share a row talk: each pushes into the others' shared memory and waits for
// its own mbarrier. No block leaves with bytes outstanding, so none is written to after it has
// left.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

constexpr bool kClustered = CLUSTERED;  // a row is split over the blocks of a cluster

constexpr u32 kBinsPerLane = kBins / 32;

constexpr u32 kMaxFinalists = 512;
// Counts travel as 16 bits, cut off here: beyond any rank plus the finalists, yet eight add up.
constexpr u32 kCountCeiling = 8191;

class Cluster {
 public:
  DEVICE explicit Cluster(const Params& p) : p_(p) {}

  static DEVICE u32 rank() {
    if constexpr (kClustered) return ptx::cluster_rank();
    return 0;
  }

  static DEVICE u32 row() {
    if constexpr (kClustered) return ptx::cluster_index();
    return ptx::block();
  }

  // No block may send before all have opened their mbarriers: call open, then await_open.
  static DEVICE void open(const Params& p) {
    if constexpr (kClustered) {
      // Histograms are added in whole groups. Those that no block sends stay zero.
      for (u32 i = 32 * p.plan.cluster + ptx::thread(); i < histogram_vectors(p);
           i += ptx::threads()) {
        histograms(p, 0)[i] = histograms(p, 1)[i] = Vec{};
      }
      if (ptx::thread() == 0)
        for_each(header().mbarriers, [](u64& box) { ptx::mbarrier_init(&box); });
      ptx::cluster_arrive();
    }
  }

  static DEVICE void await_open() {
    if constexpr (kClustered) ptx::cluster_wait();
  }

  // One warp trades its block's cumulative histogram, eight bins to a lane, for the cluster's.
  //
  // Two buffers used in turn are enough: a block can send round r + 2 only once it has everyone's
  // round r + 1, which each sends after it has finished with round r.
  DEVICE void sum_histograms(u32 (&counts)[kBinsPerLane]) {
    const u32 round = rounds_++;
    u64* mbarrier = &header().mbarriers[round % 2];
    Vec* slots = histograms(p_, round) + lane();
    Vec mine;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      mine.word[i] = lesser(counts[2 * i], kCountCeiling) | lesser(counts[2 * i + 1], kCountCeiling)
                                                                << 16;
    }
    if (lane() == 0) ptx::mbarrier_expect(mbarrier, p_.plan.cluster * 32 * sizeof(Vec));
#pragma unroll 4
    for (u32 to = 0; to < p_.plan.cluster; ++to)
      ptx::store_remote(to, slots + 32 * rank(), mine, mbarrier);
    ptx::mbarrier_wait(mbarrier, round / 2);

    const auto sum_group = [&](u32 group) {
      Vec sum = {};
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i) {
        const Vec theirs = slots[32 * (kGroup * group + i)];
#pragma unroll
        for (u32 j = 0; j < 4; ++j) sum.word[j] += theirs.word[j];
      }
      return sum;
    };
    const Vec low = sum_group(0), high = p_.plan.cluster > kGroup ? sum_group(1) : Vec{};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      counts[2 * i] = (low.word[i] & 0xffff) + (high.word[i] & 0xffff);
      counts[2 * i + 1] = (low.word[i] >> 16) + (high.word[i] >> 16);
    }
  }

  // The earlier blocks' counts in the last sum_histograms: before a bin, and through it.
  DEVICE Sums earlier_counts(u32 bin) const {
    const u16* counts =
        reinterpret_cast<const u16*>(histograms(p_, rounds_ - 1)) + lesser(lane(), rank()) * kBins;
    const u32 before = counts[greater(bin, 1u) - 1], through = counts[bin];
    const bool earlier = lane() < rank();
    return {ptx::warp_sum(earlier && bin > 0 ? before : 0), ptx::warp_sum(earlier ? through : 0)};
  }

  DEVICE u32* own_finalists() const {
    return reinterpret_cast<u32*>(histograms(p_, 0) + 2 * histogram_vectors(p_));
  }

  // Gives every block all blocks' finalists. There is a histogram round between any two calls.
  DEVICE const u32* share_finalists(u32 own, u32 earlier, u32 total) {
    u64* mbarrier = &header().mbarriers[kFinalistMbarrier];
    u32* all = own_finalists() + kMaxFinalists;
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, total * sizeof(u32));
#pragma unroll 1
    for (u32 to = warp(); to < p_.plan.cluster; to += ptx::threads() / 32) {
#pragma unroll 1
      for (u32 i = lane(); i < own; i += 32)
        ptx::store_remote(to, all + earlier + i, own_finalists()[i], mbarrier);
    }
    ptx::mbarrier_wait(mbarrier, finals_++);
    return all;
  }

  // Collects `total` items in the first block, which alone may go on to read them. Once a launch.
  template <class Fetch>
  DEVICE void gather(u64* items, u32 first_slot, u32 count, u32 total, Fetch fetch) const {
    u64* mbarrier = &header().mbarriers[kWinnerMbarrier];
    for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
      ptx::store_remote(0, items + first_slot + i, fetch(i), mbarrier);
    }
    if (rank() != 0) return;
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, total * sizeof(u64));
    ptx::mbarrier_wait(mbarrier, 0);
  }

 private:
  static constexpr u32 kGroup = 8;  // this many counts cannot overflow 16 bits

  static DEVICE u32 histogram_vectors(const Params& p) {
    return divide_up(p.plan.cluster, kGroup) * kGroup * 32;
  }

  static DEVICE Vec* histograms(const Params& p, u32 round) {
    return shared_at<Vec>(p.plan.histograms_at) + round % 2 * histogram_vectors(p);
  }

  const Params& p_;
  u32 rounds_ = 0, finals_ = 0;
};

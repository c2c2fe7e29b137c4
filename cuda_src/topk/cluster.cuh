// How the blocks that share a row talk: each pushes into the others' shared memory and waits for
// its own mbarrier. No block leaves with bytes outstanding, so none is written to after it has
// left.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

constexpr bool kClustered = CLUSTERED;  // blocks come in clusters, and may share a row

constexpr u32 kBinsPerLane = kBins / 32;

constexpr u32 kMaxFinalists = 512;
// Counts travel as 16 bits, cut off here: beyond any rank plus the finalists, yet eight add up.
constexpr u32 kCountCeiling = 8191;

// The blocks that share a row: a whole cluster, or its first block alone.
struct Team {
  u32 row, rank, blocks;
  bool shared = false;  // there are several: apart from `blocks`, since the compiler can know it

  static DEVICE Team whole_cluster(const Params& p) {
    if constexpr (kClustered) {  // %clusterid would be compiled to a division
      const u32 rank = ptx::cluster_rank();
      return {ptx::multiply_high(ptx::block() - rank, p.plan.cluster_inverse), rank, p.plan.cluster,
              true};
    }
    return {ptx::block(), 0, 1};
  }

  DEVICE bool is_shared() const { return kClustered && shared; }
  DEVICE bool leads() const { return !kClustered || rank == 0; }

  // The most vectors that a block gets: an equal part, in whole cache lines.
  DEVICE u32 share(u32 vectors) const {
    if (!is_shared()) return vectors;
    const u32 lines = divide_up(vectors, 8);
    const bool by_shift = (blocks & (blocks - 1)) == 0;  // a division takes a hundred cycles more
    return 8 *
           (by_shift ? (lines + blocks - 1) >> ptx::highest_bit(blocks) : divide_up(lines, blocks));
  }
};

class Cluster {
 public:
  DEVICE Cluster(const Params& p, const Team& team) : p_(p), team_(team) {}

  // No block may send before all have done this or left: see await_open.
  static DEVICE void open() {
    if constexpr (kClustered) {
      if (ptx::thread() == 0)
        for_each(header().mbarriers, [](u64& each) { ptx::mbarrier_init(&each); });
      ptx::cluster_arrive();
    }
  }

  // Only the first warp needs it, but racecheck hangs unless the whole block calls it.
  DEVICE void await_open() {
    if constexpr (kClustered) {
      if (!open_) ptx::cluster_wait();
      open_ = true;
    }
  }

  // One warp trades its block's cumulative histogram, eight bins to a lane, for the team's.
  //
  // Two buffers used in turn are enough: a block can send round r + 2 only once it has everyone's
  // round r + 1, which each sends after it has finished with round r.
  DEVICE void sum_histograms(u32 (&counts)[kBinsPerLane]) {
    const u32 round = rounds_++;
    u64* mbarrier = &header().mbarriers[round % 2];
    Vec* slots = histograms(round % 2) + lane();
    Vec mine;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      mine.word[i] = lesser(counts[2 * i], kCountCeiling) | lesser(counts[2 * i + 1], kCountCeiling)
                                                                << 16;
    }
    const Team team = team_;
    if (lane() == 0) ptx::mbarrier_expect(mbarrier, team.blocks * 32 * sizeof(Vec));
#pragma unroll 4
    for (u32 to = 0; to < team.blocks; ++to) {
      ptx::store_remote(to, slots + 32 * team.rank, mine, mbarrier);
    }
    ptx::mbarrier_wait(mbarrier, round / 2);

    const auto sum_group = [&](u32 first) {
      Vec sum = {};
#pragma unroll
      for (u32 i = first; i < first + kGroup; ++i) {
        const Vec theirs = i < team.blocks ? slots[32 * i] : Vec{};
#pragma unroll
        for (u32 j = 0; j < 4; ++j) sum.word[j] += theirs.word[j];
      }
      return sum;
    };
    const Vec low = sum_group(0), high = team.blocks > kGroup ? sum_group(kGroup) : Vec{};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      counts[2 * i] = (low.word[i] & 0xffff) + (high.word[i] & 0xffff);
      counts[2 * i + 1] = (low.word[i] >> 16) + (high.word[i] >> 16);
    }
  }

  // The earlier blocks' counts in the last sum_histograms: before a bin, and through it.
  DEVICE Sums earlier_counts(u32 bin) const {
    const u16* counts = reinterpret_cast<const u16*>(histograms((rounds_ - 1) % 2)) +
                        lesser(lane(), team_.rank) * kBins;
    const u32 before = counts[greater(bin, 1u) - 1], through = counts[bin];
    const bool earlier = lane() < team_.rank;
    return {ptx::warp_sum(earlier && bin > 0 ? before : 0), ptx::warp_sum(earlier ? through : 0)};
  }

  DEVICE u32* own_finalists() const { return shared_at<u32>(p_.plan.finalists_at); }

  // Gives every block's first warp all blocks' finalists. There is a histogram round between any
  // two calls.
  DEVICE const u32* share_finalists(u32 own, u32 earlier, u32 total) {
    u64* mbarrier = &header().mbarriers[kFinalistMbarrier];
    u32* all = own_finalists() + kMaxFinalists;
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, total * sizeof(u32));
#pragma unroll 1
    for (u32 to = warp(); to < team_.blocks; to += ptx::threads() / 32) {
#pragma unroll 1
      for (u32 i = lane(); i < own; i += 32) {
        ptx::store_remote(to, all + earlier + i, own_finalists()[i], mbarrier);
      }
    }
    if (warp() == 0) ptx::mbarrier_wait(mbarrier, finals_++);
    return all;
  }

  // Collects `total` items in the first block, which alone may go on to read them. Once a launch.
  template <class Fetch>
  DEVICE void gather(u64* items, u32 first_slot, u32 count, u32 total, Fetch fetch) const {
    u64* mbarrier = &header().mbarriers[kWinnerMbarrier];
    for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
      ptx::store_remote(0, items + first_slot + i, fetch(i), mbarrier);
    }
    if (!team_.leads()) return;
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, total * sizeof(u64));
    ptx::mbarrier_wait(mbarrier, 0);
  }

 private:
  static constexpr u32 kGroup = 8;  // this many counts cannot overflow 16 bits

  DEVICE Vec* histograms(u32 buffer) const {
    return shared_at<Vec>(p_.plan.histograms_at) + buffer * 32 * p_.plan.cluster;
  }

  const Params& p_;
  const Team& team_;
  u32 rounds_ = 0, finals_ = 0;  // the first warp's
  bool open_ = false;
};

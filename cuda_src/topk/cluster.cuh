// How the blocks that share a row talk: each pushes into the others' shared memory and waits for
// its own mbarrier. No block leaves with bytes outstanding, so none is written to once gone.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

constexpr bool kClustered = CLUSTERED;  // blocks come in clusters, and may share a row

constexpr u32 kMaxGroup = 16, kListWords = 512;
// Counts travel as 16 bits, cut off here: beyond any rank plus the finalists, yet eight add up.
constexpr u32 kCountCeiling = 8191;

// The blocks that share a row, which are neighbours in a cluster.
struct BlockGroup {
  u32 row, rank;
  Divisor blocks = Divisor::of<1>();
  bool shared = false;  // they exchange: apart from `blocks`, since the compiler can know it
  u32 first = 0;        // the first one's rank in the cluster

  static DEVICE BlockGroup whole_cluster(const Params& p) {
    if constexpr (kClustered) {  // %clusterid would be compiled to a division
      const u32 rank = ptx::cluster_rank();
      return {(ptx::block() - rank) / p.plan.cluster, rank, p.plan.cluster, true};
    }
    return {ptx::block(), 0};
  }

  DEVICE bool is_shared() const { return kClustered && shared; }
  DEVICE bool leads() const { return !kClustered || rank == 0; }

  // The most vectors that a block gets: an equal part, in whole cache lines.
  DEVICE u32 share(u32 vectors) const {
    return is_shared() ? 8 * ((divide_up(vectors, 8) + blocks.value - 1) / blocks) : vectors;
  }
};

class Cluster {
 public:
  static constexpr u32 kBlocksAtOnce = 4;  // blocks whose counts are added up at a time

  // What a block has done so far, for a function that takes over.
  struct State {
    u32 rounds;  // of the warps that call `locate`
    u32 gathers;
    bool open;
  };

  DEVICE Cluster(const Params& p, const BlockGroup& group, State state = {})
      : p_(p), group_(group), state_(state) {}

  DEVICE State state() const { return state_; }

  // No block may send before all have done this or left: see await_open.
  static DEVICE void open() {
    if constexpr (kClustered) {
      // A warp opens each mbarrier. In a loop, that is a branch which the other warps skip.
#pragma unroll 1
      for (u32 i = ptx::threads() - 1 - ptx::thread(); i < 32 * kMbarriers; i += ptx::threads()) {
        if (i % 32 == 0) ptx::mbarrier_init(header().mbarriers + i / 32);
      }
      ptx::cluster_arrive();
    }
  }

  // The whole block must call it, or racecheck hangs.
  DEVICE void await_open() {
    if constexpr (kClustered) {
      if (!state_.open) ptx::cluster_wait();
      state_.open = true;
    }
  }

  // Zeroes the slots of the blocks that the group lacks for a multiple of kBlocksAtOnce. A barrier
  // must follow.
  DEVICE void pad_slots() const {
    const u32 blocks = group_.blocks.value;
    if (!group_.is_shared() || blocks % kBlocksAtOnce == 0 || warp() > 0) return;
#pragma unroll 1
    for (u32 i = 32 * blocks + lane(); i < 32 * divide_up(blocks, kBlocksAtOnce) * kBlocksAtOnce;
         i += 32) {
      histograms(0)[i] = histograms(1)[i] = Vec{};
      if (FIXED_THREADS) list(0)[i] = 0;
    }
  }

  // The first warp finds the bin that holds a rank in the sum of the group's cumulative histograms,
  // of which a lane has two or eight bins. The first kSenders warps call it, and share the sending.
  //
  // Two buffers used in turn are enough: a block can send round r + 2 only once it has everyone's
  // round r + 1, which each sends after it has finished with round r.
  template <u32 kSenders, u32 kPerLane>
  DEVICE Bin locate(const u32 (&counts)[kPerLane], u32 rank) {
    constexpr u32 kWords = kPerLane / 2, kCount = 32 * kPerLane;
    using Slot = Words<kWords>;
    const u32 round = state_.rounds++;
    u64* mbarrier = &header().mbarriers[round % 2];
    const auto slots = [&](u32 block) {
      return reinterpret_cast<Slot*>(histograms(round % 2) + 32 * block);
    };
    Slot mine;
#pragma unroll
    for (u32 i = 0; i < kWords; ++i) {
      const u32 low = lesser(counts[2 * i], kCountCeiling);
      mine.word[i] = lesser(counts[2 * i + 1], kCountCeiling) << 16 | low;
    }
    const BlockGroup group = group_;
#pragma unroll 1
    for (u32 to = kSenders > 1 ? warp() : 0; to < group.blocks.value; to += kSenders) {
      ptx::store_remote(group.first + to, slots(group.rank) + lane(), mine, mbarrier);
    }
    if (kSenders > 1 && warp() > 0) return {};
    if (lane() == 0) ptx::mbarrier_expect(mbarrier, group.blocks.value * 32 * sizeof(Slot));
    ptx::mbarrier_wait(mbarrier, round / 2);

    const auto cut_off = [](u32 pair) { return ptx::min_halves(pair, kCountCeiling * 0x10001); };
    Slot sum = {};
#pragma unroll
    for (u32 first = 0; first < kMaxGroup; first += kBlocksAtOnce) {
      if (first && first >= group.blocks.value) break;
      if (first >= 2 * kBlocksAtOnce) for_each(sum.word, [&](u32& pair) { pair = cut_off(pair); });
#pragma unroll
      for (u32 i = first; i < first + kBlocksAtOnce; ++i) {
        const Slot theirs = slots(i)[lane()];
#pragma unroll
        for (u32 j = 0; j < kWords; ++j) sum.word[j] += theirs.word[j];
      }
    }
    u32 reaching = 0;  // bins whose count is at least the rank, in two halves
    for_each(sum.word, [&](u32 pair) {
      reaching += ptx::add_halves_clamped(cut_off(pair), (1 - rank & 0xffff) * 0x10001, 0x10001);
    });
    reaching = ptx::warp_sum(reaching);
    const u32 bin = kCount - (reaching & 0xffff) - (reaching >> 16);

    // Now a lane stands for a block.
    const u16* theirs = reinterpret_cast<const u16*>(slots(lane()));
    const bool exists = lane() < group.blocks.value, earlier = lane() < group.rank;
    const u32 ahead = exists && bin > 0 ? theirs[bin - 1] : 0;
    const u32 within = exists && bin < kCount ? theirs[bin] - ahead : 0;
    return {bin, rank - ptx::warp_sum(ahead), ptx::warp_sum(within),
            ptx::warp_sum(earlier ? ahead : 0), ptx::warp_sum(earlier ? within : 0)};
  }

  // Sends a word to every block of the group. It takes the place of a round of `locate`.
  DEVICE void announce(u32 word) {
    const u32 round = state_.rounds++ % 2;
    u64* mbarrier = &header().mbarriers[round];
    if (ptx::thread() >= group_.blocks.value) return;
    u32* slot = reinterpret_cast<u32*>(histograms(round)) + group_.rank;
    ptx::store_remote(group_.first + ptx::thread(), slot, word, mbarrier);
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, group_.blocks.value * sizeof(u32));
  }

  // The sum of the words that the group's earlier blocks have announced. Whole warps call it.
  DEVICE u32 announced_before() const {
    const u32 round = state_.rounds - 1;
    ptx::mbarrier_wait(&header().mbarriers[round % 2], round / 2);
    const u32* words = reinterpret_cast<const u32*>(histograms(round % 2));
    return ptx::warp_sum(lane() < group_.rank ? words[lane()] : 0);
  }

  // One of two lists of kListWords, to gather into.
  DEVICE u32* list(u32 which) const {
    return shared_at<u32>(p_.plan.lists_at) + which * kListWords;
  }

  // Sends this block's `count` words to a list in every block of the group, which has `earlier`
  // words before them and `total` in all. There is a `locate` between any two calls.
  template <class Word>
  DEVICE void all_gather(u32* list, u32 count, u32 earlier, u32 total, Word word) {
    u64* mbarrier = &header().mbarriers[kGatherMbarrier];
    ++state_.gathers;
    // A warp sends to one block, so that its lanes share packets.
    const u32 warps = ptx::threads() / 32;
#pragma unroll 1
    for (u32 to = warps - 1 - warp(); to < group_.blocks.value; to += warps) {
#pragma unroll 1
      for (u32 i = lane(); i < count; i += 32) {
        ptx::store_remote(group_.first + to, list + earlier + i, word(i), mbarrier);
      }
      if (FIXED_THREADS >= 32 * kMaxGroup) break;
    }
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, total * sizeof(u32));
  }

  DEVICE void await_gathered() const {
    ptx::mbarrier_wait(&header().mbarriers[kGatherMbarrier], state_.gathers - 1);
  }

  // Collects `total` items in the first block, which alone may go on to read them. Once a launch.
  template <class Fetch>
  DEVICE void gather(u64* items, u32 first_slot, u32 count, u32 total, Fetch fetch) const {
    u64* mbarrier = &header().mbarriers[kWinnerMbarrier];
    for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
      ptx::store_remote(group_.first, items + first_slot + i, fetch(i), mbarrier);
    }
    if (!group_.leads()) return;
    if (ptx::thread() == 0) ptx::mbarrier_expect(mbarrier, total * sizeof(u64));
    ptx::mbarrier_wait(mbarrier, 0);
  }

 private:
  DEVICE Vec* histograms(u32 buffer) const {
    return shared_at<Vec>(p_.plan.histograms_at) +
           buffer * 32 * divide_up(p_.plan.cluster.value, kBlocksAtOnce) * kBlocksAtOnce;
  }

  const Params& p_;
  const BlockGroup& group_;
  State state_;
};

// Finds the k-th key within one bin of a wide histogram, by a radix select on exact keys.
//
// `Keys` offers each_key(bin, f), which calls f(key, whether it is in that bin) for this thread's
// keys. Those may include any that are not.
#pragma once

#include "topk/histogram.cuh"

// The keys from `first` to `span` above it.
struct KeyRange {
  u32 first, span;
};

// The finalists are equal, or all of them win, and so the lowest columns are the winners.
DEVICE Cut cut_by_column(const Bin& bin) {
  const u32 taken = lesser(bin.earlier_within, bin.rank);
  return {bin.index, bin.rank - taken, taken};
}

// The range of keys from the group's best finalist to its worst.
template <class Keys>
DEVICE KeyRange range_of_finalists(const Keys& keys, const Bin& bin, const BlockGroup& group,
                                   Cluster& cluster, Block& block) {
  u32 best = ~0u, inverse_of_worst = ~0u;
  keys.each_key(bin.index, [&](u32 key, bool is_finalist) {
    best = lesser(best, is_finalist ? key : ~0u);
    inverse_of_worst = lesser(inverse_of_worst, is_finalist ? ~key : ~0u);
  });
  best = block.min_threads(best), inverse_of_worst = block.min_threads(inverse_of_worst);
  if (group.is_shared()) {
    u32* all = cluster.list(1);
    cluster.all_gather(all, 2, 2 * group.rank, 2 * group.blocks.value,
                       [&](u32 i) { return i ? inverse_of_worst : best; });
    cluster.await_gathered();
    const u32* theirs = all + (lane() < group.blocks.value ? 2 * lane() : 0);
    best = ptx::warp_min(theirs[0]), inverse_of_worst = ptx::warp_min(theirs[1]);
  }
  return {best, ~inverse_of_worst - best};
}

// The cut among the keys in `bin`, which lie in `range`. A round takes kDigitBits of them, 6 or 8:
// the fewer, the less a group has to exchange. There is a counter for each digit, and a spare one.
template <u32 kDigitBits, class Keys>
DEVICE Cut select_in_bin(const Keys& keys, Bin bin, KeyRange range, u32* counters,
                         const BlockGroup& group, Cluster& cluster) {
  constexpr u32 kDigits = 1 << kDigitBits;
  u32 earlier = 0;
#pragma unroll 1
  while (range.span && bin.rank < bin.size) {
    if (ptx::thread() < kDigits) counters[ptx::thread()] = 0;
    ptx::sync_block();
    // Keys outside the range come after those in it, since lower ones wrap around.
    const u32 shift = greater(ptx::highest_bit(range.span) + 1, kDigitBits) - kDigitBits;
    keys.each_key(0, [&](u32 key, bool) {
      ptx::shared_add(counters + lesser((key - range.first) >> shift, kDigits), 1);
    });
    ptx::sync_block();
    if (locates(group)) {
      bin = locate<kDigits / 32, kSenders>(counters, bin.rank, group.is_shared(), cluster);
      if (ptx::thread() == 0) header().bin = bin;
    }
    ptx::sync_block();
    bin = header().bin;
    const u32 skipped = bin.index << shift;
    range = {range.first + skipped, lesser(range.span - skipped, (1u << shift) - 1)};
    earlier += bin.earlier_ahead;
  }
  const Cut cut = cut_by_column(bin);
  return {range.first + range.span, cut.ties, earlier + cut.first_slot};
}

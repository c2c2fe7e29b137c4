// Finds the k-th key by a radix select, a byte to a round.
//
// It works on any `Held`, a set of keys spread over a block's threads, which offers:
//   kGuesses        whether its radix select may have a guess
//   each_vector(f)  calls f(words) for this thread's keys, an array of words at a time
// and, for compact.cuh and the epilogue, where a Handle numbers a key in column order:
//   kKeysPerVector            in the vectors that a Run counts
//   run(key)                  this thread's Run; they rise with the thread. Every thread calls it.
//   code_word(run, at, key)   the codes of up to 16 keys, from the run's vector `at` on
//   kCodeWords                how many such words to keep in registers
//   kHasMoreCodes             if there can be more: further_code_word(run, at, key, again)
//   column(handle), key(handle)
#pragma once

#include "topk/cluster.cuh"

constexpr u32 kTopShift = kKeyBits - 8;
constexpr u32 kGuessSpan = 1u << kTopShift;
constexpr bool kHasFinals = kClustered && kKeyBits == 32;  // see hold_finals

struct RadixSelect {
  u32 need;       // the rank to find, at least 1
  u32 bound;      // give up if that key is not below this
  u32 guess;      // the key is probably under kGuessSpan above this; 0 for no guess
  u32 slack;      // accept a cut with this many keys too many at or below it
  bool find_nan;  // a NaN anywhere makes the cut's key kNanFirstKey
  bool together;  // select among the whole group's keys
};

// The first warp finds the bin that holds a rank, among 32 * kPerLane counters. `together`: the
// counts are the sums of the group's, and the first kSenders warps call it. With just one, it can
// clear the counters.
template <u32 kPerLane, u32 kSenders, bool kClears = false>
DEVICE Bin locate(u32* counters, u32 rank, bool together, Cluster& cluster) {
  using Load = Words<lesser(kPerLane, 4u)>;
  Load* lane_counters = reinterpret_cast<Load*>(counters + kPerLane * lane());
  u32 counts[kPerLane], sum = 0;
#pragma unroll
  for (u32 i = 0; i < kPerLane; i += 4) {
    const Load some = lane_counters[i / 4];
    if (kClears) lane_counters[i / 4] = {};
#pragma unroll
    for (u32 j = 0; j < lesser(kPerLane, 4u); ++j) counts[i + j] = sum += some.word[j];
  }
  const u32 below = inclusive_warp_sum(sum) - sum;
  for_each(counts, [&](u32& count) { count += below; });
  if constexpr (kClustered) {
    if (together) return cluster.locate<kSenders>(counts, rank);
  }

  // A count short of the rank wraps around. So the least gap is that of the wanted bin, and the
  // greatest is that of the bin before it.
  u32 short_bins = 0, least = ~0u, greatest = 0;
#pragma unroll
  for (u32 i = 0; i < kPerLane; ++i) {
    const u32 gap = counts[i] - rank;
    short_bins += gap >> 31;
    least = lesser(least, gap);
    greatest = greater(greatest, gap);
  }
  const u32 bin = ptx::warp_sum(short_bins), excess = ptx::warp_min(least);
  const u32 shortfall = 0 - ptx::warp_max(greatest);
  if (bin > 0) rank = shortfall;
  return {bin, rank, rank + excess};
}

// Warp 0's part of a round: narrows `cut` to the bin that holds the wanted key.
// While searching, cut.key is where bin 0 starts, and cut.ties the rank wanted among the counted.
DEVICE Cut narrow(Cut cut, u32 shift, bool guessed, const RadixSelect& select, Cluster& cluster) {
  const Bin bin = locate<kBins / 32, 1, true>(header().bins, cut.ties, select.together, cluster);
  if (kHasFinals && select.together && lane() == 0)
    header().finalists = {bin.size, bin.earlier_within, 0};
  if (kExtended && lane() == 0) header().tied_rank = bin.rank;
  const u32 start = cut.key + (bin.index << shift), top = start + ((1u << shift) - 1);
  const bool found = shift == 0 || (bin.size - bin.rank <= select.slack && top < select.bound);
  const u32 taken = found ? lesser(bin.earlier_within, bin.rank) : 0;
  cut.state = found ? Cut::found : Cut::searching;
  if (bin.index == kBins || start >= select.bound) cut.state = Cut::missed;
  if (guessed && bin.index % kBins == 0) {  // the next span shares a bin with this one
    const u32 step = kGuessSpan - (1 << shift), next = bin.index ? cut.key + step : cut.key - step;
    const bool exists = (next > cut.key) == (bin.index != 0) && next <= kAbsent - kGuessSpan;
    return {exists ? next : 0, 0, 0, Cut::misguessed};
  }
  return {found ? top : start, bin.rank - taken, cut.first_slot + bin.earlier_ahead + taken,
          cut.state};
}

constexpr u32 kBinWeight = sizeof(u32);

DEVICE void count_word(u32 word, u32 weights) {
#pragma unroll
  for (u32 at = 0; at < 32; at += kKeyBits) ptx::count_at(header().bins, word, weights << at);
}

// Each key's distance above `base`, but at most `most`. A lower key wraps around to `most`.
DEVICE u32 distances(u32 word, u32 base, u32 most) {
  return min_keys(add_keys(word, ((0 - base) & kAbsent) * kEach), most);
}

// Counts the keys in the 256 bins from `base` on. All others are clamped to just behind those, and
// weighed into bin -1. Skipping them would cost a branch each: counting cannot be predicated.
DEVICE void count_from(u32 base, u32 shift, u32 word) {
  count_word(distances(word, base, kEach << 8 << shift), (kBinWeight | u8(-kBinWeight) << 8)
                                                             << shift);
}

// Calls f(words) for this thread's vectors that have a 32-bit key in [base, base + width).
template <class Held, class F>
DEVICE void each_vector_within(const Held& held, u32 base, u32 width, F f) {
  held.each_vector([&](const auto& words) {
    u32 least = width;
    for_each(words, [&](u32 word) { least = distances(word, base, least); });
    if (least < width) f(words);
  });
}

template <class Held>
DEVICE void count_round(const Held& held, u32 base, u32 shift) {
  const auto count = [&](const auto& words) {
    for_each(words, [&](u32 word) { count_from(base, shift, word); });
  };
  // From the third byte on, few vectors have any key in the range.
  if (kKeyBits == 32 && shift < 16) return each_vector_within(held, base, kBins << shift, count);
  held.each_vector(count);
}

// Ends a round whose keys are counted, and gives every thread the narrower cut.
DEVICE Cut end_round(Cut cut, u32 shift, bool guessed, const RadixSelect& select,
                     Cluster& cluster) {
  if (select.together) cluster.await_open();
  ptx::sync_block();
  if (ptx::thread() < 32) {
    cut = narrow(cut, shift, guessed, select, cluster);
    if (ptx::thread() == 0) header().cut = cut;
  }
  ptx::sync_block();
  return header().cut;
}

// The first warp ends a selection among the `total` keys of a group that share the cut's first two
// bytes. They come by block, `earlier` of them from the blocks before this one.
DEVICE Cut judge_finals(const u32* keys, u32 total, u32 earlier, Cut cut, RadixSelect select,
                        Cluster& cluster) {
  select.together = false;
  u32 shift = 16;
#pragma unroll 1
  while (cut.state == Cut::searching) {
    shift -= 8;
    ptx::sync_warp();
#pragma unroll 2
    for (u32 i = lane(); i < total; i += 32) count_from(cut.key, shift, keys[i]);
    ptx::sync_warp();
    cut = narrow(cut, shift, false, select, cluster);
  }
  // The earlier blocks select all their keys before the last bin, and come first for those in it.
  const u32 bin_start = cut.key - ((1u << shift) - 1);
  u32 counts = 0;
#pragma unroll 2
  for (u32 i = lane(); i < earlier; i += 32) {
    counts += keys[i] < bin_start ? 1 : keys[i] <= cut.key ? 1 << 16 : 0;
  }
  counts = ptx::warp_sum(counts);
  const u32 taken = lesser(counts >> 16, cut.ties);
  return {cut.key, cut.ties - taken, cut.first_slot + (counts & 0xffff) + taken, cut.state};
}

// Once few keys are left, one pass for them and one exchange take the place of two of each.
template <class Held>
DEVICE Cut hold_finals(const Held& held, Cut cut, const RadixSelect& select, Cluster& cluster) {
  const u32 total = header().finalists.total, earlier = header().finalists.earlier;
  each_vector_within(held, cut.key, 1 << 16, [&](const auto& words) {
    u32 count = 0;
    for_each(words, [&](u32 key) { count += key - cut.key < 1 << 16; });
    u32* slot = cluster.list(0) + ptx::shared_add(&header().finalists.listed, count);
    for_each(words, [&](u32 key) {
      if (key - cut.key < 1 << 16) *slot++ = key;
    });
  });
  ptx::sync_block();
  cluster.all_gather(cluster.list(1), header().finalists.listed, earlier, total,
                     [&](u32 i) { return cluster.list(0)[i]; });
  if (ptx::thread() < 32) {
    cluster.await_gathered();
    cut = judge_finals(cluster.list(1), total, earlier, cut, select, cluster);
    if (ptx::thread() == 0) header().cut = cut;
  }
  ptx::sync_block();
  return header().cut;
}

// One round for each byte of a key, fewer if a bin's end happens to be the cut.
//
// A guess takes the place of the first round. Bin 0 of the next then also counts all lower keys,
// so ending there, or behind the last bin, means trying the next span, and then starting over.
template <class Held>
DEVICE Cut radix_select(const Held& held, const RadixSelect& select, Cluster& cluster) {
  u32 best = ~0u;
  const auto count_first = [&](auto count) {
    held.each_vector([&](const auto& words) {
      for_each(words, [&](u32 word) {
        count(word);
        if (!kNanLast) best = min_keys(best, word);
      });
    });
  };

  u32 guess = Held::kGuesses ? select.guess : 0;
  while (true) {
    bool guessed = guess != 0;
    Cut cut = {guess, select.need, 0, Cut::searching};
    u32 shift = guessed ? kTopShift - 8 : kTopShift;
    if (guessed) {
      count_first(
          [&](u32 word) { count_from(cut.key, kTopShift - 8, max_keys(word, cut.key * kEach)); });
    } else {
      count_first([&](u32 word) { count_word(word, kBinWeight << kTopShift); });
    }
    const bool has_nan = !kNanLast && select.find_nan && best_key(best) == kNanFirstKey;

    while (true) {
      // Swamping the first bin steers every block to NaN's key, at no cost to rows without one.
      if (has_nan) ptx::shared_add(header().bins, kCountCeiling);
      cut = end_round(cut, shift, guessed, select, cluster);
      guessed = false;
      if (cut.state != Cut::searching) break;
      if constexpr (kHasFinals) {
        if (select.together && shift == 16 && header().finalists.total <= kListWords) {
          return hold_finals(held, cut, select, cluster);
        }
      }
      shift -= 8;
      count_round(held, cut.key, shift);
    }
    if (!Held::kGuesses || cut.state != Cut::misguessed) return cut;
    guess = guess == select.guess ? cut.key : 0;
  }
}

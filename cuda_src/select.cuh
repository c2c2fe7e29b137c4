// The one selection: a radix search for the k-th key, then a pick of the winners in column order.
//
// It works on any `Held`, a set of keys spread over a block's threads, which offers:
//   each_vector(f)  calls f(words) for this thread's keys, an array of words at a time
//   each_group(f)   calls f(vectors, handle) for this thread's keys, at most 16 at a time, where
//                   `handle` numbers the first. Handles rise with the thread and with the column.
//   column(handle), key(handle)
//   kBounded        whether its searches may have a bound
#pragma once

#include "cluster.cuh"

struct Search {
  u32 need;       // the rank to find, at least 1
  u32 bound;      // give up if that key is not below this; unless it is kAbsent, the key is near it
  u32 slack;      // accept a cut with this many keys too many at or below it
  bool find_nan;  // a NaN anywhere makes the cut's key kNanFirstKey
  bool together;  // search the whole cluster's keys
};

// Warp 0's part of a round: finds the bin that holds the wanted key, and narrows `cut` to it.
// While searching, cut.key is where bin 0 starts, and cut.ties the rank wanted among the counted.
DEVICE Cut narrow(Cut cut, u32 shift, bool guessed, const Search& search, Cluster& cluster) {
  Vec* bins = reinterpret_cast<Vec*>(header().bins) + 2 * lane();
  const Vec own[2] = {bins[0], bins[1]};
  bins[0] = bins[1] = Vec{};
  u32 counts[kBinsPerLane], sum = 0;
#pragma unroll
  for (u32 i = 0; i < kBinsPerLane; ++i) counts[i] = sum += own[i / 4].word[i % 4];
  const u32 below = inclusive_warp_sum(sum) - sum;
#pragma unroll
  for (u32 i = 0; i < kBinsPerLane; ++i) counts[i] += below;
  if constexpr (kClustered) {
    if (search.together) cluster.sum_histograms(counts, cut.ties + 1);
  }

  // A count short of the rank wraps around. So the least gap is that of the wanted bin, and the
  // greatest is that of the bin before it.
  u32 short_bins = 0, least = ~0u, greatest = 0;
#pragma unroll
  for (u32 i = 0; i < kBinsPerLane; ++i) {
    const u32 gap = counts[i] - cut.ties;
    short_bins += gap >> 31;
    least = lesser(least, gap);
    greatest = greater(greatest, gap);
  }
  const u32 bin = ptx::warp_sum(short_bins), excess = ptx::warp_min(least);
  const u32 shortfall = 0 - ptx::warp_max(greatest);
  Sums earlier = {};
  if constexpr (kClustered) {
    if (search.together) earlier = cluster.earlier_counts(lesser(bin, kBins - 1));
  }

  if (bin > 0) cut.ties = shortfall;
  cut.key += bin << shift;
  const u32 top = cut.key + ((1u << shift) - 1);
  const bool found = shift == 0 || (excess <= search.slack && top < search.bound);
  const u32 taken = found ? lesser(earlier.total - earlier.before, cut.ties) : 0;
  cut.state = found ? Cut::found : Cut::searching;
  if (bin == kBins || cut.key >= search.bound) cut.state = Cut::missed;
  if (guessed && bin == 0) cut.state = Cut::misguessed;
  return {found ? top : cut.key, cut.ties - taken, cut.first_slot + earlier.before + taken, cut.state};
}

// One round for each byte of a key, fewer if a bin's end happens to be the cut.
//
// With a bound, the first byte's round is skipped on the guess that the key lies in the 256 bins
// just below it. Bin 0 then also counts all that is lower, so ending there means starting over.
template <class Held>
DEVICE Cut find_cut(const Held& held, const Search& search, Cluster& cluster) {
  constexpr u32 kBinWeight = sizeof(u32), kTopShift = kKeyBits - 8;
  // Keys behind the last bin are clamped to just there, which this weighs into bin -1. Skipping
  // them would cost a branch each: the counting instruction cannot be predicated.
  constexpr u32 kClampedWeights = kBinWeight | u8(-kBinWeight) << 8;
  u32* bins = header().bins;
  const auto count = [&](u32 word, u32 weights) {
#pragma unroll
    for (u32 at = 0; at < 32; at += kKeyBits) ptx::count_at(bins, word, weights << at);
  };

  const auto count_first = [&](auto f) {
    u32 best = ~0u;
    held.each_vector([&](const auto& words) {
#pragma unroll
      for (const u32 word : words) {
        f(word);
        best = min_keys(best, word);
      }
    });
    return search.find_nan && best_key(best) == kNanFirstKey;
  };

  bool guessed = Held::kBounded && search.bound != kAbsent && search.bound > 1u << kTopShift;
  while (true) {
    Cut cut = {guessed ? search.bound - (1u << kTopShift) : 0, search.need, 0, Cut::searching};
    u32 shift = guessed ? kTopShift - 8 : kTopShift;
    const auto clamped = [&](u32 word, u32 most) { return min_keys(add_keys(word, ((0 - cut.key) & kAbsent) * kEach), most); };
    const bool has_nan = guessed ? count_first([&](u32 word) {
      count(clamped(max_keys(word, cut.key * kEach), kEach << kTopShift), kClampedWeights << (kTopShift - 8));
    }) : count_first([&](u32 word) { count(word, kBinWeight << kTopShift); });

    while (true) {
      // Swamping the first bin steers every block to NaN's key, at no cost to rows without one.
      if (has_nan) ptx::shared_add(bins, search.need + search.slack + 1);
      ptx::sync_block();
      if (ptx::thread() < 32) {
        cut = narrow(cut, shift, guessed, search, cluster);
        if (ptx::thread() == 0) header().cut = cut;
      }
      ptx::sync_block();
      cut = header().cut;
      guessed = false;
      if (cut.state != Cut::searching) break;

      const u32 width = kEach << shift;
      shift -= 8;
      held.each_vector([&](const auto& words) {
        // From the third byte on, few vectors have any key in the bin.
        if (kKeyBits == 32 && shift < 16) {
          u32 least = width;
#pragma unroll
          for (const u32 word : words) least = clamped(word, least);
          if (least == width) return;
        }
#pragma unroll
        for (const u32 word : words) count(clamped(word, width), kClampedWeights << shift);
      });
    }
    if (!Held::kBounded || cut.state != Cut::misguessed) return cut;
  }
}

constexpr u32 kTieBits = 0x55555555, kAheadBits = 0xaaaaaaaa;

// Two bits for each key, in column order: 2 if it is below `key`, 1 if equal, 0 if above.
// Clamping to key +- 1 leaves just that difference, for two 16-bit keys at a time.
template <u32 kCount>
DEVICE u32 compare(const Vec (&vectors)[kCount], u32 key) {
  static_assert(kCount * kPerVector <= 16);
  const u32 low = (greater(key, 1u) - 1) * kEach, high = (key + 1) * kEach;
  u32 codes = 0;
#pragma unroll
  for (u32 v = 0; v < kCount; ++v) {
    u32 code = high * (kPerWord == 2 ? 0x1111 : 0x55);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      code -= min_keys(max_keys(vectors[v].word[i], low), high) << (2 * kPerWord * i);
    }
    if constexpr (kPerWord == 2) code = (code | code >> 14) & 0xffff;
    codes += code << (2 * kPerVector * v);
  }
  return codes;
}

// Lists the handles of this block's winners in `picked`, ascending, and returns their number.
template <class Held>
DEVICE u32 pick(const Held& held, const Cut& cut, u16* picked, Block& block) {
  constexpr u32 kTieShift = 14, kAheadMask = (1 << kTieShift) - 1;  // two counts in one sum
  u32 mine = 0;
  held.each_group([&](const auto& vectors, u32) {
    const u32 codes = compare(vectors, cut.key);
    mine += ptx::popcount(codes & kAheadBits) + (ptx::popcount(codes & kTieBits) << kTieShift);
  });
  const Sums sums = block.sum_threads(mine);

  const u32 earlier_ties = lesser(sums.before >> kTieShift, cut.ties);
  u32 ties_left = cut.ties - earlier_ties;
  u16* next = picked + (sums.before & kAheadMask) + earlier_ties;
  held.each_group([&](const auto& vectors, u32 handle) {
    const u32 codes = compare(vectors, cut.key);
    u32 winners = ties_left ? codes : codes & kAheadBits;
    u32 ties = ptx::popcount(winners & kTieBits);
#pragma unroll 1
    for (; ties > ties_left; --ties) winners ^= 1u << ptx::highest_bit(winners & kTieBits);
    ties_left -= ties;
    next += ptx::popcount(winners);
#pragma unroll 1
    for (u16* slot = next; winners;) {
      const u32 bit = ptx::highest_bit(winners);
      winners ^= 1u << bit;
      *--slot = handle + bit / 2;
    }
  });
  ptx::sync_block();
  return (sums.total & kAheadMask) + lesser(sums.total >> kTieShift, cut.ties);
}

// The one way to find the k-th key: a radix select, a byte to a round.
//
// It works on any `Held`, a set of keys spread over a block's threads, which offers:
//   kGuesses        whether its radix select may have a guess
//   each_vector(f)  calls f(words) for this thread's keys, an array of words at a time
// and, for `compact` and the output:
//   each_group(f)   calls f(vectors, handle) for this thread's keys, at most 16 at a time, where
//                   `handle` numbers the first. Handles rise with the thread and with the column.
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
  bool together;  // select among the whole cluster's keys
};

// Warp 0's part of a round: finds the bin that holds the wanted key, and narrows `cut` to it.
// While searching, cut.key is where bin 0 starts, and cut.ties the rank wanted among the counted.
DEVICE Cut narrow(Cut cut, u32 shift, bool guessed, const RadixSelect& select, Cluster& cluster) {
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
    if (select.together) cluster.sum_histograms(counts);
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
    if (select.together) earlier = cluster.earlier_counts(lesser(bin, kBins - 1));
  }

  if (bin > 0) cut.ties = shortfall;
  if (kHasFinals && select.together && lane() == 0) {
    header().finalists = {cut.ties + excess, earlier.total - earlier.before, 0};
  }
  cut.key += bin << shift;
  const u32 top = cut.key + ((1u << shift) - 1);
  const bool found = shift == 0 || (excess <= select.slack && top < select.bound);
  const u32 taken = found ? lesser(earlier.total - earlier.before, cut.ties) : 0;
  cut.state = found ? Cut::found : Cut::searching;
  if (bin == kBins || cut.key >= select.bound) cut.state = Cut::missed;
  if (guessed && bin % kBins == 0) cut.state = Cut::misguessed;
  return {found ? top : cut.key, cut.ties - taken, cut.first_slot + earlier.before + taken,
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
  ptx::sync_block();
  if (ptx::thread() < 32) {
    cut = narrow(cut, shift, guessed, select, cluster);
    if (ptx::thread() == 0) header().cut = cut;
  }
  ptx::sync_block();
  return header().cut;
}

// The keys of a whole cluster that share the cut's first two bytes, by block.
struct FinalistKeys {
  const u32* keys;
  u32 count;

  template <class F>
  DEVICE void each_vector(F f) const {
#pragma unroll 1
    for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
      const u32 words[1] = {keys[i]};
      f(words);
    }
  }
};

// Once few keys are left, one exchange of those keys is cheaper than two of histograms.
template <class Held>
DEVICE Cut hold_finals(const Held& held, Cut cut, RadixSelect select, Cluster& cluster,
                       Block& block) {
  const u32 total = header().finalists.total, earlier = header().finalists.earlier;
  each_vector_within(held, cut.key, 1 << 16, [&](const auto& words) {
    u32 count = 0;
    for_each(words, [&](u32 key) { count += key - cut.key < 1 << 16; });
    u32* slot = cluster.own_finalists() + ptx::shared_add(&header().finalists.own, count);
    for_each(words, [&](u32 key) {
      if (key - cut.key < 1 << 16) *slot++ = key;
    });
  });
  ptx::sync_block();
  const FinalistKeys all = {cluster.share_finalists(header().finalists.own, earlier, total), total};

  select.together = false;
  u32 shift = 16;
#pragma unroll 1
  while (cut.state == Cut::searching) {
    shift -= 8;
    count_round(all, cut.key, shift);
    cut = end_round(cut, shift, false, select, cluster);
  }
  // The earlier blocks select all their keys before the last bin, and come first for those in it.
  const u32 bin_start = cut.key - ((1u << shift) - 1);
  u32 counts = 0;
  FinalistKeys{all.keys, earlier}.each_vector([&](const auto& words) {
    counts += words[0] < bin_start ? 1 : words[0] <= cut.key ? 1 << 16 : 0;
  });
  counts = block.total(counts);
  const u32 taken = lesser(counts >> 16, cut.ties);
  return {cut.key, cut.ties - taken, cut.first_slot + (counts & 0xffff) + taken, cut.state};
}

// One round for each byte of a key, fewer if a bin's end happens to be the cut.
//
// A guess takes the place of the first round. Bin 0 of the next then also counts all lower keys,
// so ending there, or behind the last bin, means starting over.
template <class Held>
DEVICE Cut radix_select(const Held& held, const RadixSelect& select, Cluster& cluster,
                        Block& block) {
  u32 best = ~0u;
  const auto count_first = [&](auto count) {
    held.each_vector([&](const auto& words) {
      for_each(words, [&](u32 word) {
        count(word);
        best = min_keys(best, word);
      });
    });
  };

  bool guessed = Held::kGuesses && select.guess != 0;
  while (true) {
    Cut cut = {guessed ? select.guess : 0, select.need, 0, Cut::searching};
    u32 shift = guessed ? kTopShift - 8 : kTopShift;
    if (guessed) {
      count_first(
          [&](u32 word) { count_from(cut.key, kTopShift - 8, max_keys(word, cut.key * kEach)); });
    } else {
      count_first([&](u32 word) { count_word(word, kBinWeight << kTopShift); });
    }
    const bool has_nan = select.find_nan && best_key(best) == kNanFirstKey;

    while (true) {
      // Swamping the first bin steers every block to NaN's key, at no cost to rows without one.
      if (has_nan) ptx::shared_add(header().bins, kCountCeiling);
      cut = end_round(cut, shift, guessed, select, cluster);
      guessed = false;
      if (cut.state != Cut::searching) break;
      if constexpr (kHasFinals) {
        if (select.together && shift == 16 && header().finalists.total <= kMaxFinalists) {
          return hold_finals(held, cut, select, cluster, block);
        }
      }
      shift -= 8;
      count_round(held, cut.key, shift);
    }
    if (!Held::kGuesses || cut.state != Cut::misguessed) return cut;
  }
}

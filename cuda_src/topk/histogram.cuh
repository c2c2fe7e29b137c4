// A histogram wide enough to find the k-th score's neighbourhood in one round. Its bins are those
// of common/bins.cuh.
#pragma once

#include "common/bins.cuh"
#include "topk/compact.cuh"
#include "topk/radix_select.cuh"

constexpr u32 kThreads = FIXED_THREADS, kWarps = kThreads / 32;
constexpr u32 kWideBits = BIN_BITS, kWideBins = 1 << kWideBits;
// The first 13 bits of a float16 are as precise as a bfloat16.
constexpr bool kExactBins = kDtype == Dtype::bfloat16 && kWideBits == 13;
constexpr u32 kNanBin = kNanLast ? kWideBins - 1 : 0;
constexpr u32 kKeptBin = 1;  // no float's: it is ahead of both infinities

// The bins of two canonical scores, in the halves of a word. Two 16-bit canonical scores are both
// in `low`.
DEVICE u32 bin_pair(u32 low, u32 high) {
  const u32 halves =
      kDtype == Dtype::float16 ? low
      : kDtype == Dtype::bfloat16
          ? ptx::pack_halves_toward_zero(ptx::as_float(low << 16), ptx::as_float(low & 0xffff0000))
          : ptx::pack_halves_toward_zero(ptx::as_float(low), ptx::as_float(high));
  return bins_of_halves<kWideBits, kNanLast>(halves);
}

DEVICE u32 bin_of_canonical(u32 score) { return bin_pair(score, 0) & 0xffff; }

DEVICE u32 bin_of_key(u32 key) {
  return kExtended && key == kKeptKey ? kKeptBin : bin_of_canonical(Codec::canonical_bits(key));
}

// The codes of four or eight bins: see compact.cuh. A code is 2, less the bin's distance above the
// one before `bin`, clamped to [0, 2].
template <u32 kPairs>
DEVICE u32 codes_of_bins(Words<kPairs> pairs, u32 bin) {
  const u32 rebase = ((1 - bin) & 0xffff) * 0x10001;
  u32 distances = 0;
#pragma unroll
  for (u32 i = 0; i < kPairs; ++i) {
    distances += ptx::add_halves_clamped(pairs.word[i], rebase, 0x20002) << 4 * i;
  }
  return (kAheadBits - (distances | distances >> 14)) & 0xffff;
}

// A bin's place among those of its sign, from zero outward.
DEVICE u32 bin_magnitude(u32 bin) { return (bin < kWideBins / 2 ? ~bin : bin) % (kWideBins / 2); }

constexpr u32 kLeastNormalBin = 0x0400 >> (16 - kWideBits);
constexpr u32 kInfiniteBin = 0x7c00 >> (16 - kWideBits);

// A bin that is not finite holds an infinity, NaN or the kept elements, which are all equal.
DEVICE bool is_finite_bin(u32 bin) { return bin_magnitude(bin) < kInfiniteBin; }

// Whether the bin holds just one finite bfloat16 value. The last finite bin also takes all larger
// numbers.
DEVICE bool is_exact_bin(u32 bin) {
  return kExactBins && bin_magnitude(bin) - kLeastNormalBin < kInfiniteBin - 1 - kLeastNormalBin;
}

// Clears the histogram and its sections' sums. A barrier must come between this and the counting.
DEVICE void clear_histogram(u32* histogram) {
#pragma unroll
  for (u32 i = 0; i < kWideBins / 4; i += kThreads) {
    (reinterpret_cast<Vec*>(histogram) + ptx::thread())[i] = Vec{};
  }
  if (ptx::thread() < 32) header().sections[ptx::thread()] = 0;
}

// Each warp sums some sections of kBins bins, and adds them to the cumulative counts. With
// `find_nan`, a NaN swamps the first bin, which steers the whole group there.
DEVICE void sum_sections(u32* histogram, bool find_nan) {
  constexpr u32 kSections = kWideBins / kBins / kWarps;  // of a warp
  const Vec* sections = reinterpret_cast<Vec*>(histogram + warp() * kSections * kBins) + lane();
  u32 through = 0;
#pragma unroll
  for (u32 i = 0; i < kSections; ++i) {
    const Vec halves[2] = {sections[64 * i], sections[64 * i + 32]};
    u32 sum = 0;
    for_each(halves, [&](const Vec& v) { for_each(v.word, [&](u32 count) { sum += count; }); });
    if (i == 0 && find_nan && ptx::thread() == 0 && halves[0].word[0]) {
      sum += histogram[0] = kCountCeiling;
    }
    sum = ptx::warp_sum(sum);
    through += lane() >= warp() * kSections + i ? sum : 0;
  }
  ptx::shared_add(header().sections + lane(), through);
}

// A warp for each of a multiprocessor's schedulers. On an H100, 6 rows of 128K float32 take 6.1
// microseconds, and no longer with 1.
constexpr u32 kSenders = 4;

// Whether this warp calls `locate`.
DEVICE bool locates(const BlockGroup& group) { return warp() < (group.is_shared() ? kSenders : 1); }

// The bin that holds the group's element of rank `need`, from 1. The whole block calls it, after a
// barrier. The first warp finds the section, and then the bin; a group exchanges counts for each.
DEVICE Bin find_bin(u32* histogram, u32 need, bool find_nan, const BlockGroup& group,
                    Cluster& cluster) {
  sum_sections(histogram, find_nan);
  if (group.is_shared()) cluster.await_open();
  ptx::sync_block();
  if (group.is_shared()) {
    cluster.all_gather(cluster.list(0), 32, 32 * group.rank, 32 * group.blocks.value,
                       [](u32 i) { return header().sections[i]; });
  }
  if (locates(group)) {
    u32 through = 0, earlier = 0;
    if (group.is_shared()) {
      cluster.await_gathered();
      const u32* all = cluster.list(0) + lane();
#pragma unroll
      for (u32 i = 0; i < kMaxGroup; ++i) {
        if (i && i % Cluster::kBlocksAtOnce == 0 && i >= group.blocks.value) break;
        through += all[32 * i];
      }
    } else {
      through = header().sections[lane()];
    }
    const u32 section = ptx::popcount(ptx::ballot(through < need));
    const u32 before = ptx::warp_max(through < need ? through : 0);
    if (group.is_shared()) {
      const bool counts = lane() < group.rank && section;
      earlier = ptx::warp_sum(counts ? cluster.list(0)[32 * lane() + section - 1] : 0);
    }
    Bin bin = locate<kBins / 32, kSenders>(histogram + section * kBins, need - before,
                                           group.is_shared(), cluster);
    bin.index += section * kBins, bin.earlier_ahead += earlier;
    if (ptx::thread() == 0) header().bin = bin;
  }
  ptx::sync_block();
  Bin bin = header().bin;
  if (!group.is_shared()) bin.earlier_ahead = bin.earlier_within = 0;
  return bin;
}

// Finds the token at any place in a whole row's mass, in rank order, without sorting the row.
//
// One pass adds up the mass in bins of equal width in logits. For each place, another lists the
// tokens of its bin, and those are sorted. A bin with too many gets a histogram of its own first.
#pragma once

#include "sample/running_sum.cuh"

constexpr u32 kMassBinBits = 10, kMassBins = 1 << kMassBinBits;
constexpr u32 kDroppedBin = kMassBins - 1;  // for mass that counts toward top_p, but is never drawn
constexpr u32 kMostListed = 2048;

// A row that is searched is not selected from, so this memory overlays the selection's.
struct SearchMemory {
  u64 masses[kMassBins];      // the cluster's
  u64 inbox[kMassBins + 16];  // each block's masses, in the bins that this one adds up
  u64 sorted[kMostListed];
  union {
    struct {
      u32 low[kMassBins], high[kMassBins];  // this block's masses
      u64 finer[kMassBins];                 // the cluster's, within one bin
    } bins;
    u64 listed[kMostListed];  // this block's
    u32 counters[33 * kBins / 2];
  };
};

static_assert(sizeof(SearchMemory) == 49792);

DEVICE SearchMemory& search_memory() {
  return *shared_at<SearchMemory>(HEADER_BYTES + kSampleHeaderBytes);
}

struct Share {
  u32 bin;
  u64 mass;
};

// Adds up classify(bits, column) over the row, into every block's `masses`.
template <u32 kAtOnce, class Classify>
DEVICE void histogram(Passes& passes, u64* masses, Classify classify) {
  SearchMemory& memory = search_memory();
  u32 *low = memory.bins.low, *high = memory.bins.high;
#pragma unroll 1
  for (u32 bin = ptx::thread(); bin < kMassBins; bin += ptx::threads()) low[bin] = high[bin] = 0;
  ptx::sync_block();
  Share run = {};  // tokens of one bin go together, or equal logits would queue for their counter
  const auto flush = [&] {
    const u32 carried = (run.mass + ptx::shared_add(low + run.bin, u32(run.mass))) >> 32;
    if (carried) ptx::shared_add(high + run.bin, carried);
    run.mass = 0;
  };
  passes.each_token<kAtOnce>([&](u32 bits, u32 column) {
    const Share share = classify(bits, column);
    if (share.bin != run.bin && run.mass) flush();
    run = {share.bin, run.mass + share.mass};
  });
  if (run.mass) flush();

  const auto block_mass = [&](u32 bin) { return u64(high[bin]) << 32 | low[bin]; };
  if constexpr (kClustered) {
    const u32 blocks = passes.group.blocks.value, each = divide_up(kMassBins, blocks);
    const u32 first = passes.group.rank * each, count = lesser(each, kMassBins - first);
    passes.trade({}, {}, blocks * count * sizeof(u64), [&](u64* mbarrier) {
#pragma unroll 1
      for (u32 bin = ptx::thread(); bin < kMassBins; bin += ptx::threads())
        ptx::store_remote(bin / each, memory.inbox + first + bin % each, block_mass(bin), mbarrier);
    });
    passes.trade({}, {}, kMassBins * sizeof(u64), [&](u64* mbarrier) {
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
        u64 sum = 0;
#pragma unroll 4
        for (u32 from = 0; from < blocks; ++from) sum += memory.inbox[from * each + i];
#pragma unroll 1
        for (u32 to = 0; to < blocks; ++to)
          ptx::store_remote(to, masses + first + i, sum, mbarrier);
      }
    });
  } else {
    ptx::sync_block();
#pragma unroll 1
    for (u32 bin = ptx::thread(); bin < kMassBins; bin += ptx::threads())
      masses[bin] = block_mass(bin);
    ptx::sync_block();
  }
}

// The items from `first` to `last`, spread evenly over 64 bits, even if few keys differ.
class Bracket {
 public:
  DEVICE explicit Bracket(u32 columns) : column_bits_(ptx::highest_bit(columns) + 1) {}

  DEVICE bool holds(u64 item) const { return item >= first_ && item <= last_; }
  DEVICE u64 spread(u64 item) const { return (packed(item) - packed(first_)) << shift_; }
  DEVICE u64 end() const { return spread(last_); }

  DEVICE u64 item_at(u64 spread) const {
    const u64 both = (spread >> shift_) + packed(first_);
    return make_item(both >> column_bits_, both & last_column());
  }

  // Shrinks the bracket to the keys that it is known to hold. `spread` needs this to have been
  // called.
  DEVICE void shrink(u32 best, u32 worst) {
    first_ = greater(first_, make_item(best, 0));
    last_ = lesser(last_, make_item(worst, last_column()));
    const u64 span = packed(last_) - packed(first_);
    shift_ = span >> 32 ? 31 - ptx::highest_bit(span >> 32) : 63 - ptx::highest_bit(span | 1);
  }

  DEVICE u32 bin_of(u64 item) const { return spread(item) >> kBinShift; }

  DEVICE void narrow(u32 bin) {
    const u64 from = u64(bin) << kBinShift;
    last_ = item_at(lesser(from + (~0ull >> kMassBinBits), end()));
    first_ = item_at(from);
  }

 private:
  static constexpr u32 kBinShift = 64 - kMassBinBits;

  DEVICE u32 last_column() const { return (1u << column_bits_) - 1; }
  DEVICE u64 packed(u64 item) const { return u64(key_of(item)) << column_bits_ | column_of(item); }

  const u32 column_bits_;
  u32 shift_ = 0;
  u64 first_ = 0, last_ = ~0ull;
};

// Bins of equal width, from the best logit down. The last takes all that is lower.
struct LogitBins {
  static constexpr float kLast = kDroppedBin - 1;

  float best, per_logit;

  static DEVICE LogitBins over(float best, float range) {
    return {best, ptx::divide(kLast, lesser(greater(range, 0x1p-100f), 0x1p100f))};
  }

  DEVICE u32 operator()(float logit) const { return lesser(gap(best, logit) * per_logit, kLast); }

  // A quicker test, which is true at least for the logits of a bin.
  DEVICE auto near(u32 bin) const {
    const float middle = bin + 0.5f, radius = bin < kLast ? 0.501f : ptx::as_float(0x7f800000);
    return [=, *this](float logit) {
      return !(ptx::magnitude((best - logit) * per_logit - middle) > radius);
    };
  }
};

// What a token counts for: its weight, or else 1 if it is possible.
struct Measure {
  Scale scale;
  bool counts;

  DEVICE u64 operator()(float logit) const { return counts ? is_possible(logit) : scale(logit); }
};

DEVICE u32 list_capacity() { return lesser(kMostListed, ptx::threads() * kSortItems); }

// Counts the tokens of a bin and a bracket, and shrinks that to them. If there is room, it leaves
// them all in every block: in `sorted` in a cluster, and else in `listed`.
DEVICE u32 list_tokens(Passes& passes, Block& block, LogitBins bins, u32 bin, Bracket& bracket) {
  SearchMemory& memory = search_memory();
  u32& listed = sample_header().listed;
  if (ptx::thread() == 0) listed = 0;
  ptx::sync_block();
  u32 best = kAbsent, worst = 0;
  const auto is_near = bins.near(bin);
  passes.each_token([&](u32 bits, u32 column) {
    if (!is_near(logit_of(bits)) || bins(logit_of(bits)) != bin) return;
    const u64 item = make_item(key_for(bits), column);
    if (!bracket.holds(item) || !is_possible(logit_of(bits))) return;
    best = lesser(best, key_of(item)), worst = greater(worst, key_of(item));
    const u32 slot = ptx::shared_add(&listed, 1);
    if (slot < kMostListed) memory.listed[slot] = item;
  });
  best = block.min_threads(best), worst = ~block.min_threads(~worst);
  const u32 block_count = listed;
  const Vec notes = passes.trade({{block_count, ~best, worst}}, 0);
  bracket.shrink(~ptx::warp_max(notes.word[1]), ptx::warp_max(notes.word[2]));
  const u32 count = ptx::warp_sum(notes.word[0]);
  if (kClustered && count <= list_capacity()) {
    u64* slots = memory.sorted + ptx::warp_sum(lane() < passes.group.rank ? notes.word[0] : 0);
    passes.trade({}, {}, count * sizeof(u64), [&](u64* mbarrier) {
#pragma unroll 1
      for (u32 to = warp(); to < passes.group.blocks.value; to += ptx::threads() / 32) {
#pragma unroll 1
        for (u32 i = lane(); i < block_count; i += 32)
          ptx::store_remote(to, slots + i, memory.listed[i], mbarrier);
      }
    });
  }
  return count;
}

struct Found {
  Token token;
  Passes::State state;
};

// The token at a place in one bin's mass. Its caller's Block has had a barrier since its last use.
COLD Found find_in_bin(Passes passes, Measure measure, float per_logit, u32 bin, u64 place) {
  SearchMemory& memory = search_memory();
  Block block;
  Bracket bracket(passes.columns);
  const LogitBins bins = {measure.scale.best(), per_logit};
  u64 before = 0;
  u32 count;
  while ((count = list_tokens(passes, block, bins, bin, bracket)) > list_capacity()) {
    histogram<1>(passes, memory.bins.finer, [&](u32 bits, u32 column) {
      const u64 item = make_item(key_for(bits), column);
      return bracket.holds(item) ? Share{bracket.bin_of(item), measure(logit_of(bits))} : Share{};
    });
    const auto finer = [&](u32 i) { return memory.bins.finer[i]; };
    const Spot spot = running_sum(kMassBins, block, finer).find(place - before);
    bracket.narrow(spot.index);
    before += spot.before;
  }
  Sorter(memory.sorted, memory.counters, count)
      .sort<false>(key_of(bracket.end()), block, [&](u32 i) {
        return bracket.spread((kClustered ? memory.sorted : memory.listed)[i]);
      });
  const auto item = [&](u32 i) { return bracket.item_at(memory.sorted[i]); };
  const auto mass = [&](u32 i) { return measure(Codec::value(key_of(item(i)))); };
  const Spot spot = running_sum(count, block, mass).find(place - before);
  return {{item(spot.index), before + spot.before + mass(spot.index)}, passes.state};
}

// A bin of SearchMemory::masses, and a place within it.
struct BinPlace {
  u32 bin;
  u64 before, place;
};

// Follows a `histogram` of the measure over the LogitBins, into SearchMemory::masses. That may
// have left out any tokens at the end of the rank order. Every block finds the same.
class Search {
 public:
  DEVICE explicit Search(Block& block) : sums_(kDroppedBin, {}, block) {}

  DEVICE u64 total() const { return sums_.total(); }

  DEVICE BinPlace locate(u64 place) const {
    const Spot spot = sums_.find(place);
    return {spot.index, spot.before, place - spot.before};
  }

 private:
  struct MassOfBin {
    DEVICE u64 operator()(u32 bin) const { return search_memory().masses[bin]; }
  };

  const RunningSum<MassOfBin> sums_;
};

DEVICE Token token_at(BinPlace at, Passes& passes, LogitBins bins, Measure measure) {
  const Found found = find_in_bin(passes, measure, bins.per_logit, at.bin, at.place);
  passes.state = found.state;
  return {found.token.item, at.before + found.token.through};
}

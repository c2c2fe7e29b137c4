// Turns a query's candidates into a list of direct scores that is sure to hold its top k, or leaves
// that list to direct_scores.cu.
//
// A point that is no candidate ranks behind the threshold. So it cannot win if k candidates rank no
// worse than that even by their lower bounds. Nor can a candidate whose upper bound is below k such
// lower bounds. Each of the query's blocks finds this out for itself, and then scores its share.
#include "search/bound.cuh"
#include "search/direct.cuh"

// A lead's bin is its first bits. A single warp makes do with coarser bins.
constexpr u32 kLeadShift = kThreads == 32 ? 22 : 19, kLeadBins = 1 << (31 - kLeadShift);

struct Shared {
  union {
    u32 bins[kLeadBins];
    DirectTile::Memory tile;
  };
  u32 queue[2 * kTilePoints];  // vectors to score
};
static_assert(HEADER_BYTES + sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *shared_at<Shared>(HEADER_BYTES); }

class BoundList {
 public:
  DEVICE BoundList(const SearchParams& p, u32 query)
      : count(ptx::load(&p.notes_of(query)->candidates)),
        p_(p),
        query_(query),
        threshold_(bounded_threshold(p, query)) {}

  DEVICE float upper(u32 i) const { return ptx::load(p_.bounds.at<float>(query_) + i); }
  DEVICE u32 column(u32 i) const { return ptx::load(p_.candidates.at<u32>(query_) + i); }

  // How far a bound is ahead of the threshold. Rounding keeps their order.
  DEVICE float lead(float bound) const { return ptx::fused(threshold_.value, -1, bound); }

  // A lead that k lower bounds reach, or -inf if fewer reach the threshold.
  DEVICE float least_lead(Block& block) const {
    constexpr u32 kThreadBins = kLeadBins / kThreads;
    u32* bins = shared().bins;
    for (u32 i = ptx::thread(); i < kLeadBins; i += kThreads) bins[i] = 0;
    const Margin margin = p_.margin_of(query_);
    ptx::sync_block();
#pragma unroll 1
    for (u32 first = ptx::thread(); first < count; first += kAtOnce * kThreads) {
      u32 columns[kAtOnce];
      float leads[kAtOnce];
      const auto place = [&](u32 i) { return lesser(first + i * kThreads, count - 1); };
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) columns[i] = column(place(i)), leads[i] = upper(place(i));
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        leads[i] = lead(margin.lower(leads[i], ptx::load(p_.term(columns[i]))));
      }
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u32 bits = magnitude_bits(leads[i]);
        const bool reaches = bits ? ptx::at_least(leads[i], 0) : columns[i] <= threshold_.last_tie;
        if (reaches && first + i * kThreads < count) {
          ptx::shared_add(bins + (kLeadBins - 1 - (bits >> kLeadShift)), 1);
        }
      }
    }
    ptx::sync_block();
    u32 sums[kThreadBins], sum = 0, short_bins = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) sums[i] = sum += bins[ptx::thread() * kThreadBins + i];
    const u32 before = block.sum_threads(sum).before;
    for_each(sums, [&](u32 through) { short_bins += before + through < p_.k; });
    const u32 bin = block.total(short_bins);
    return bin == kLeadBins ? minus_infinity() : ptx::as_float((kLeadBins - 1 - bin) << kLeadShift);
  }

  // Whether every point that competes is among them.
  DEVICE bool are_all() const {
    return p_.threshold_of(query_).value == minus_infinity() && p_.nans != Nans::last;
  }

  const u32 count;

 private:
  static constexpr u32 kAtOnce = 4;

  const SearchParams& p_;
  const u32 query_;
  const Threshold threshold_;
};

// The whole block scores some vectors, and adds them to the query's list.
DEVICE void list_scores(const SearchParams& p, u32 query, const u32* columns, u32 count,
                        Block& block) {
  if (p.points.dimensions <= kWholeDimensions)
    p.points.prefetch(count, [&](u32 i) { return columns[i]; });
  DirectTile tile(p, shared().tile, query, ptx::cache_policy(false));
  tile.multiply(count, [&](u32 i) { return columns[i]; }, block);
  const float score = tile.score(0, 0);
  const bool wanted = ptx::thread() < count && (score == score || p.nans != Nans::skip);
  const u32 lanes = ptx::ballot(wanted);
  u32 slot = 0;
  if (lane() == 0 && lanes) {
    Counters& counters = p.notes_of(query)->counters;
    slot = ptx::global_add(&counters.passed, ptx::popcount(lanes));
    ptx::global_add(&counters.length, ptx::popcount(lanes));
  }
  slot = ptx::from_lane(slot, 0) + ptx::popcount(lanes & lanes_below());
  if (!wanted) return;
  ptx::store(p.scores.at<float>(query) + slot, score);
  ptx::store(p.listed.at<u32>(query) + slot, columns[ptx::thread()]);
}

BOUNDED_KERNEL(rescore, SearchParams, kThreads, RESIDENT) {
  ptx::check_shared_memory();
  await_inputs();
  const u32 query = ptx::block() % p.queries.count, split = ptx::block() / p.queries.count;
  const BoundList candidates(p, query);
  if (split && split * kThreads >= candidates.count) return;
  p.queries.prefetch(1, [&](u32) { return query; });
  Block block;
  const bool fits = candidates.count <= p.capacity;
  const float least = fits ? candidates.least_lead(block) : minus_infinity();
  if (least == minus_infinity() && !(fits && candidates.are_all())) {
    const Vec unanswered = {{0, p.columns, p.columns, p.columns}};
    if (ptx::thread() == 0) ptx::store(p.notes.at<Vec>(query), unanswered);
    return;
  }

  u32 queued = 0;
#pragma unroll 1
  for (u32 first = split * kThreads; first < candidates.count || queued;
       first += p.splits * kThreads) {
    const u32 i = first + ptx::thread();
    u32 column = 0;
    bool survives = false;
    if (i < candidates.count) {
      column = candidates.column(i);
      survives =
          ptx::not_below(candidates.lead(candidates.upper(i)), least) && p.allows(query, column);
    }
    const Sums sums = block.sum_threads(u32(survives));
    if (survives) shared().queue[queued + sums.before] = column;
    queued += sums.total;
    if (queued < kTilePoints && first < candidates.count) continue;
    const u32 taken = lesser(queued, kTilePoints);
    ptx::sync_block();
    list_scores(p, query, shared().queue + (queued -= taken), taken, block);
  }
}

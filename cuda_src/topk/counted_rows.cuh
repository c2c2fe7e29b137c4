// Rows that their scorer has counted: see common/bins.cuh.
//
// A block is small enough to start beside the scorer's, and does all that needs no scores before
// that has ended. The histogram then names the k-th's bin, and the rest is as in binned_rows.cuh.
// Any unusual row starts afresh from its scores.
#pragma once

#include "topk/counted_share.cuh"
#include "topk/ragged_rows.cuh"

static_assert(kWideBins == ScoreHistogram::kBins);

// A thread's neighbouring bins of a row's histogram.
class ThreadBins {
 public:
  // Starts the loads.
  DEVICE explicit ThreadBins(const Vec* address) {
#pragma unroll
    for (u32 i = 0; i < kPairs / 4; ++i) vectors_[i] = ptx::load_vector_once(address + i);
  }

  static DEVICE const Vec* address(const ScoreHistogram* histogram) {
    return reinterpret_cast<const Vec*>(histogram->pairs + kPairs * ptx::thread());
  }

  // The bin that holds rank `need`, from 1. Its size is huge unless the histogram counts `length`
  // numbers. The whole block calls it.
  DEVICE Bin find(u32 need, u32 length, Block& block) {
    vectors_[0].word[0] &= ptx::thread() ? ~0u : 0;  // NaN
    u32 through[kPairs], thread_sum = 0;
#pragma unroll
    for (u32 i = 0; i < kPairs; ++i)
      through[i] = thread_sum = ptx::add_both_halves(pair(i), thread_sum);
    const Sums sums = block.sum_threads(thread_sum);
    if (const u32 ahead = need - 1 - sums.before; ahead < thread_sum) {
      u32 number = 0, counts = pair(0), skipped = 0;
#pragma unroll
      for (u32 i = 1; i < kPairs; ++i) {
        if (through[i - 1] <= ahead) number = i, counts = pair(i), skipped = through[i - 1];
      }
      const u32 index = 2 * (ptx::thread() * kPairs + number), rank = ahead + 1 - skipped;
      const u32 low = counts & 0xffff;
      header().bin = rank <= low ? Bin{index, rank, low} : Bin{index + 1, rank - low, counts >> 16};
    }
    ptx::sync_block();
    const Bin bin = header().bin;
    return {bin.index, bin.rank, sums.total == length ? bin.size : ~0u};
  }

 private:
  static constexpr u32 kPairs = ScoreHistogram::kBins / 2 / kThreads;

  DEVICE u32 pair(u32 i) const { return vectors_[i / 4].word[i % 4]; }

  Vec vectors_[kPairs / 4];
};

template <class Epilogue, class AllParams>
COLD void select_afresh(SharedParams<AllParams> p, Row row, Cluster::State state) {
  select_by_length<Epilogue>(*p, row, state);
}

template <class Epilogue, class AllParams>
DEVICE void select_counted(const AllParams& p, const Row& row) {
  // This is more than usual, since these bins are not centred. On an H100, a step of 1 x 131,072
  // takes 16.4 microseconds, and 16.5 with 128.
  constexpr u32 kMostRanked = 256;
  const BlockGroup& group = row.group;
  Cluster cluster(p, group);
  const auto* histogram = p.histograms.template at<ScoreHistogram>(group.row);
  const Vec* counts = ptx::computed_once(ThreadBins::address(histogram));
  CountedShare held(p, row);
  const bool usual =
      ptx::computed_now(group.share(row.vectors) <= 8 * p.plan.binned && row.length > p.k);
  prepare_slots(p, group.row);
  if (group.is_shared()) cluster.await_open();
  await_inputs();

  Block block;
  Bin bin = {0, 0, ~0u};
  if (usual) {
    ThreadBins thread_bins(counts);
    held.start_loads();
    bin = thread_bins.find(p.k, row.length, block);
  }
  if (!Finalists::can_rank<kMostRanked>(bin)) {
    return select_afresh<Epilogue>(SharedParams(p), row, cluster.state());
  }

  // The histogram does not say how the winners fall to a group's blocks, so those tell each other.
  held.compare(bin.index);
  const Codes<CountedShare> codes(held, bin.index, block);
  if (group.is_shared()) cluster.announce(codes.ties());
  const auto earlier = [&] { return group.is_shared() ? cluster.announced_before() : 0; };
  Finalists finalists(bin, held.room(), group, cluster);
  finalists.rank<kMostRanked, /* kOnlyOwn */ true>(held, codes, earlier);
  if (group.is_shared()) cluster.announce(codes.ahead() + finalists.won_before(codes.ties()));
  const u32 count = codes.list_winners(finalists, shared_at<u32>(p.plan.winners_at));
  const Cut cut = {/* the key is not known */ kAbsent, 0, earlier()};
  Epilogue::finish(p, Winners<CountedShare>{p, row, held, cluster, cut, count, p.k}, block);
}

// Lane i has the length of row i, of the cluster's `rows`. Gives that row's blocks: one, and as
// many more for its length as the cluster can afford, or as gain anything.
DEVICE u32 deal_blocks(const Params& p, u32 length, u32 rows) {
  const float columns = length, total = 16.f * ptx::warp_sum(length / 16 + (lane() < rows));
  const float unit = ptx::divide(0.999f * columns, total),
              most = ptx::divide(columns, p.plan.ragged.solo_columns);
  const auto blocks = [&](float spare) {
    return lane() < rows ? 1 + ptx::saturated(lesser(spare * unit, most)) : 0;
  };
  float spare = p.plan.cluster.value - rows + 1;  // rounding down makes up for the one too many
#pragma unroll 1
  for (float step = rows / 2.f; step > 0.5f; step /= 2) {
    if (ptx::warp_sum(blocks(spare + step)) <= p.plan.cluster.value) spare += step;
  }
  return blocks(spare);
}

// The scorer has waited for the kernels before it, so all but its own outputs can be read at once.
template <class Epilogue, class AllParams>
DEVICE void counted_rows(const AllParams& p) {
  if (p.late_windows) ptx::pdl_wait();
  ptx::pdl_inherit_wait();
  BlockGroup group = BlockGroup::whole_cluster(p);
  Window window;
  if constexpr (kClustered) {
    const u32 first_row = group.row * p.plan.ragged.rows;
    const u32 rows = lesser(p.plan.ragged.rows, p.rows - first_row);
    const Window each = p.window(first_row + lesser(lane(), rows - 1), Cluster::open);
    const u32 blocks = deal_blocks(p, lane() < rows ? each.length() : 0, rows);
    const u32 through = rows > 1 ? inclusive_warp_sum(blocks) : ptx::from_lane(blocks, 0);
    const u32 row_number = ptx::popcount(ptx::ballot(through <= group.rank));
    if (row_number >= rows) return;
    const u32 size = ptx::from_lane(blocks, row_number),
              first = ptx::from_lane(through, row_number) - size;
    group = {first_row + row_number,
             group.rank - first,
             {size, divide_up(1u << 31, size)},
             size > 1,
             first};
    window = {0, ptx::from_lane(each.to, row_number)};
  } else {
    window = p.window(group.row, ptx::check_shared_memory);
    if (Outliers::include(p, window)) return;
  }
  select_counted<Epilogue>(p, Row(p, group, window));
}

// Dot products on Hopper's tensor cores, for 16-bit vectors of any dimension. They are either the
// scores, or between prepared points and queries, what bounds those. It lists the ones that pass a
// threshold, or stores all.
//
// One warp feeds slabs, 128 bytes of each of 256 points and 128 queries, through a ring in shared
// memory. Two warpgroups multiply 64 queries each, so that a thread's products belong to two.
#include "search/candidate_buffer.cuh"

constexpr Dtype kOperand = Dtype::POINTS;
constexpr u32 kWarpgroups = 2, kConsumers = 128 * kWarpgroups;
constexpr u32 kGroupQueries = 64;
constexpr u32 kStages = 4;  // 1024 queries on 1M x 128 take 0.78 ms on an H100, and as long with 2

using BlockShare = Share<kWarpgroups * kGroupQueries, kTilePoints>;

struct Shared {
  alignas(1024) Vec points[kStages][kTilePoints][8];
  alignas(1024) Vec queries[kStages][kWarpgroups][kGroupQueries][8];
  WarpMemory warps[kConsumers / 32];
  Ring<kStages> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
DEVICE u32 slabs_of(const SearchParams& p) { return divide_up(2 * p.points.dimensions, 128); }

DEVICE u32 busy_warpgroups(const SearchParams& p, const BlockShare& share) {
  return lesser(kWarpgroups, divide_up(p.queries.count - share.query, kGroupQueries));
}

DEVICE void produce(const SearchParams& p, const BlockShare& share) {
  const u32 slabs = slabs_of(p), busy = busy_warpgroups(p, share);
  // If each stage always gets the same slab, its queries can stay.
  const u32 with_queries = kStages % slabs == 0 ? kStages : ~0u;
  const bool once = p.queries.count <= kWarpgroups * kGroupQueries && p.step == 1;
  for (u32 tile = 0, turn = 0; tile < share.tiles; ++tile) {
    for (u32 slab = 0; slab < slabs; ++slab, ++turn) {
      const u32 stage = turn % kStages, groups = turn < with_queries ? busy : 0;
      u64* full = shared().ring.await_empty(turn);
      ptx::mbarrier_expect(full,
                           sizeof shared().points[0] + groups * sizeof shared().queries[0][0]);
      ptx::tma_load(shared().points[stage], &p.point_map, 128 * slab, share.point(tile), 0, full,
                    once);
      for (u32 group = 0; group < groups; ++group) {
        ptx::tma_load(shared().queries[stage][group], &p.query_map, 128 * slab,
                      share.query + group * kGroupQueries, 0, full, false);
      }
    }
  }
}

// A row of scores is padded, so it has room for a last pair.
DEVICE void store_scores(const SearchParams& p, const float (&dots)[128], const Query (&queries)[2],
                         u32 first_query, u32 column) {
#pragma unroll
  for (u32 run = 0; run < 2 * kRuns; ++run) {
    const Query& query = queries[run % 2];
    float* scores = p.scores.at<float>(first_query + query_of(run, lane()));
#pragma unroll
    for (u32 i = 0; i < kRun; i += 2) {
      const u32 point = column + point_of(run, i, lane());
      const Pair pair = {dots[product_of(run, i)], dots[product_of(run, i + 1)]};
      if (point < query.end) *reinterpret_cast<Pair*>(scores + point) = pair;
    }
  }
}

DEVICE void consume(const SearchParams& p, const BlockShare& share, u32 warpgroup) {
  const u32 warp_number = ptx::warp_min(warp()), slabs = slabs_of(p);
  const u32 first_query = share.query + 16 * warp_number;
  WarpMemory& memory = shared().warps[warp_number];
  if (lane() < 16) memory.queries[lane()] = Query(p, first_query + lane());
  ptx::sync_warp();
  Query queries[2] = {memory.queries[query_of(0, lane())], memory.queries[query_of(1, lane())]};
  const bool wanted = ptx::ballot(queries[0].end | queries[1].end);
  // Each warp's arrival stands for an idle warpgroup's too.
  const u32 arrivals = kWarpgroups / busy_warpgroups(p, share);
  CandidateBuffer candidates(p, memory, first_query);

  float dots[128] = {};
#pragma unroll 1
  for (u32 tile = 0, turn = 0; tile < share.tiles; ++tile) {
    const u32 column = p.first_point + share.point(tile);
    if (kBounded && wanted) {
      ptx::sync_warp();
#pragma unroll
      for (u32 i = 0; i < kTilePoints; i += 32) {
        const u32 point = lesser(column + i + lane(), p.first_point + p.points.count - 1);
        ptx::copy_float_async(memory.point_terms + i + lane(), p.term(point));
      }
    }
#pragma unroll 1
    for (u32 slab = 0; slab < slabs; ++slab, ++turn) {
      const u32 stage = turn % kStages;
      shared().ring.await_full(stage, turn / kStages & 1);
      ptx::multiply<kOperand>(dots, ptx::matrix(shared().queries[stage][warpgroup]),
                              ptx::matrix(shared().points[stage]), slab);
      ptx::await_products<1>();
      if (slab) shared().ring.release((turn - 1) % kStages, arrivals);
    }
    if (kThresholded) candidates.finish_listing();  // the warp would only be waiting
    ptx::await_products<0>(dots);
    shared().ring.release((turn - 1) % kStages, arrivals);
    if (!wanted) continue;

    if constexpr (kBounded) {
      ptx::await_copies(), ptx::sync_warp();
#pragma unroll
      for (u32 i = 0; i < 2 * kRuns * kRun; ++i) {
        const u32 run = i / kRun, at = product_of(run, i % kRun);
        const Margin margin = {queries[run % 2].reach};
        dots[at] = margin.upper(dots[at], memory.point_terms[point_of(run, i % kRun, lane())]);
      }
    }
    if constexpr (kThresholded) {
      for_each(queries, [&](Query& query) { query.threshold.reach(column); });
      const auto open = [&](u32 run) {
        return memory.queries[query_of(run, lane())].end ? 0x5555 << run : 0;
      };
      candidates.take(dots, hits_among(dots, queries) & (open(0) | open(1)), column);
    } else {
      store_scores(p, dots, queries, first_query, column);
    }
  }
  if (kThresholded) candidates.finish_listing(), candidates.list_all();
}

// Resets each query's counters. The launch that scores the sample does this.
DEVICE void start_counters(const SearchParams& p) {
  if (!p.notes || p.only_if) return;
  for (u32 query = ptx::block() * ptx::threads() + ptx::thread(); query < p.queries.count;
       query += ptx::blocks() * ptx::threads()) {
    ptx::store(p.notes.at<Vec>(query), Vec{{0, p.columns, p.columns, 0}});
  }
}

BOUNDED_KERNEL(sm90_filter, SearchParams, kConsumers + 128, 1) {
  if (ptx::thread() == 0) {
    ptx::check_shared_memory();
    ptx::prefetch_map(&p.point_map);
    ptx::prefetch_map(&p.query_map);
    shared().ring.open(1, kConsumers / 32);
  }
  ptx::sync_block();
  await_inputs();

  if (!kThresholded) start_counters(p);
  const BlockShare share(p);
  const u32 warpgroup = ptx::warp_min(ptx::thread() / 128);
  if (warpgroup == kWarpgroups) {
    ptx::give_registers<40>();
    if (ptx::thread() == kConsumers) produce(p, share);
  } else {
    ptx::take_registers<232>();
    if (share.tiles && warpgroup < busy_warpgroups(p, share)) consume(p, share, warpgroup);
  }
}

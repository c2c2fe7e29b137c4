// Vector search scores on Hopper's tensor cores, for 16-bit vectors of any dimension.
//
// One warp feeds slabs, 128 bytes of each of 256 keys and 128 queries, through a ring in shared
// memory. Two warpgroups multiply 64 queries each, so that a thread's products belong to two.
#include "search/candidate_buffer.cuh"
#include "score/splits.cuh"

constexpr u32 kWarpgroups = 2, kConsumers = 128 * kWarpgroups;
constexpr u32 kGroupQueries = 64, kStages = 4;

using BlockWork = Work<kWarpgroups * kGroupQueries, kTileKeys>;

struct Shared {
  alignas(1024) Vec keys[kStages][kTileKeys][8];
  alignas(1024) Vec queries[kStages][kWarpgroups][kGroupQueries][8];
  WarpMemory warps[kConsumers / 32];
  Ring<kStages> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
DEVICE u32 slabs_of(const ScoreParams& p) { return divide_up(p.dimensions * kOperandBytes, 128); }

DEVICE u32 busy_warpgroups(const ScoreParams& p, const BlockWork& work) {
  return lesser(kWarpgroups, divide_up(p.queries - work.query, kGroupQueries));
}

DEVICE void produce(const ScoreParams& p, const BlockWork& work) {
  const u32 slabs = slabs_of(p), busy = busy_warpgroups(p, work);
  // If each stage always gets the same slab, its queries can stay.
  const u32 with_queries = kStages % slabs == 0 ? kStages : ~0u;
  const bool once = p.queries <= kWarpgroups * kGroupQueries && p.step == 1;
  for (u32 tile = 0, turn = 0; tile < work.tiles; ++tile) {
    for (u32 slab = 0; slab < slabs; ++slab, ++turn) {
      const u32 stage = turn % kStages, groups = turn < with_queries ? busy : 0;
      u64* full = shared().ring.await_empty(turn);
      ptx::mbarrier_expect(full, sizeof shared().keys[0] + groups * sizeof shared().queries[0][0]);
      ptx::tma_load(shared().keys[stage], &p.key_map, 128 * slab, work.column(tile), 0, full, once);
      for (u32 group = 0; group < groups; ++group) {
        ptx::tma_load(shared().queries[stage][group], &p.query_map, 128 * slab,
                      work.query + group * kGroupQueries, 0, full, false);
      }
    }
  }
}

// A row of scores is padded, so it has room for a last pair.
DEVICE void store_scores(const ScoreParams& p, const float (&close)[128], const Query (&queries)[2],
                         u32 first_query, u32 column) {
#pragma unroll
  for (u32 run = 0; run < 2 * kRuns; ++run) {
    const Query& query = queries[run % 2];
    float* scores = p.scores.at<float>(0, first_query + query_of(run, lane()));
#pragma unroll
    for (u32 i = 0; i < kRun; i += 2) {
      const u32 key = column + key_of(run, i, lane());
      const Pair pair = {score_of(close[product_of(run, i)], query.term),
                         score_of(close[product_of(run, i + 1)], query.term)};
      if (key < query.end) *reinterpret_cast<Pair*>(scores + key) = pair;
    }
  }
}

DEVICE void consume(const ScoreParams& p, const BlockWork& work, u32 warpgroup) {
  const u32 own = ptx::warp_min(warp()), slabs = slabs_of(p);
  const u32 first_query = work.query + 16 * own;
  WarpMemory& memory = shared().warps[own];
  if (lane() < 16) memory.queries[lane()] = Query(p, first_query + lane());
  ptx::sync_warp();
  Query queries[2] = {memory.queries[query_of(0, lane())], memory.queries[query_of(1, lane())]};
  const bool wanted = ptx::ballot(queries[0].end | queries[1].end);
  // Each warp's arrival stands for an idle warpgroup's too.
  const u32 arrivals = kWarpgroups / busy_warpgroups(p, work);
  CandidateBuffer candidates(p, memory, first_query);

  float dots[128] = {};
#pragma unroll 1
  for (u32 tile = 0, turn = 0; tile < work.tiles; ++tile) {
    const u32 column = work.column(tile);
    if (kHasTerms && wanted) {
      ptx::sync_warp();
#pragma unroll
      for (u32 i = 0; i < kTileKeys; i += 32) {
        const u32 key = lesser(column + i + lane(), p.keys() - 1);
        ptx::copy_float_async(memory.key_terms + i + lane(), p.key_terms.at<float>(0, key));
      }
    }
#pragma unroll 1
    for (u32 slab = 0; slab < slabs; ++slab, ++turn) {
      const u32 stage = turn % kStages;
      shared().ring.await_full(stage, turn / kStages & 1);
      ptx::multiply<kOperand>(dots, shared().queries[stage][warpgroup], shared().keys[stage], slab);
      ptx::await_products<1>();
      if (slab) shared().ring.release((turn - 1) % kStages, arrivals);
    }
    if (kThresholded) candidates.finish_listing();  // the warp would only be waiting
    ptx::await_products<0>(dots);
    shared().ring.release((turn - 1) % kStages, arrivals);
    if (!wanted) continue;

    if (kHasTerms) ptx::await_copies(), ptx::sync_warp();
#pragma unroll
    for (u32 i = 0; i < 2 * kRuns * kRun; ++i) {
      const u32 at = product_of(i / kRun, i % kRun);
      dots[at] = closeness(dots[at], memory.key_terms[key_of(i / kRun, i % kRun, lane())]);
    }
    if constexpr (kThresholded) {
      for_each(queries, [&](Query& query) { query.threshold.reach(column); });
      candidates.take(dots, hits_among(dots, queries), column);
    } else {
      store_scores(p, dots, queries, first_query, column);
    }
  }
  if (kThresholded) candidates.finish_listing(), candidates.list_all();
}

BOUNDED_KERNEL(sm90_filter, ScoreParams, kConsumers + 128, 1) {
  if (ptx::thread() == 0) {
    ptx::check_shared_memory();
    ptx::prefetch_map(&p.key_map);
    ptx::prefetch_map(&p.query_map);
    shared().ring.open(1, kConsumers / 32);
  }
  ptx::sync_block();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  note_windows(p);
  const BlockWork work(p);
  const u32 warpgroup = ptx::warp_min(ptx::thread() / 128);
  if (warpgroup == kWarpgroups) {
    ptx::give_registers<40>();
    if (ptx::thread() == kConsumers) produce(p, work);
  } else {
    ptx::take_registers<232>();
    if (work.tiles && warpgroup < busy_warpgroups(p, work)) consume(p, work, warpgroup);
  }
}

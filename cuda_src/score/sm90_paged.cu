// Indexer scores of a paged cache on Hopper.
//
// Each warpgroup has a producer warp of its own, which copies runs of neighbouring keys, a page or
// a candidate block at a time, into a ring in shared memory. Those copies start while the heads are
// still being loaded, and go on from one sequence to the next.
#include "score/sm90_products.cuh"
#include "score/unit_heads.cuh"

constexpr u32 kWarpgroups = WARPGROUPS, kConsumers = 128 * kWarpgroups,
              kThreads = kConsumers + 32 * kWarpgroups;
constexpr u32 kTileShift = 6, kTileKeys = 1 << kTileShift, kStride = kWarpgroups * kTileKeys;
constexpr u32 kStages = STAGES, kMostRuns = 16;
static_assert(kTileKeys == 4 * kWarpKeys);

struct alignas(128) Stage {
  u8 keys[kTileKeys * KEY_BYTES];
  u8 scales[kTileKeys * greater(kScales, 4u)];
  Place runs[kMostRuns];  // of the first key of each
};

struct Shared {
  Stage stages[kWarpgroups][kStages];
  Ring<kStages> rings[kWarpgroups];
  Schedule<kThreads, kTileKeys> schedule;
};
static_assert(sizeof(Shared) <= FIXED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

// A lane has one run, so the warp looks up several tiles at once.
DEVICE void produce(const ScoreParams& p, u32 group) {
  const u32 runs_shift = kTileShift - p.run_shift, span = kStride * 32 >> runs_shift;
  const u32 run = lane() & ((1 << runs_shift) - 1), key = run << p.run_shift;
  const u32 ahead = (lane() >> runs_shift) * kStride;
  const u32 key_bytes = p.dimensions * kOperandBytes, scale_bytes = p.scale.strides[1];
  const u64 policy = ptx::cache_policy(p.reads_keys_once());
  u32 turn = 0;
  shared().schedule.each_item(p, [&](const Item& item) {
    const Locator locate(p, item.sequence, item.query, item.live(p));
    u32 first = item.first + group * kTileKeys;
    Place next = locate(first + ahead + key);
#pragma unroll 1
    for (; first < item.stop; first += span) {
      const Place place = next;
      if (first + span < item.stop) next = locate(first + span + ahead + key);
      const u8* keys = p.k.at<u8>(place.page, place.key(p));
      const u8* scales = p.scale.at<u8>(place.page, place.key(p));
#pragma unroll 1
      for (u32 at = 0; at < lesser(span, item.stop - first); at += kStride, ++turn) {
        Stage& stage = shared().stages[group][turn % kStages];
        u64* full = shared().rings[group].await_empty(turn);
        if (at == ahead) stage.runs[run] = place;
        const bool copies = at == ahead && place.exists(p);
        const u32 count = ptx::popcount(ptx::ballot(copies)) << p.run_shift;
        ptx::sync_warp();
        if (lane() == 0) ptx::mbarrier_expect(full, count * (key_bytes + scale_bytes));
        if (!copies) continue;
        ptx::copy_bulk(stage.keys + key * key_bytes, keys, key_bytes << p.run_shift, full, policy);
        if (!p.scale) continue;
        ptx::copy_bulk(stage.scales + key * scale_bytes, scales, scale_bytes << p.run_shift, full,
                       policy);
      }
    }
  });
}

DEVICE void consume(const ScoreParams& p, u32 group) {
  u32 turn = 0;
  shared().schedule.each_item(p, [&](const Item& item) {
    const UnitHeads<WarpgroupProducts> heads(p, item);
    heads.load<kConsumers / 32>([] { ptx::sync_warps(0, kConsumers); });
    const u32 first_key = warp() % 4 * kWarpKeys, key = first_key + own_key();
#pragma unroll 1
    for (u32 first = item.first + group * kTileKeys; first < item.stop; first += kStride, ++turn) {
      const Stage& stage = shared().stages[group][turn % kStages];
      shared().rings[group].await_full(turn % kStages, turn / kStages % 2);
      RawKeys raw;
      raw.read(p, stage.keys, stage.scales, first_key);
      Place place = stage.runs[key >> p.run_shift];
      place.column |= key & ((1 << p.run_shift) - 1);
      Fragments keys;
      raw.to_fragments(keys);
      ptx::publish_shared();  // or the next copy could overtake this thread's loads
      shared().rings[group].release(turn % kStages);
      heads.score(keys, first + key, place, raw.scale());
    }
  });
}

BOUNDED_KERNEL(sm90_paged, ScoreParams, kThreads, RESIDENT) {
  ptx::check_shared_memory();
  if (warp() >= kConsumers / 32 && lane() == 0) shared().rings[warp() - kConsumers / 32].open(1, 4);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  shared().schedule.make(p);
  if (const u32 own = ptx::warp_min(warp()); own >= kConsumers / 32) {
    produce(p, own - kConsumers / 32);
  } else {
    consume(p, own / 4);
  }
  note_windows(p);
}

// Indexer scores on tensor cores, for keys that lie anywhere, with any strides.
//
// Each warp gathers its own keys from global memory into registers, multiplies them by all of a
// unit's heads, and meanwhile has its next keys on their way.
#pragma once

#include "score/unit_heads.cuh"

constexpr u32 kWarps = 4, kThreads = 32 * kWarps, kTileKeys = kWarps * kWarpKeys;

using BlockSchedule = Schedule<kThreads, kTileKeys>;
static_assert(sizeof(BlockSchedule) <= FIXED_BYTES);

template <class Products>
DEVICE void gather_item(const ScoreParams& p, const Item& item) {
  const Locator locate(p, item.sequence, item.query, item.live(p));
  const u64 policy = ptx::cache_policy(p.reads_keys_once());
  const u32 offset = warp() * kWarpKeys + lane_key();
  Place loading = {}, next = locate(item.first + offset);
  const UnitHeads<Products> heads(p, item);
  heads.template load<kWarps>([] { ptx::sync_block(); });
  RawKeys raw;
  // A turn starts the loads of one tile, and scores the tile before. With a first load of its own
  // ahead of the loop, the compiler would wait for each vector of that in turn.
#pragma unroll 1
  for (u32 first = item.first; first <= item.stop; first += kTileKeys) {
    Fragments keys;
    raw.to_fragments(keys);
    const float scale = raw.scale();
    const Place place = loading;
    if (first < item.stop) {
      raw.load(p, loading = next, policy);
      next = locate(first + kTileKeys + offset);
    }
    if (first != item.first)
      heads.score(keys, first - kTileKeys + offset, place, scale, [] {}, [](auto...) {});
  }
}

template <class Products>
DEVICE void gather(const ScoreParams& p) {
  if (is_idle(p.needed)) return;
  BlockSchedule& schedule = *reinterpret_cast<BlockSchedule*>(ptx::shared_memory());
  ptx::check_shared_memory();
  await_inputs();
  schedule.make(p);
  schedule.each_item(p, [&](const Item& item) { gather_item<Products>(p, item); });
  note_windows(p);
}

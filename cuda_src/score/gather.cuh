// Indexer scores on tensor cores, for keys that lie anywhere: in pages, or in candidate blocks.
//
// A unit's heads wait in shared memory. Each warp gathers its own keys into registers, multiplies
// them by all of those heads, and meanwhile has its next keys on their way.
//
// `Products` is one generation's tensor cores:
//   kHeads                          how many it takes at once
//   publish()                       makes this thread's stores of heads visible to them
//   multiply(dots, keys, heads)     dots[tile][4 * j + 2 * h + e] is the product of the tile's key
//                                   lane / 4 + 8 * h and head 8 * j + 2 * (lane % 4) + e
#pragma once

#include "score/gathered_keys.cuh"
#include "score/schedule.cuh"

constexpr u32 kWarps = 4, kThreads = 32 * kWarps, kTileKeys = kWarps * kWarpKeys;
constexpr u32 kMaxQueries = 32;  // in a unit

struct alignas(16) QueryRow {
  Window window;
  float* scores;
};

// Behind it lie a unit's HeadTiles, and then their weights.
struct alignas(128) Shared {
  Schedule<kThreads, kTileKeys, /* kStartTiles */ 0> schedule;
  QueryRow rows[kMaxQueries];
};
static_assert(sizeof(Shared) <= FIXED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

template <class Products>
class Gatherer {
 public:
  DEVICE Gatherer(const ScoreParams& p, const Item& item)
      : p_(p),
        item_(item),
        queries_(lesser(p.unit_queries, p.queries - item.query)),
        padded_(divide_up(p.heads, Products::kHeads) * Products::kHeads) {}

  DEVICE void run() const {
    const Window live = p_.candidates ? window_of(p_, item_.sequence, item_.query) : item_.span;
    const Locator locate(p_, item_.sequence, item_.query, live);
    // Keys that one unit reads would only push the scores out of L2.
    const u64 policy = ptx::cache_policy(p_.queries <= p_.unit_queries);
    u32 slot = item_.first + warp() * kWarpKeys + own_key();
    Place place = locate(slot), next;
    RawKeys raw;
    load_queries([&] {
      raw.load(p_, place, policy);
      next = locate(slot + kTileKeys);
    });
#pragma unroll 1
    for (u32 first = item_.first; first < item_.stop; first += kTileKeys, slot += kTileKeys) {
      Vec keys[kTiles][kSteps];
      raw.to_fragments(keys);
      const float scale = raw.scale();
      const Place own = place;
      if (first + kTileKeys < item_.stop) {
        raw.load(p_, place = next, policy);
        next = locate(slot + 2 * kTileKeys);
      }
#pragma unroll 1
      for (u32 i = 0; i < queries_; ++i) {
        const float sum = weighted_sum(keys, i);
        const QueryRow row = shared().rows[i];
        if (lane() % 4 >= kRows) continue;
        put_score(p_, item_.sequence, item_.query + i, row.window, row.scores, slot, own.column,
                  own.exists(p_) ? sum * scale : minus_infinity());
      }
    }
  }

 private:
  DEVICE HeadTile* heads() const { return reinterpret_cast<HeadTile*>(&shared() + 1); }
  DEVICE float* weights() const {
    return reinterpret_cast<float*>(heads() + queries_ * padded_ / 8);
  }

  // Calls `meanwhile` once its first loads are on their way.
  template <class F>
  DEVICE void load_queries(F meanwhile) const {
    constexpr u32 kAtOnce = 2;
    const u32 tiles = queries_ * padded_ / 8;
    RawHeads raw[kAtOnce];
    const auto each = [&](u32 first, auto f) {
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (const u32 tile = first + i * kWarps + warp(); tile < tiles) f(raw[i], tile);
      }
    };
    u32 query = item_.query, head = 8 * warp();
    const auto load = [&](RawHeads& own, u32) {
#pragma unroll 1
      for (; head >= padded_; head -= padded_) ++query;
      own.load(p_, item_.sequence, query, head, padded_);
      head += 8 * kWarps;
    };
    each(0, load);
    meanwhile();
    ptx::sync_block();  // the last item is done with them
    if (const u32 own = item_.query + ptx::thread(); ptx::thread() < queries_) {
      const Window window = window_of(p_, item_.sequence, own);
      shared().rows[ptx::thread()] = {window, scores_of(p_, item_.sequence, own, window)};
    }
#pragma unroll 1
    for (u32 first = 0; first < tiles;) {
      each(first, [&](RawHeads& own, u32 tile) { own.store(heads()[tile], weights() + 8 * tile); });
      each(first += kAtOnce * kWarps, load);
    }
    Products::publish();
    ptx::sync_block();
  }

  // Over one query's heads, for this lane's own key.
  DEVICE float weighted_sum(const Vec (&keys)[kTiles][kSteps], u32 query) const {
    float sums[kTiles][2] = {};
#pragma unroll Products::kUnrolled
    for (u32 head = query * padded_; head < (query + 1) * padded_; head += Products::kHeads) {
      float dots[kTiles][Products::kHeads / 2];
      Products::multiply(dots, keys, heads() + head / 8);
#pragma unroll
      for (u32 j = 0; j < Products::kHeads / 8; ++j) {
        const Pair pair = reinterpret_cast<const Pair*>(weights() + head)[4 * j + lane() % 4];
#pragma unroll
        for (u32 i = 0; i < 4 * kTiles; ++i) {
          sums[i / 4][i / 2 % 2] +=
              (i % 2 ? pair.second : pair.first) * ptx::relu(dots[i / 4][4 * j + i % 4]);
        }
      }
    }
    const float first = add_across(sums[0][0], sums[0][1], 1);
    if constexpr (kTiles == 1) return first + ptx::across_lanes(first, 2);
    return add_across(first, add_across(sums[kTiles - 1][0], sums[kTiles - 1][1], 1), 2);
  }

  const ScoreParams& p_;
  const Item& item_;
  const u32 queries_, padded_;
};

// Asks L2 for the start of each block table, so that it comes while the lengths do.
DEVICE void prefetch_tables(const ScoreParams& p) {
  if (!p.table || p.table_rows || p.candidates || lane() != 0) return;
  const u32 number = warp() * ptx::blocks() + ptx::block(), entry = number / p.sequences * 32;
  if (entry < p.columns >> p.page_shift) {
    ptx::prefetch_line(p.table.at<u8>(number % p.sequences, entry));
  }
}

template <class Products>
DEVICE void gather(const ScoreParams& p) {
  ptx::check_shared_memory();
#ifndef LAB_NO_TABLES
  prefetch_tables(p);
#endif
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  shared().schedule.make(p);
  shared().schedule.each_item(p, [&](const Item& item) { Gatherer<Products>(p, item).run(); });
  note_windows(p);
}

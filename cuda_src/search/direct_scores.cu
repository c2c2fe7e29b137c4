// Lists the direct scores that pass a threshold, or without one, stores all.
#include "search/direct.cuh"

constexpr u32 kFlip = kMetric == Metric::l2 ? 0x80000000 : 0;  // makes the greater score the better

struct Shared {
  DirectTile::Memory tile;
  Threshold thresholds[kQueries];
  u32 queries[kQueries];  // ~0 if not wanted. From here, their addresses stay out of registers.
};
static_assert(HEADER_BYTES + sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *shared_at<Shared>(HEADER_BYTES); }

// What a mask forbids is the worst in a sample, and else NaN, to be skipped. Or each score is
// `listed` with its vector, and those with -1.
DEVICE void store_scores(const SearchParams& p, const DirectTile& tile, u32 i, u32 query,
                         u32 first) {
  float* scores = p.scores.at<float>(query);
#pragma unroll
  for (u32 j = 0; j < tile.kThreadPoints; ++j) {
    if (first + tile.point(j) < p.points.count)
      ptx::store(scores + first + tile.point(j), tile.score(i, j));
  }
  if (!p.mask) return;
  const float absent = p.step > 1 ? flipped(minus_infinity(), kFlip) : ptx::as_float(0x7fffffff);
#pragma unroll 1
  for (u32 j = 0; j < tile.kThreadPoints && first + tile.point(j) < p.points.count; ++j) {
    const u32 point = first + tile.point(j);
    const bool allowed = p.allows(query, p.column(point));
    if (!allowed) ptx::store(scores + point, p.listed ? 0 : absent);
    if (p.listed) ptx::store(p.listed.at<u32>(query) + point, allowed ? point : ~0u);
  }
}

DEVICE void list_scores(const SearchParams& p, const DirectTile& tile, u32 i, u32 query,
                        u32 first) {
  Threshold threshold = shared().thresholds[tile.query(i)];
  threshold.reach(first);
  float scores[DirectTile::kThreadPoints];
  u32 hits = 0;
#pragma unroll
  for (u32 j = 0; j < tile.kThreadPoints; ++j) {
    hits |= threshold.passes(flipped(scores[j] = tile.score(i, j), kFlip)) << j;
  }
#pragma unroll 1
  for (; hits; hits ^= 1 << ptx::highest_bit(hits)) {
    const u32 j = ptx::highest_bit(hits), point = first + tile.point(j);
    float score = scores[0];
#pragma unroll
    for (u32 other = 1; other < tile.kThreadPoints; ++other)
      score = j == other ? scores[other] : score;
    if (point >= p.points.count || (score != score && p.nans != Nans::first)) continue;
    if (!p.allows(query, point)) continue;
    const u32 slot = ptx::global_add(&p.notes_of(query)->counters.passed, 1);
    if (slot >= p.capacity) continue;
    ptx::store(p.scores.at<float>(query) + slot, score);
    ptx::store(p.listed.at<u32>(query) + slot, point);
  }
}

BOUNDED_KERNEL(direct_scores, SearchParams, kThreads, RESIDENT) {
  ptx::check_shared_memory();
  await_inputs();
  const Share<kQueries, kTilePoints> share(p);
  if (!share.tiles) return;
  if (const u32 i = ptx::thread(); i < kQueries) {
    const bool wanted = p.is_wanted(share.query + i);
    shared().queries[i] = wanted ? share.query + i : ~0u;
    if (wanted && p.threshold) {
      shared().thresholds[i] = p.threshold_of(share.query + i);
      shared().thresholds[i].value = flipped(shared().thresholds[i].value, kFlip);
    }
  }
  ptx::sync_block();
  DirectTile tile(p, shared().tile, share.query, ptx::cache_policy(p.queries.count <= kQueries));
  Block block;
#pragma unroll 1
  for (u32 number = 0; number < share.tiles; ++number) {
    const u32 first = share.point(number);
    tile.multiply(p.points.count - first, [&](u32 i) { return first + i; }, block);
#pragma unroll
    for (u32 i = 0; i < tile.kThreadQueries; ++i) {
      const u32 query = shared().queries[tile.query(i)];
      if (query == ~0u) continue;
      if (p.threshold) {
        list_scores(p, tile, i, query, first);
      } else {
        store_scores(p, tile, i, query, first);
      }
    }
  }
}

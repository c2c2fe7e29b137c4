// Stores every direct score. Where a mask forbids one, it is NaN if those are skipped. Otherwise
// each score is `listed` with its vector, or with -1.
#include "search/direct.cuh"

static_assert(HEADER_BYTES + sizeof(DirectTile::Memory) <= SHARED_BYTES);

BOUNDED_KERNEL(direct_scores, SearchParams, kThreads, RESIDENT) {
  ptx::check_shared_memory();
  ptx::pdl_wait();
  const Share<kQueries, kTileKeys> share(p);
  DirectTile tile(p, *shared_at<DirectTile::Memory>(HEADER_BYTES), share.query,
                  ptx::cache_policy(p.queries.count <= kQueries));
  Block block;
#pragma unroll 1
  for (u32 number = 0; number < share.tiles; ++number) {
    const u32 first = share.key(number), count = p.keys.count - first;
    tile.multiply(count, [&](u32 i) { return first + i; }, block);
#pragma unroll
    for (u32 i = 0; i < tile.kOwnQueries; ++i) {
      const u32 query = share.query + tile.query(i);
      if (query >= p.queries.count) break;
#pragma unroll
      for (u32 j = 0; j < tile.kOwnKeys; ++j) {
        if (tile.key(j) >= count) break;
        const u32 column = first + tile.key(j);
        const bool allowed = p.allows(query, column);
        const float absent = p.listed ? 0 : ptx::as_float(0x7fffffff);
        ptx::store(p.scores.at<float>(query) + column, allowed ? tile.score(i, j) : absent);
        if (p.listed) ptx::store(p.listed.at<u32>(query) + column, allowed ? column : ~0u);
      }
    }
  }
}

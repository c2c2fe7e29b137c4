// A grid in which every group of queries has the same number of blocks, which split its columns.
#pragma once

#include "score/scoring.cuh"

// A block's kQueries queries, and its part of the tiles that any of their windows touches.
// Whole warps construct it.
template <u32 kQueries, u32 kTileKeys>
struct Work {
  u32 sequence, query, first_tile, tiles;

  DEVICE explicit Work(const ScoreParams& p) {
    const u32 each = divide_up(p.queries, kQueries), unit = ptx::block() % (p.sequences * each);
    const u32 split = ptx::block() / (p.sequences * each);
    sequence = unit / each;
    query = unit % each * kQueries;
    u32 from = ~0u, to = 0;
#pragma unroll
    for (u32 i = 0; i < kQueries; i += 32) {
      const Window window = p.candidates ? Window{0, p.slots}
                                         : window_of(p, sequence, query + (i + lane()) % kQueries);
      if (window.length()) from = lesser(from, window.from), to = greater(to, window.to);
    }
    const u32 stop = divide_up(ptx::warp_max(to), kTileKeys);
    const u32 start = lesser(ptx::warp_min(from) / kTileKeys, stop);
    const u32 share = divide_up(stop - start, p.splits);
    first_tile = lesser(start + split * share, stop);
    tiles = lesser(share, stop - first_tile);
  }

  DEVICE u32 column(u32 tile) const { return (first_tile + tile) * kTileKeys; }
};

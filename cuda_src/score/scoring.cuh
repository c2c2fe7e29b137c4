// What the scoring kernels share, both the indexer's and the vector search's.
//
// Queries come in sequences, and a sequence's queries share their keys. Contiguous keys are one
// sequence and one page; a paged cache has a block table, and kPageKeys keys to a page.
//
// A kernel stores its scores densely, or lists those that pass a threshold. Both compute the same
// bits.
#pragma once

#include "common/array.cuh"
#include "common/warp.cuh"

constexpr u32 kPageKeys = 64;
constexpr Dtype kOperand = Dtype::OPERAND;
constexpr u32 kOperandBytes = kOperand == Dtype::float8_e4m3fn ? 1
                              : kOperand == Dtype::float32     ? 4
                                                               : 2;
constexpr bool kThresholded = THRESHOLDED;

struct alignas(64) ScoreParams {
  u8 key_map[128];        // a CUtensorMap of k's bytes, for the tensor-core kernels
  u8 query_map[128];      // and one of q's
  Strided<4> q;           // [sequence, query, head, dimension]; a vector search has one head
  Strided<3> k;           // [page, key, dimension]
  Strided<3> weights;     // [sequence, query, head]
  Strided<2> scale;       // [page, key]
  Strided<2> begin, end;  // [sequence, query]
  Strided<2> table;       // [sequence, column / kPageKeys]
  Strided<2> query_terms, key_terms;  // [1, query] and [1, key]: see norms.cu
  Strided<2> scores;     // [sequence, query, column], or behind a threshold [sequence, query, slot]
  Strided<2> counters;   // [sequence, query], Counters; a dense kernel starts them
  Strided<2> listed;     // [sequence, query, slot]: the column of each listed score
  Strided<2> threshold;  // [sequence, query]: the sampled score that others must reach
  Strided<2> threshold_place;  // [sequence, query]: its column in the sample
  u32 sequences, queries, heads, dimensions, pages;
  u32 columns;      // as the windows count them
  u32 step;         // k and scale hold every step-th of those, and so do the scores
  u32 splits;       // blocks that share the columns of the same queries
  u32 masks;        // write the worst score outside the windows; otherwise nothing is written there
  u32 flip;         // the sign bit if the smallest scores are the best, else 0
  u32 capacity;     // slots in a list
  u32 sample_step;  // the sample's step

  DEVICE u32 keys() const { return divide_up(columns, step); }
};

DEVICE float operand_at(const u8* address) {
  if constexpr (kOperand == Dtype::float32) {
    return ptx::load(reinterpret_cast<const float*>(address));
  } else if constexpr (kOperand != Dtype::float8_e4m3fn) {
    return ptx::widen<kOperand>(ptx::load(reinterpret_cast<const u16*>(address)));
  } else {
    const u32 bits = ptx::load(address), magnitude = bits & 0x7f;
    const float value = magnitude == 0x7f ? ptx::as_float(0x7fffffff)
                        : magnitude < 8   ? float(magnitude) / 512
                                          : ptx::as_float((magnitude + (120 << 3)) << 20);
    return bits & 0x80 ? -value : value;
  }
}

template <bool kPeek = false>
DEVICE Window full_window(const ScoreParams& p, u32 sequence, u32 query) {
  if (query >= p.queries) return {0, 0};
  return Window::clamped(p.begin.integer<kPeek>(0, sequence, query),
                         p.end.integer<kPeek>(p.columns, sequence, query), p.columns);
}

// A query's window, among the keys that this launch scores.
template <bool kPeek = false>
DEVICE Window window_of(const ScoreParams& p, u32 sequence, u32 query) {
  const Window window = full_window<kPeek>(p, sequence, query);
  if (p.step == 1) return window;
  return {divide_up(window.from, p.step), divide_up(window.to, p.step)};
}

// A block's kQueries queries, and its part of the tiles that any of their windows touches.
// Whole warps construct it. kPeek: see ptx::peek.
template <u32 kQueries, u32 kTileKeys, bool kPeek = false>
struct Work {
  u32 sequence, query, split, first_tile, tiles;

  DEVICE explicit Work(const ScoreParams& p) {
    const u32 each = divide_up(p.queries, kQueries), unit = ptx::block() % (p.sequences * each);
    split = ptx::block() / (p.sequences * each);
    sequence = unit / each;
    query = unit % each * kQueries;
    u32 from = ~0u, to = 0;
#pragma unroll
    for (u32 i = 0; i < kQueries; i += 32) {
      const Window window = window_of<kPeek>(p, sequence, query + (i + lane()) % kQueries);
      if (window.length()) from = lesser(from, window.from), to = greater(to, window.to);
    }
    const u32 stop = divide_up(ptx::warp_max(to), kTileKeys);
    const u32 start = lesser(ptx::warp_min(from) / kTileKeys, stop);
    const u32 share = divide_up(stop - start, p.splits);
    first_tile = lesser(start + split * share, stop);
    tiles = lesser(share, stop - first_tile);
  }

  DEVICE u32 column(u32 tile) const { return (first_tile + tile) * kTileKeys; }

  // What a dense kernel writes besides scores. The block's first `threads` threads call it.
  DEVICE void finish(const ScoreParams& p, u32 threads) const {
    if (kThresholded || !p.masks) return;
    const u32 count = lesser(kQueries, p.queries - query);
    if (p.counters && split == 0 && ptx::thread() < count) {
      const Window window = full_window(p, sequence, query + ptx::thread());
      ptx::store(p.counters.at<Vec>(sequence, query + ptx::thread()),
                 Vec{{0, window.length(), window.to, 0}});
    }
    if (!p.begin && !p.end) return;
    for (u32 i = 0; i < count; ++i) {
      const Window window = window_of(p, sequence, query + i);
      u32* scores = p.scores.at<u32>(sequence, query + i);
      for (u64 at = split * threads + ptx::thread(); at < p.keys() - window.length();
           at += p.splits * threads) {
        ptx::store(scores + (at < window.from ? at : at + window.length()), 0xff800000 ^ p.flip);
      }
    }
  }
};

// The page that holds a column's key. It may be any number: check it with `exists`.
DEVICE u32 page_of(const ScoreParams& p, u32 sequence, u32 column) {
  return p.table ? ptx::load(p.table.at<u32>(sequence, column / kPageKeys)) : 0;
}

DEVICE u32 key_in_page(const ScoreParams& p, u32 column) {
  return p.table ? column % kPageKeys : column;
}
DEVICE bool exists(const ScoreParams& p, u32 page) { return page < p.pages; }

DEVICE float minus_infinity() { return ptx::as_float(0xff800000); }

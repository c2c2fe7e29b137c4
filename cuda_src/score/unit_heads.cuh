// A unit's heads in shared memory, and the scores of a warp's keys against them.
//
// `Products` is one generation's tensor cores:
//   kHeads, kUnrolled             how many heads it takes at once, and how often in a row
//   publish()                     makes this thread's stores of heads visible to them
//   multiply(dots, keys, heads)   dots[tile][4 * j + 2 * h + e] is the product of the tile's key
//                                 lane / 4 + 8 * h and head 8 * j + 2 * (lane % 4) + e
#pragma once

#include "score/fragments.cuh"
#include "score/schedule.cuh"

constexpr u32 kMaxQueries = 32;  // in a unit

struct alignas(16) QueryRow {
  Window window;
  float* scores;
};

// They lie behind the kernel's own FIXED_BYTES: the rows, the HeadTiles, and then their weights.
template <class Products>
class UnitHeads {
 public:
  DEVICE UnitHeads(const ScoreParams& p, const Item& item)
      : p_(p),
        item_(item),
        queries_(lesser(p.unit_queries, p.queries - item.query)),
        padded_(divide_up(p.heads, Products::kHeads) * Products::kHeads) {}

  // The block's first kWarps warps call it, and `sync` is their barrier.
  template <u32 kWarps, class Barrier>
  DEVICE void load(Barrier sync) const {
    const u32 count = queries_ * padded_ / 8;
    u32 query = item_.query, head = 8 * warp();
    const auto load_next = [&] {
#pragma unroll 1
      for (; head >= padded_; head -= padded_) ++query;
      const RawHeads raw(p_, item_.sequence, query, head, padded_);
      head += 8 * kWarps;
      return raw;
    };
    const auto store = [&](const RawHeads& raw, u32 at) {
      raw.store(tiles()[at], weights() + 8 * at);
    };
    sync();  // the last item is done with them
#pragma unroll 1
    for (u32 at = warp(); at < count; at += 2 * kWarps) {
      const RawHeads first = load_next();
      if (at + kWarps < count) store(load_next(), at + kWarps);
      store(first, at);
    }
    if (warp() == kWarps - 1 && lane() < queries_) {
      const Window window = window_of(p_, item_.sequence, item_.query + lane());
      rows()[lane()] = {window, scores_of(p_, item_.sequence, item_.query + lane(), window)};
    }
    Products::publish();
    sync();
  }

  // The rest is about this lane's own key.
  DEVICE void score(const Fragments& keys, u32 slot, Place place, float scale) const {
#pragma unroll 1
    for (u32 i = 0; i < queries_; ++i) {
      const float sum = weighted_sum(keys, i);
      const QueryRow row = rows()[i];
      if (lane() % 4 >= kRows) continue;
      put_score(p_, item_.sequence, item_.query + i, row.window, row.scores, slot, place.column,
                place.exists(p_) ? sum * scale : minus_infinity());
    }
  }

 private:
  static DEVICE QueryRow* rows() {
    return reinterpret_cast<QueryRow*>(ptx::shared_memory() + FIXED_BYTES);
  }
  static DEVICE HeadTile* tiles() { return reinterpret_cast<HeadTile*>(rows() + kMaxQueries); }
  DEVICE float* weights() const {
    return reinterpret_cast<float*>(tiles() + queries_ * padded_ / 8);
  }

  DEVICE float weighted_sum(const Fragments& keys, u32 query) const {
    float sums[kTiles][2] = {};
#pragma unroll Products::kUnrolled
    for (u32 head = query * padded_; head < (query + 1) * padded_; head += Products::kHeads) {
      float dots[kTiles][Products::kHeads / 2];
      Products::multiply(dots, keys, tiles() + head / 8);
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

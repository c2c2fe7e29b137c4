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

// Has L2 fetch one head and its weight, for each query of an item. The head must be contiguous.
DEVICE void prefetch_head(const ScoreParams& p, const Item& item, u32 head) {
#pragma unroll 1
  for (u32 query = item.query; query < item.query + item.queries(p); ++query) {
#pragma unroll
    for (u32 at = 0; at < KEY_BYTES; at += 128) {
      if (at > 0 && at >= p.dimensions * kOperandBytes) break;
      ptx::prefetch_line(p.q.at<u8>(item.sequence, query, head) + at);
    }
    if (p.weights) ptx::prefetch_line(p.weights.at<u8>(item.sequence, query, head));
    if (kBlockScaled && p.q_scale) ptx::prefetch_line(p.q_scale.at<u8>(item.sequence, query, head));
  }
}

// They lie behind the kernel's own FIXED_BYTES: the rows, the HeadTiles, and then their weights.
template <class Products>
class UnitHeads {
 public:
  DEVICE UnitHeads(const ScoreParams& p, const Item& item)
      : p_(p),
        item_(item),
        queries_(kPaged ? uniform(item.queries(p)) : item.queries(p)),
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

  // The rest is about this lane's own key. It calls multiplied() once it is done with the keys, and
  // also(query, its row, score) for each score.
  template <class Keys, class Multiplied, class Also>
  DEVICE void score(const Keys& keys, u32 slot, Place place, float scale, Multiplied multiplied,
                    Also also) const {
    u32 i = 0, head = 0;
    float earlier = 0;
#pragma unroll 1
    do {
      const bool last = i + 1 == queries_;
      float sums[kTiles][2] = {};
      const u32 stop = head + padded_;
#pragma unroll Products::kUnrolled
      do {
        float dots[kTiles][Products::kHeads / 2];
        Products::multiply(dots, keys, tiles(), head);
        if (last && head + Products::kHeads == stop) multiplied();
        weigh(dots, head, head + Products::kHeads == stop, sums);
      } while ((head += Products::kHeads) != stop);

      // Four lanes have parts of the sums of four keys, or of two keys for two queries.
      const float later = add_across(sums[kTiles - 1][0], sums[kTiles - 1][1], 1);
      if (kTiles == 2) earlier = add_across(sums[0][0], sums[0][1], 1);
      if (kTiles == 1 && i % 2 == 0) {
        earlier = later;
        if (!last) continue;
      }
      const float sum = add_across(earlier, later, 2);
      const u32 query = kTiles == 2 ? i : i / 2 * 2 + lane() / 2 % 2;
      const QueryRow row = rows()[query];
      if (query > i) continue;
      const float score = place.exists(p_) ? sum * scale : minus_infinity();
      put_score(p_, item_.sequence, item_.query + query, row.window, row.scores, slot, place.column,
                score);
      also(query, row, score);
    } while (++i != queries_);
  }

 private:
  static DEVICE QueryRow* rows() {
    return reinterpret_cast<QueryRow*>(ptx::shared_memory() + FIXED_BYTES);
  }
  static DEVICE HeadTile* tiles() { return reinterpret_cast<HeadTile*>(rows() + kMaxQueries); }
  DEVICE float* weights() const {
    return reinterpret_cast<float*>(tiles() + queries_ * padded_ / 8);
  }

  DEVICE void weigh(const float (&dots)[kTiles][Products::kHeads / 2], u32 head, bool last,
                    float (&sums)[kTiles][2]) const {
#pragma unroll
    for (u32 j = 0; j < Products::kHeads / 8; ++j) {
      // A chain of 4 or 12 heads ends before the last four of its lane's columns.
      if (kWgmma && j == Products::kHeads / 8 - 2 && last && Chains(p_.padded_heads).heads % 8)
        break;
      const Pair pair = reinterpret_cast<const Pair*>(weights() + head)[4 * j + lane() % 4];
#pragma unroll
      for (u32 i = 0; i < 4 * kTiles; ++i) {
        sums[i / 4][i / 2 % 2] +=
            (i % 2 ? pair.second : pair.first) * ptx::relu(dots[i / 4][4 * j + i % 4]);
      }
    }
  }

  const ScoreParams& p_;
  const Item& item_;
  const u32 queries_, padded_;
};

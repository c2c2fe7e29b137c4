// Rows of any length, read once: guess a threshold, keep the vectors that pass it, select there.
#pragma once

#include "topk/candidates.cuh"
#include "topk/compact.cuh"
#include "topk/estimate.cuh"
#include "topk/winners.cuh"

// Kept behind the header, which spares the streaming loop a dozen registers.
struct Saved {
  Row row;
  Row next;  // for the block that will take this one's place
};
static_assert(sizeof(Header) + sizeof(Saved) <= HEADER_BYTES);

DEVICE Saved& saved() { return *shared_at<Saved>(sizeof(Header)); }

DEVICE bool has_next(const Params& p, const Row& row) {
  return row.group.row + p.plan.wave < p.rows;
}

// Notes the row, its edges and its successor, and prefetches. A barrier must follow.
DEVICE void save(const Params& p, const Row& row) {
  if (ptx::thread() == 0) saved().row = row;
  if (!kExtended && ptx::thread() < 2 && (row.lead | row.length % kPerVector)) {
    header().edges[ptx::thread()] = row.canonical_vector(p, ptx::thread() * (row.vectors - 1));
  }
  if (ptx::thread() + 32 < ptx::threads()) return;
  if (row.group.row < p.plan.wave) row.prefetch(p.plan.lookahead);
  if (lane() == 0 && has_next(p, row)) {
    BlockGroup group = row.group;
    group.row += p.plan.wave;
    saved().next = Row(p, group, p.window(group.row));
  }
}

// A block reads its share in tiles, each warp taking 32 * kVectors consecutive vectors.
DEVICE u32 place_in_tile() { return warp() * 32 * kVectors + lane(); }

DEVICE bool are_whole(const Row& row, u32 place) {
  return place >= row.whole_first && place + 32 * (kVectors - 1) < row.whole_last;
}

DEVICE void load_tile(const Row& row, u32 from, Vec (&raw)[kVectors]) {
  const u32 place = from + place_in_tile();
  const Vec* address = row.base + place;
#pragma unroll
  for (u32 i = 0; i < kVectors; ++i) {
    if (row.is_whole(place + 32 * i)) raw[i] = ptx::load_vector_once(address + 32 * i);
  }
}

// Collects the vectors with a key below `bound`, from the tile at `from`, whose loads are in
// `raw`. Returns the first tile that did not fit, or a place past the share's end.
DEVICE u32 stream(const Params& p, u32 from, Vec (&raw)[kVectors], u32 bound, u32 tied,
                  CandidateVectors& candidates, Block& block) {
  const Codec codec(p.largest);
  const u32 tile = ptx::threads() * kVectors;
#pragma unroll 1
  for (;; from += tile) {
    const Row row = saved().row;
    if (from >= row.last) break;
    const u32 place = from + place_in_tile();
    Vec scores[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) scores[i] = codec.canonical(raw[i]);
    load_tile(row, from + tile, raw);
    const Filter filter(bound);
    u32 marks[kVectors];  // as words, since the branch would put flags into registers anyway
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) marks[i] = filter.mark(scores[i]);
    if (!are_whole(row, place)) {
#pragma unroll
      for (u32 i = 0; i < kVectors; ++i) {
        const u32 vector = place + 32 * i;
        if (row.is_whole(vector)) continue;
        marks[i] = filter.failure();
        if (vector >= row.last) continue;
        scores[i] = kExtended ? row.canonical_vector(p, vector) : header().edges[vector != 0];
        marks[i] ^= best_key(each_word(scores[i], Codec::to_keys)) < bound;
      }
    }
    bool hit[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) hit[i] = marks[i] != filter.failure();
    if (!candidates.append(scores, hit, place, block)) break;
    // With k vectors at least as good as the threshold in hand, a later tie with it has lost.
    if (candidates.size() >= row.k) bound = lesser(bound, tied);
  }
  ptx::sync_block();
  return from;
}

template <class Epilogue, class AllParams>
DEVICE void select_streaming(const AllParams& p, const Row& opened, Cluster::State state = {}) {
  const Sample sample(p, opened);
  Vec raw[kVectors] = {};
  load_tile(opened, opened.first, raw);
  prepare_slots(p, opened.group.row);
  save(p, opened);
  ptx::sync_block();
  const Row& row = saved().row;

  Block block;
  Cluster cluster(p, row.group, state);
  cluster.pad_slots();
  CandidateVectors candidates(p, row);
  u16* winners = shared_at<u16>(p.plan.winners_at);
  u32 sampled_bound = sample.bound(p, row);  // the same in the whole group
  u32 bound = sampled_bound;                 // this block's own, never laxer
  u32 from = row.first;
  bool looked_ahead = false;
  while (true) {
    from = stream(p, from, raw, bound, sampled_bound - 1, candidates, block);
    const bool done = from >= row.last;
    // Blocks that start together also select together, which would leave the memory idle.
    if (done && ptx::thread() + 32 >= ptx::threads() && has_next(p, row)) {
      saved().next.prefetch(p.plan.lookahead);
    }
    candidates.finish();
    // Without the guess, six rows of a million bfloat16 take 10.3 microseconds, not 9.0.
    const u32 near = done ? sampled_bound : bound;
    const u32 guess = near == kAbsent ? 0 : greater(near, kGuessSpan) - kGuessSpan;
    const RadixSelect select = {row.need(), sampled_bound, guess,
                                0,          finds_nan(p),  done && row.group.is_shared()};
    const Cut cut = radix_select(candidates, select, cluster);
    if (cut.state == Cut::missed) {
      // Too strict: fewer than k elements passed. Start again with no threshold, which cannot miss.
      sampled_bound = bound = kAbsent;
      from = row.first;
      looked_ahead = false;
      candidates.clear();
    } else if (done) {
      return finish_row<Epilogue>(p, row, candidates, cut, cluster, block);
    } else {
      // Too lax: the buffer is full. Keep the best k so far, which a later column has to beat.
      // They fill at most k vectors, and the plan leaves room for a whole tile beside those.
      const u32 count = compact(candidates, cut, winners, block);
      const bool rising = winners[count / 2] / kPerVector > candidates.size() / 8 * 5;
      candidates.keep(winners, count, block);
      bound = lesser(bound, cut.key);
      // If the best are mostly the latest, every few tiles would fill the buffer again.
      if (rising && !looked_ahead) {
        looked_ahead = true;
        bound = lesser(bound, certain_bound(p, row, from));
      }
    }
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) raw[i] = Vec{};  // frees the registers until here
    load_tile(row, from, raw);
  }
}

template <class Epilogue, class AllParams>
DEVICE void long_rows(const AllParams& p) {
  start_block();
  Row row = cluster_row(p);
  if (needs_selection<Epilogue>(p, row)) select_streaming<Epilogue>(p, row);
}

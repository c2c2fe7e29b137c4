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

DEVICE bool has_next(const Params& p) { return Cluster::row() + p.plan.wave < p.rows; }

DEVICE void save(const Params& p, const Row& row) {
  if (ptx::thread() == 0) saved().row = row;
  if (ptx::thread() == ptx::threads() - 32 && has_next(p)) {
    const u32 next = Cluster::row() + p.plan.wave;
    saved().next = Row(p, next, p.window(next));
  }
}

// A block reads its share in tiles, each warp taking 32 * kVectors consecutive vectors.
DEVICE u32 place_in_tile() { return warp() * 32 * kVectors + lane(); }

DEVICE void load_tile(const Row row, u32 from, Vec (&raw)[kVectors]) {
  row.each_whole(from + place_in_tile(), 32,
                 [&](u32 i, const Vec* address) { raw[i] = ptx::load_vector_once(address); });
}

// Collects the vectors with a key below `bound`, from the tile at `from`, whose loads are in
// `raw`. Returns the first tile that did not fit, or a place past the share's end.
DEVICE u32 stream(const Params& p, u32 from, Vec (&raw)[kVectors], u32 bound, u32 tied,
                  Candidates& candidates, Block& block) {
  const Codec codec(p.largest);
  const u32 tile = ptx::threads() * kVectors;
#pragma unroll 1
  for (;; from += tile) {
    const Row row = saved().row;
    if (from >= row.last) break;
    const u32 place = from + place_in_tile();
    Vec drafts[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) drafts[i] = codec.draft(raw[i]);
    load_tile(row, from + tile, raw);
    row.complete(drafts, place, 32);
    const Filter filter(bound);
    bool hit[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) hit[i] = filter.passes(drafts[i]);
    if (!candidates.append(drafts, hit, place, block)) break;
    // With k vectors at least as good as the threshold in hand, a later tie with it has lost.
    if (candidates.count() >= row.k) bound = lesser(bound, tied);
  }
  ptx::sync_block();
  return from;
}

template <class Epilogue, class AllParams>
DEVICE void long_rows(const AllParams& p) {
  Row opened = open_row(p, [&](const Row& guess) { Sample::prefetch(p, guess); });
  if (opened.length == 0) return Epilogue::empty(p);
  opened.k = Epilogue::k(p, Cluster::row());
  const Codec codec(p.largest);
  Sample sample(p, opened);
  Vec raw[kVectors] = {};
  load_tile(opened, opened.first, raw);
  save(p, opened);
  prepare_row(p, opened, codec);
  const Row& row = saved().row;

  Block block;
  Cluster cluster(p);
  Candidates candidates(p, row);
  u16* winners = shared_at<u16>(p.plan.winners_at);
  u32 sampled_bound = sample.bound(p, row, codec);  // the same in the whole cluster
  u32 bound = sampled_bound;                        // this block's own, never laxer
  u32 from = row.first;
  bool looked_ahead = false;
  while (true) {
    from = stream(p, from, raw, bound, sampled_bound - 1, candidates, block);
    const bool done = from >= row.last;
    // Blocks that start together also select together, which would leave the memory idle.
    if (done && has_next(p) && warp() == ptx::threads() / 32 - 1)
      saved().next.prefetch(p.plan.lookahead);
    const u32 near = done ? sampled_bound : bound;
    const u32 guess = near == kAbsent ? 0 : greater(near, kGuessSpan) - kGuessSpan;
    const Cut cut = radix_select(
        candidates, {row.need(), sampled_bound, guess, 0, finds_nan(p), done}, cluster, block);
    if (cut.state == Cut::missed) {
      // Too strict: fewer than k elements passed. Start again with no threshold, which cannot miss.
      sampled_bound = bound = kAbsent;
      from = row.first;
      looked_ahead = false;
      candidates.clear();
    } else {
      if (done && found_nan(p, cut)) return Epilogue::nan(p);
      const u32 count = compact(candidates, cut, winners, block);
      if (done) {
        return Epilogue::finish(p, Winners<Candidates>{p, row, candidates, cluster, cut, count},
                                block);
      }
      // Too lax: the buffer is full. Keep the best k so far, which a later column has to beat.
      // They fill at most k vectors, and the plan leaves room for a whole tile beside those.
      const bool rising = winners[count / 2] / kPerVector > candidates.count() / 8 * 5;
      candidates.keep(winners, count, block);
      bound = lesser(bound, cut.key);
      // If the best are mostly the latest, every few tiles would fill the buffer again.
      if (rising && !looked_ahead) {
        looked_ahead = true;
        bound = lesser(bound, certain_bound(p, row, from));
      }
    }
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i)
      raw[i] = Vec{};  // frees the registers during the radix select
    load_tile(row, from, raw);
  }
}

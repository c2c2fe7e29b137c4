// Rows of any length, read once: guess a threshold, keep the vectors that pass it, select there.
#include "candidates.cuh"
#include "output.cuh"
#include "threshold.cuh"

// A block reads its share in tiles, each warp taking 32 * kVectors consecutive vectors.
DEVICE u32 place_in_tile() { return warp() * 32 * kVectors + lane(); }

DEVICE void load_tile(const Row row, u32 from, Vec (&raw)[kVectors]) {
  row.each_whole(from + place_in_tile(), 32, [&](u32 i, const Vec* address) { raw[i] = ptx::load_vector_once(address); });
}

// Collects the vectors with a key below `bound`, from the tile at `from`, whose loads are in
// `raw`. Returns the first tile that did not fit, or a place past the share's end.
DEVICE u32 stream(const Params& p, u32 from, Vec (&raw)[kVectors], u32 bound, u32 tied, Candidates& candidates, Block& block) {
  const Codec codec(p.largest);
  const u32 tile = ptx::threads() * kVectors;
#pragma unroll 1
  for (;; from += tile) {
    const Row row = saved_row();
    if (from >= row.last) break;
    const u32 place = from + place_in_tile();
    Vec keys[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) keys[i] = codec.keys(raw[i]);
    load_tile(row, from + tile, raw);
    row.complete(keys, place, 32);
    bool hit[kVectors];
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) hit[i] = best_key(keys[i]) < bound;
    if (!candidates.append(keys, hit, place, block)) break;
    // With k vectors at least as good as the threshold in hand, a later tie with it has lost.
    if (candidates.count() >= p.k) bound = lesser(bound, tied);
  }
  ptx::sync_block();
  return from;
}

KERNEL(long_rows) {
  const Row opened = open_row(p, [&](const Row& guess) { Sample::prefetch(p, guess); });
  const Codec codec(p.largest);
  Sample sample(p, opened);
  Vec raw[kVectors] = {};
  load_tile(opened, opened.first, raw);
  prepare_row(p, opened, codec);
  const Row& row = saved_row();
  const Output output(p, row);
  if (row.length == 0) return output.fill_from(0);

  Block block;
  Cluster cluster(p);
  Candidates candidates(p, row);
  u16* picked = shared_at<u16>(p.picked_at);
  u32 guess = sample.bound(p, row, codec, cluster);  // the same in the whole cluster
  u32 bound = guess;                                 // this block's own, never laxer
  u32 from = row.first;
  while (true) {
    from = stream(p, from, raw, bound, guess - 1, candidates, block);
    const bool done = from >= row.last;
    const Cut cut = find_cut(candidates, {output.need(), guess, 0, output.finds_nan(), done}, cluster);
    if (cut.state == Cut::missed) {
      // Too strict: fewer than k elements passed. Start again with no threshold, which cannot miss.
      guess = bound = kAbsent;
      from = row.first;
      candidates.clear();
    } else {
      if (done && output.found_nan(cut)) return output.report_nan();
      const u32 count = pick(candidates, cut, picked, block);
      if (done) return output.write(candidates, cut, count, block, cluster);
      // Too lax: the buffer is full. Keep the best k so far, which a later column has to beat.
      // They fill at most k vectors, and the plan leaves room for a whole tile beside those.
      candidates.keep(picked, count, block);
      bound = lesser(bound, cut.key);
    }
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) raw[i] = Vec{};  // frees the registers during the search
    load_tile(row, from, raw);
  }
}

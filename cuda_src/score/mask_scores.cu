// Overwrites the scores of the keys that the mask forbids, once a scorer has stored them. A row has
// `splits` blocks.
#include "score/scoring.cuh"

struct MaskParams : ScoreParams {
  float absent;     // what such a key scores
  u32 aborts;       // on another key's NaN, which the selection would take for a forbidden key's
  u32 block_shift;  // of the selection's elements, for `listed`
  i64 first_row;
};

KERNEL(mask_scores, MaskParams) {
  await_inputs();
  const u32 row = ptx::block() / p.splits, sequence = row / p.queries, query = row % p.queries;
  const Window window = window_of(p, sequence, query);
  float* scores = scores_of(p, sequence, query, window);
  const u32 first = window.from + ptx::block() % p.splits * ptx::threads() + ptx::thread();
  const u32 step = p.splits * ptx::threads();
  struct Key {
    bool allowed;
    float score;
  };
  each_loaded<8>(
      first, window.to, step,
      [&](u32 column) {
        return Key{p.allows(sequence, column), p.aborts ? ptx::load(scores + column) : 0};
      },
      [&](u32 column, Key key) {
        if (!key.allowed) return ptx::store(scores + column, p.absent);
        if (key.score != key.score) ptx::abort_for_nan(p.first_row + row);
      });

  // An element of the selection is listed by its own number, unless all of its keys are forbidden.
#pragma unroll 1
  for (u32 column = first; p.listed && column < window.to; column += step) {
    const u32 place = column - window.from, size = 1 << p.block_shift;
    if (place % size) continue;
    bool any = false;
#pragma unroll 1
    for (u32 at = column; at < lesser(column + size, window.to); ++at)
      any |= p.allows(sequence, at);
    const u32 number = p.block_shift ? place >> p.block_shift : column;
    ptx::store(p.listed.at<u32>(sequence, query) + number, any ? number : ~0u);
  }
}

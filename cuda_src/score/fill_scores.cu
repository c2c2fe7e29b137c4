// Writes -inf wherever the scorer after it may write nothing: outside the windows, or with
// candidate blocks, everywhere. A row has `splits` blocks.
#include "score/scoring.cuh"

KERNEL(fill_scores, ScoreParams) {
  await_inputs();
  const u32 row = ptx::block() / p.splits, sequence = row / p.queries, query = row % p.queries;
  const Window spared = p.candidates ? Window{0, 0} : window_of(p, sequence, query);
  float* scores = p.scores.at<float>(sequence, query);
#pragma unroll 4
  for (u32 at = ptx::block() % p.splits * ptx::threads() + ptx::thread();
       at < p.columns - spared.length(); at += p.splits * ptx::threads()) {
    ptx::store(scores + (at < spared.from ? at : at + spared.length()), minus_infinity());
  }
}

// Finds out which passes of `indexer_topk` have queries, so that the others can be idle cheaply.
//
// One block reads all windows but those below `shortest`, which the first pass takes. It writes two
// flags to `needed`: whether any has at most `longest_narrow` keys, and whether any has more.
#include "score/scoring.cuh"

struct SurveyParams : ScoreParams {
  u32 longest_narrow;
};

KERNEL(survey_windows, SurveyParams) {
  u32* flags = reinterpret_cast<u32*>(p.needed);
  await_inputs();
  if (ptx::thread() < 2) ptx::store(flags + ptx::thread(), 0u);
  bool any_narrow = false, any_wide = false;
#pragma unroll 4
  for (u32 row = ptx::thread(); row < p.sequences * p.queries; row += ptx::threads()) {
    const u32 length = full_window(p, row / p.queries, row % p.queries).length();
    any_narrow |= length > 0 && length <= p.longest_narrow;
    any_wide |= length > p.longest_narrow;
  }
  ptx::sync_block();
  if (any_narrow) ptx::store(flags, 1u);
  if (any_wide) ptx::store(flags + 1, 1u);
}

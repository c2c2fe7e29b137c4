// The second launch of `logprobs`: a row's mass and a token's rank, in one pass.
#include "sample/running_sum.cuh"

// A sorted selection has filled the `values`, and at least one a row, with NaN first. The `indices`
// are its first k, which is the caller's n.
struct LogprobParams : Params {
  Setting temperature, token;
  Strided<1> logprob, rank;  // [rows], float32 and int32
  Strided<1> top_logprobs;   // [rows, k]
};

KERNEL(logprobs, LogprobParams) {
  Passes::open();
  Cluster::open();
  ptx::check_shared_memory();
  await_inputs();
  Passes passes(p);
  Block block;
  const u32 row = passes.group.row;
  const Bits* top = p.values.at<Bits>(row);
  const float best = logit_of(ptx::load(top)), given = p.temperature.of(row).real;
  const u64 token = p.token.of(row).integer;
  const float temperature = given > 0 ? given : 1;
  const bool exists = token < p.columns && is_possible(best);
  const u32 token_bits = exists ? ptx::load(p.input_row<Bits>(row) + token) : 0;
  const u64 token_item = make_item(key_for(token_bits), token);

  const Scale scale(best, temperature, p.columns);
  u64 mass = 0;
  u32 ahead = 0;
  passes.each_token([&](u32 bits, u32 column) {
    mass += scale(logit_of(bits));
    ahead += make_item(key_for(bits), column) < token_item;
  });
  mass = block.sum_threads(mass).total, ahead = block.total(ahead);
  Passes::await_open();
  const Vec notes = passes.trade({{u32(mass), u32(mass >> 32), ahead}}, 0);
  if (!passes.group.leads() || 32 * warp() > p.k) return;
  mass = wide_warp_sum(u64(notes.word[1]) << 32 | notes.word[0]);
  ahead = ptx::warp_sum(notes.word[2]);

  const double log_sum = ptx::logarithm(double(mass) / scale.of_best());
  const auto logprob = [&](bool valid, u32 bits) {
    const double logit = logit_of(bits), below = logit == best ? 0 : logit - best;
    return valid ? float(tempered<double>(below, temperature) - log_sum) : ptx::as_float(~0u);
  };
  for (u32 i = ptx::thread(); i < p.k; i += ptx::threads()) {
    ptx::store(p.top_logprobs.at<float>(row) + i, logprob(is_possible(best), ptx::load(top + i)));
    if (!is_possible(best)) ptx::store(p.indices.at<i32>(row) + i, -1);
  }
  if (ptx::thread() > 0) return;
  ptx::store(p.logprob.at<float>(row), logprob(exists, token_bits));
  ptx::store(p.rank.at<i32>(row), i32(exists ? ahead + 1 : 0));
}

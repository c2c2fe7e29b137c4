// The second launch of `filter_logits`: writes each token by what draw.cu found its row to keep.
#include "sample/settings.cuh"
#include "sample/weights.cuh"

constexpr u32 kColumnsEach = 8;  // to a thread

struct FilterParams {
  Strided<1> logits, out;  // [rows, columns]. They may be the same float32.
  Strided<1> kept;         // [rows]
  u32 columns, splits;     // `splits` blocks share a row
  u32 probs;
};

KERNEL(filter, FilterParams) {
  await_inputs();
  const u32 row = ptx::block() / p.splits;
  const u32 first = ptx::block() % p.splits * kColumnsEach * ptx::threads() + ptx::thread();
  const auto each = [&](auto f) {
#pragma unroll
    for (u32 i = 0, column = first; i < kColumnsEach; ++i, column += ptx::threads()) {
      if (column < p.columns) f(i, column);
    }
  };
  u32 bits[kColumnsEach] = {};
  each([&](u32 i, u32 column) { bits[i] = ptx::load(p.logits.at<Bits>(row) + column); });
  const Kept kept = Kept::load(p.kept.at<Kept>(row));
  const Scale scale(kept.best, kept.temperature, p.columns);
  const float mass = kept.mass, infinity = ptx::as_float(0x7f800000);
  const float dropped = !is_possible(kept.best) ? kept.best : p.probs ? 0 : -infinity;
  const bool divides = kept.temperature > 0 && kept.temperature != 1;
  each([&](u32 i, u32 column) {
    const float logit = logit_of(bits[i]);
    float result = dropped;
    if (is_possible(kept.best) && make_item(key_for(bits[i]), column) <= kept.last) {
      const u64 weight = p.probs || kept.least ? scale(logit) : 0;
      if (weight >= kept.least) {
        result = p.probs ? weight / mass : divides ? tempered(logit, kept.temperature) : logit;
      }
    }
    ptx::store(p.out.at<float>(row) + column, result);
  });
}

// Rows that fit in the registers of a block, or of a cluster: load once, select, write.
#include "output.cuh"

// Each thread holds kVectors consecutive vectors. A handle is a place in the block's share.
class Registers {
 public:
  DEVICE Registers(const Params& p, const Row& row, Codec codec) : row_(row), codec_(codec) {
    const u32 from = row.first + ptx::thread() * kVectors;
    busy_ = from < row.last;
    Vec raw[kVectors] = {};
#ifdef X_TRANSPOSE
    Vec* stage = shared_at<Vec>(p.candidates_at) + warp() * 32 * kVectors;
    const u32 warp_from = row.first + warp() * 32 * kVectors;
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      const u32 at = 32 * i + lane();
      if (row.is_whole(warp_from + at)) ptx::copy_vector_async(stage + (at ^ (at / 8 % kVectors)), row.base + warp_from + lane() + 32 * i);
    }
    prepare_row(p, row, codec);
    ptx::await_copies();
    ptx::sync_warp();
#pragma unroll
    for (u32 i = 0; i < kVectors; ++i) {
      const u32 at = kVectors * lane() + i;
      raw[i] = stage[at ^ (at / 8 % kVectors)];
    }
#else
    row.load<false>(raw, from, 1);
    prepare_row(p, row, codec);
#endif
    row.to_keys(keys_, raw, from, 1, codec);
  }

  template <class F>
  DEVICE void each_word(F f) const {
    if (!busy_) return;
#pragma unroll
    for (u32 i = 0; i < 4 * kVectors; ++i) f(keys_[i / 4].word[i % 4]);
  }

  template <class F>
  DEVICE void each_group(F f) const {
    constexpr u32 kGroup = lesser(kVectors, 16 / kPerVector);
    static_assert(kVectors % kGroup == 0);
#pragma unroll
    for (u32 first = 0; first < kVectors; first += kGroup) {
      Vec group[kGroup];
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i) group[i] = keys_[first + i];
      f(group, (ptx::thread() * kVectors + first) * kPerVector);
    }
  }

  DEVICE u32 column(u32 handle) const { return row_.origin + row_.first * kPerVector + handle; }

  // Registers cannot be indexed, and the row is still in cache.
  DEVICE u32 key(u32 handle) const { return codec_.keys(ptx::load(row_.data + column(handle))) & kAbsent; }

 private:
  const Row& row_;
  Codec codec_;
  Vec keys_[kVectors];
  bool busy_;
};

KERNEL(short_rows) {
  const Row row = open_row(p);
  const Registers held(p, row, Codec(p.largest));
  const Output output(p, row);
  if (row.length == 0) return output.fill_from(0);

  Block block;
  Cluster cluster(p);
  const Cut cut = find_cut(held, {output.need(), kAbsent, 0, output.finds_nan(), true}, cluster);
  if (output.found_nan(cut)) return output.report_nan();
  const u32 count = pick(held, cut, shared_at<u16>(p.picked_at), block);
  output.write(held, cut, count, block, cluster);
}

// The term that a metric needs of each vector: for l2 its squared length, and for cosine one
// over its length, or 0 if it has none. Eight lanes take a vector.
#include "score/metric.cuh"

constexpr u32 kLanes = 8, kPerVector = sizeof(Vec) / kOperandBytes;

struct NormParams {
  Strided<3> vectors;  // [1, count, dimensions]
  Strided<2> terms;    // [1, count]
  u32 count, dimensions;
};

KERNEL(norms, NormParams) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const u32 key = ptx::block() * (ptx::threads() / kLanes) + ptx::thread() / kLanes;
  const u32 dimensions = key < p.count ? p.dimensions : 0;
  float sum = 0;
#pragma unroll 4
  for (u32 first = lane() % kLanes * kPerVector; first < dimensions; first += kLanes * kPerVector) {
    const u8* address = p.vectors.at<u8>(0, key, first);
    const auto add = [&](float x) { sum += x * x; };
    if (first + kPerVector <= dimensions && p.vectors.strides[2] == kOperandBytes &&
        reinterpret_cast<u64>(address) % sizeof(Vec) == 0) {
      const Vec vector = ptx::load_vector_once(reinterpret_cast<const Vec*>(address));
      for_each(vector.word, [&](u32 word) {
        add(ptx::widen<kOperand>(word));
        if (kOperandBytes == 2) add(ptx::widen<kOperand>(word >> 16));
      });
    } else {
      for (u32 d = first; d < lesser(first + kPerVector, dimensions); ++d) {
        add(operand_at(p.vectors.at<u8>(0, key, d)));
      }
    }
  }
#pragma unroll
  for (u32 distance = 1; distance < kLanes; distance *= 2) sum += ptx::across_lanes(sum, distance);
  // A length that overflows gives NaN, as it would in any score.
  if (kMetric == Metric::cosine && sum != 0) sum = 1 / ptx::square_root(sum) + (sum - sum);
  if (key < p.count && lane() % kLanes == 0) ptx::store(p.terms.at<float>(0, key), sum);
}

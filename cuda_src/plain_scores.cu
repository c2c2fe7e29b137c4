// Indexer scores without tensor cores: any GPU, head count, dimension and strides.
// A block takes one query, and each of its threads one key at a time.
#include "scoring.cuh"

constexpr u32 kHeads = 16, kDimensions = 128;  // of the query, in shared memory at once

DEVICE float element(const u8* address) {
  if constexpr (kOperandBytes == 2) {
    return ptx::as_float(u32(ptx::load(reinterpret_cast<const u16*>(address))) << 16);
  }
  const u32 bits = ptx::load(address), magnitude = bits & 0x7f;
  const float value = magnitude == 0x7f ? ptx::as_float(0x7fffffff)
                      : magnitude < 8   ? float(magnitude) / 512
                                        : ptx::as_float((magnitude + (120 << 3)) << 20);
  return bits & 0x80 ? -value : value;
}

// The sum over the heads for one key, or for none if it is null. The whole block must call it.
DEVICE float weighted_sum(const Params& p, u32 sequence, u32 query, const u8* key) {
  auto& tile = *reinterpret_cast<float (*)[kDimensions][kHeads]>(ptx::shared_memory());
  float sum = 0;
  for (u32 head = 0; head < p.heads; head += kHeads) {
    float dots[kHeads] = {};
    for (u32 first = 0; first < p.dimensions; first += kDimensions) {
      const u32 count = lesser(kDimensions, p.dimensions - first);
      ptx::sync_block();
      for (u32 i = ptx::thread(); i < count * kHeads; i += ptx::threads()) {
        const u32 d = i / kHeads, h = i % kHeads;
        tile[d][h] =
            head + h < p.heads ? element(p.q.at<u8>(sequence, query, head + h, first + d)) : 0;
      }
      ptx::sync_block();
      for (u32 d = 0; key && d < count; ++d) {
        const float x = element(key + (first + d) * p.k.stride[2]);
#pragma unroll
        for (u32 h = 0; h < kHeads; ++h) dots[h] += tile[d][h] * x;
      }
    }
#pragma unroll
    for (u32 h = 0; h < kHeads; ++h) {
      if (head + h < p.heads)
        sum += ptx::load(p.weights.at<float>(sequence, query, head + h)) * ptx::relu(dots[h]);
    }
  }
  return sum;
}

KERNEL(plain_scores) {
  ptx::check_shared_memory();
  ptx::await_previous_kernel();
  const u32 rows = p.sequences * p.queries, row = ptx::block() % rows, split = ptx::block() / rows;
  const u32 sequence = row / p.queries, query = row % p.queries,
            workers = p.splits * ptx::threads();
  const Window window(p, sequence, query);
  for (u32 first = split * ptx::threads(); first < window.length; first += workers) {
    const u32 column = window.from + first + ptx::thread(), key = key_in_page(p, column);
    const bool inside = first + ptx::thread() < window.length;
    const u32 page = inside ? page_of(p, sequence, column) : p.pages;
    const float sum =
        weighted_sum(p, sequence, query, exists(p, page) ? p.k.at<u8>(page, key) : nullptr);
    float score = minus_infinity();
    if (exists(p, page)) score = sum * (p.scale.data ? ptx::load(p.scale.at<float>(page, key)) : 1);
    if (inside) ptx::store(p.scores.at<float>(sequence, query, column), score);
  }
  if (p.masks) mask(p, sequence, query, split * ptx::threads() + ptx::thread(), workers);
}

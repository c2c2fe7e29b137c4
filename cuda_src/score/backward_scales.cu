// The launches around that of backward_tiles.cuh, which give each key its fixed point and convert
// its sums.
#include "score/backward.cuh"

enum Stage : u32 { kClear, kMaxima, kBounds, kConvert };

constexpr u32 kThreads = 256, kWarps = kThreads / 32;

// Calls f(sequence, key) for the slab's keys, a warp for each.
template <class F>
DEVICE void each_key(const BackwardParams& p, F f) {
  const u32 each = divide_up(greater(p.slab_keys, 1u), kWarps),
            key = ptx::block() % each * kWarps + warp();
  if (key < p.slab_keys) f(ptx::block() / each, key);
}

DEVICE void clear(const BackwardParams& p) {
  if (const u32 sequence = ptx::block(); sequence < p.sequences && ptx::thread() == 0) {
    ptx::store(p.maxima.at<Vec>(sequence), Vec{});
  }
  each_key(p, [&](u32 sequence, u32 key) {
    if (lane() == 0) ptx::store(p.bounds.at<u64>(sequence, key), u64(0));
    for (u32 i = lane(); i < kDimensions / 4; i += 32)
      ptx::store(p.sums.at<Vec>(sequence, key) + i, Vec{});
  });
}

DEVICE void convert(const BackwardParams& p, u32 sequence, u32 key) {
  const Scales scales(p, sequence);
  const u64 bound = ptx::load(p.bounds.at<u64>(sequence, key));
  const float unit = bound ? 1 / scales.to_fixed(bound) : 0;
  for (u32 d = lane(); d < p.dimensions; d += 32) {
    // The lower half is signed, so it has borrowed from the upper one if it is negative.
    const i64 both = ptx::load(p.sums.at<i64>(sequence, key) + sum_of(d));
    const float sum = d % 16 < 8 ? i32(both) : i32((both - i32(both)) >> 32);
    const float x =
        scales.is_finite ? sum * unit / scales.weight / scales.grad : ptx::as_float(0x7fffffff);
    ptx::store(p.grad_k.at<u16>(sequence, key) + d, u16(ptx::pack<kOperand>(x, 0)));
  }
}

// A warp takes a query, and one in `splits` of its keys.
DEVICE void scan_query(const BackwardParams& p) {
  const u32 row = ptx::block() / p.splits * kWarps + warp();
  if (row >= p.sequences * p.queries) return;
  const u32 sequence = row / p.queries, query = row % p.queries;
  const Window window = window_of(p, sequence, query);
  u32 most_reach = 0, most_weight = 0, most_grad = 0;
#pragma unroll 1
  for (u32 d = lane(); d < p.dimensions; d += 32) {
    float reach = 0;
    each_loaded<16>(
        0, p.heads, 1,
        [&](u32 head) {
          return Pair{weight_at(p, sequence, query, head),
                      operand_at(p.q.at<u8>(sequence, query, head, d))};
        },
        [&](u32, Pair x) {
          reach += ptx::magnitude(x.first * x.second);
          most_weight = greater(most_weight, magnitude_bits(x.first));
        });
    most_reach = greater(most_reach, magnitude_bits(reach));
  }
  most_reach = ptx::warp_max(most_reach);

  const Locator locate(p, sequence, query, window);
  const Window slots = p.indexed ? Window{0, p.slots} : window;
  const auto each_element = [&](auto f) {
    struct Element {
      u32 column;
      float grad;
    };
    const auto load = [&](u32 slot) {
      const u32 column = locate(slot).column;
      return Element{column,
                     column == kNoColumn ? 0 : ptx::load(p.grad.at<float>(sequence, query, slot))};
    };
    each_loaded<8>(slots.from + ptx::block() % p.splits * 32 + lane(), slots.to, 32 * p.splits,
                   load, [&](u32, Element x) { f(x.column, x.grad); });
  };
  if (p.stage == kBounds) {
    const Scales scales(p, sequence);
    return each_element([&](u32 column, float grad) {
      if (!p.in_slab(column) || grad == 0) return;
      ptx::global_add(p.bounds.at<u64>(sequence, column - p.first_key),
                      scales.bound(grad, ptx::as_float(most_reach)));
    });
  }
  each_element([&](u32, float grad) { most_grad = greater(most_grad, magnitude_bits(grad)); });
  most_grad = ptx::warp_max(most_grad), most_weight = ptx::warp_max(most_weight);
  if (lane() < 3) {
    ptx::global_max(p.maxima.at<u32>(sequence) + lane(), lane() == 0   ? most_grad
                                                         : lane() == 1 ? most_weight
                                                                       : most_reach);
  }
}

BOUNDED_KERNEL(backward_scales, BackwardParams, kThreads, 4) {
  await_inputs();
  if (p.stage == kClear) return clear(p);
  if (p.stage != kConvert) return scan_query(p);
  each_key(p, [&](u32 sequence, u32 key) { convert(p, sequence, key); });
}

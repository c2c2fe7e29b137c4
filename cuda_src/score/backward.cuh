// What the kernels of the indexer's backward share. With g a score's gradient, and on = q . k > 0:
//   dq[h]       = weights[h] * sum over keys of g * on * k
//   dweights[h] = q[h] . sum over keys of g * on * k
//   dk          = sum over queries and heads of g * on * weights[h] * q[h]
//
// Only dk is summed across blocks. It is summed in fixed point, so the order does not matter. Each
// key has its own scale, from a bound on its sums that backward_scales.cu finds first.
#pragma once

#include "score/indexer.cuh"

constexpr u32 kDimensions = KEY_BYTES / 2;  // with the padding

// The greatest magnitudes in a sequence, as the bits of floats, among which NaN is the greatest.
struct alignas(16) Maxima {
  u32 grad, weight;
  u32 reach;  // a query's is the most that a gradient of 1 can add to an element of dk
};

struct BackwardParams : ScoreParams {
  Strided<3> grad;           // [sequence, query, column or slot]
  Strided<3> grad_q;         // [sequence, query, head], in contiguous rows; absent if already made
  Strided<3> grad_weights;   // likewise
  Strided<2> grad_k;         // [sequence, key], in contiguous rows
  u32 first_key, slab_keys;  // the keys that grad_k and the arrays below have room for
  Strided<1> maxima;         // [sequence], Maxima
  Strided<2> bounds;  // [sequence, key], u64: the sum of |g| * reach, where kBoundUnit is the most
  Strided<2> sums;    // [sequence, key]: dk, two elements to a u64. See `sum_of`.
  u32 stage;          // which of backward_scales.cu's launches this is
  u32 group_blocks, block_rows;  // see backward_tiles.cuh

  DEVICE bool in_slab(u32 column) const { return column - first_key < slab_keys; }
};

constexpr float kBoundUnit = 0x1p30f;

// The number of the u64 that holds a dimension's sum: it pairs those that a thread has.
DEVICE u32 sum_of(u32 dimension) { return dimension / 16 * 8 + dimension % 8; }

// The powers of two that bring a sequence's gradients and weights into the range of float16, and
// the factors from there to fixed point.
class Scales {
 public:
  DEVICE Scales(const BackwardParams& p, u32 sequence) {
    const Vec maxima = ptx::load_vector(p.maxima.at<Vec>(sequence));
    is_finite = greater(greater(maxima.word[0], maxima.word[1]), maxima.word[2]) < 0x7f800000;
    grad = to_one(maxima.word[0]) * kLargestGrad, weight = to_one(maxima.word[1]);
    reach = to_one(maxima.word[2]);
  }

  // A scaled gradient and a scaled reach are below 2 * kLargestGrad and 2.
  DEVICE u64 bound(float g, float query_reach) const {
    return ptx::saturated(ptx::magnitude(g) * grad * (query_reach * reach) *
                          (kBoundUnit / 4 / kLargestGrad)) +
           1;
  }

  // Takes a key's sums of scaled products to within 2^29. That leaves room for their rounding.
  DEVICE float to_fixed(u64 bound) const {
    return 0x1p29f * (kBoundUnit / 4 / kLargestGrad) / float(bound) *
           lesser(reach / weight, 0x1p60f);
  }

  bool is_finite;
  float grad, weight, reach;

 private:
  static constexpr float kLargestGrad = kOperand == Dtype::float16 ? 0x1p13f : 1;

  // The power of two, from 2^-126 to 2^100, that takes a magnitude to between 1 and 2.
  static DEVICE float to_one(u32 bits) {
    return ptx::as_float((254 - lesser(greater(bits >> 23, 27u), 253u)) << 23);
  }
};

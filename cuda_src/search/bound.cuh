// Bounds on a direct float32 score, from a float16 dot product. docs/knn.md derives them.
//
// A frame maps vectors to where float16 resolves them best. There each point has a term, and each
// query a Margin. Both bounds are in the query's own units, in which greater is better.
//
// A point's term is -inf if it does not compete, and NaN if nothing bounds its scores.
#pragma once

#include "search/params.cuh"

constexpr float kLongest = 0x1p31f;    // squared length: no element then overflows float16
constexpr float kShortest = 0x1p-60f;  // squared length that is still accurate enough to divide by

// An element x of dimension d becomes x * scale + shifts[d]. The shifts follow in memory.
struct alignas(16) Frame {
  float scale;  // a power of two

  static DEVICE Frame* of(const SearchParams& p) { return reinterpret_cast<Frame*>(p.frame); }
  DEVICE float* shifts() { return reinterpret_cast<float*>(this + 1); }
};

// The power of two, from 2^-100 to 2^100, that takes a magnitude to between 4 and 8.
DEVICE float scale_for(u32 magnitude_bits) {
  return ptx::as_float((256 - lesser(greater(magnitude_bits >> 23, 29u), 229u)) << 23);
}

// The sum over the lanes that differ in their lowest `shift` bits.
DEVICE float sum_lanes(float x, u32 shift) {
  for (u32 bit = 1; bit < 1 << shift; bit *= 2) x += ptx::across_lanes(x, bit);
  return x;
}

class Bound {
 public:
  DEVICE explicit Bound(const SearchParams& p)
      : p_(p),
        error_(0x1p-10f + 0x1p-22f + 6 * 0x1p-24f * (p.points.dimensions + 16)),
        slack_(1.125f * error_),
        pad_(0x1p-14f * ptx::rounded_root(p.points.dimensions)) {}

  struct Point {
    float term;
    float factor;  // for its dot products, or its elements. 0 if those are of no use.
  };

  // A point's term and factor, from its squared length in the frame. If it is `normalized`, the
  // factor multiplies its elements, and not its dot products.
  DEVICE Point point(float squares, bool is_zero, bool normalized) const {
    const float nan = ptx::as_float(0x7fffffff);
    if (squares != squares) return {p_.nans == Nans::first ? nan : minus_infinity(), 0};
    if (squares > kLongest) return {nan, 0};
    if (p_.metric == Metric::l2) return {(slack_ - 1) / 2 * squares, 1};
    const float length = ptx::rounded_root(squares);
    if (p_.metric == Metric::ip) return {length + pad_, 1};
    if (squares < kShortest) return {is_zero ? 1 : nan, 0};
    const float factor = 1 / length;
    return {1 + pad_ * (normalized ? 1 : factor), factor};
  }

  // A query's margin, from its squared length. If the query is zero, so is every product with it.
  DEVICE Margin margin(float squares, bool is_zero) const {
    if (p_.metric == Metric::l2) {
      return {1, 2 * slack_ / (1 - slack_), slack_ * squares + 36 * error_ * pad_ * pad_};
    }
    const float reach = is_zero ? 0 : slack_ * (ptx::rounded_root(squares) + pad_);
    return {reach, 2 * reach, 0};
  }

 private:
  const SearchParams& p_;
  const float error_, slack_, pad_;
};

// A threshold among lower bounds. What does not compete stays below it.
DEVICE Threshold bounded_threshold(const SearchParams& p, u32 query) {
  const Threshold sampled = p.threshold_of(query);
  return sampled.value > minus_infinity() ? sampled : Threshold{-0x1.fffffep127f, ~0u};
}

// A point's elements in the frame, and their sums so far.
template <Dtype kType>
class Framing {
 public:
  DEVICE void place(const Vec& raw, float scale, const Vec* shifts, float (&x)[kElements<kType>]) {
    for_each(raw.word, [&](u32 word) { bits_ |= word & ~kSigns; });
#pragma unroll
    for (u32 i = 0; i < kElements<kType>; ++i) {
      x[i] = ptx::fused(element_of<kType>(raw, i), scale, ptx::as_float(shifts[i / 4].word[i % 4]));
      squares_ += x[i] * x[i];
    }
  }

  // The point's term and factor, once 2^shift neighbouring lanes have placed all of its elements.
  DEVICE Bound::Point point(const Bound& bound, u32 shift, bool normalized) const {
    const u32 lanes = ~0u >> (32 - (1 << shift)) << (lane() >> shift << shift);
    return bound.point(sum_lanes(squares_, shift), !(ptx::ballot(bits_) & lanes), normalized);
  }

 private:
  // The sign bits of a word's floats, since -0 is zero too.
  static constexpr u32 kSigns = bytes_of(kType) == 4   ? 0x80000000
                                : bytes_of(kType) == 2 ? 0x80008000
                                                       : 0;

  float squares_ = 0;
  u32 bits_ = 0;
};

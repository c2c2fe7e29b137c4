// A thread's place in its warp, and sums across it.
#pragma once

#include "arch/sm90.cuh"

DEVICE u32 lane() { return ptx::thread() % 32; }
DEVICE u32 warp() { return ptx::thread() / 32; }
DEVICE u32 lanes_below() { return (1u << lane()) - 1; }

// Pairs the lanes that differ in `bit`. The lower lane gets the sum of both lanes' x, and the upper
// lane gets the sum of their y.
DEVICE float add_across(float x, float y, u32 bit) {
  const bool upper = lane() & bit;
  return (upper ? y : x) + ptx::across_lanes(upper ? x : y, bit);
}

DEVICE u32 inclusive_warp_sum(u32 x) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) x = ptx::add_lane_below(x, distance);
  return x;
}

// Copies an array to one of the same shape and any other strides, a tile to a block. The tile goes
// through shared memory, so that each array is walked along its own innermost axis.
#include "common/start.cuh"

using Element = Unsigned<ELEMENT_BYTES>;
constexpr u32 kThreads = 256, kTileShift = 12, kEach = (1 << kTileShift) / kThreads;

// The tiles span axes 0 and 1, and the target's innermost is 0. Strides are in bytes.
struct CopyParams {
  u8* source;
  u8* target;
  i64 sizes[32], source_strides[32], target_strides[32];
  u32 axes;
  u32 width_shift;  // a tile has 2^shift elements along axis 0
  u32 transposes;   // whether the source's innermost axis is 1
};

BOUNDED_KERNEL(copy, CopyParams, kThreads, 4) {
  const u32 shifts[2] = {p.width_shift, kTileShift - p.width_shift};
  u8 *source = p.source, *target = p.target;
  u32 rest = ptx::block(), extents[2];
  const auto step = [&](u32 axis, u32 shift) {
    const u32 count = ((p.sizes[axis] - 1) >> shift) + 1;
    const i64 first = i64(rest % count) << shift;
    rest /= count;
    source += first * p.source_strides[axis];
    target += first * p.target_strides[axis];
    return lesser(p.sizes[axis] - first, 1ll << shift);
  };
  extents[0] = step(0, shifts[0]);
  extents[1] = step(1, shifts[1]);
  for (u32 axis = 2; axis < p.axes; ++axis) step(axis, 0);

  // Each of this thread's elements: its number, its offset in the array, and its place in the tile.
  const auto each = [&](bool down, const i64* strides, auto f) {
#pragma unroll
    for (u32 i = 0; i < kEach; ++i) {
      const u32 at = i * kThreads + ptx::thread(), shift = down ? shifts[1] : shifts[0];
      const u32 low = at & ((1 << shift) - 1), high = at >> shift;
      const u32 x = down ? high : low, y = down ? low : high, place = (y << shifts[0]) + x;
      if (x < extents[0] && y < extents[1])
        f(i, x * strides[0] + y * strides[1],
          reinterpret_cast<Element*>(ptx::shared_memory()) + place + place / 64);
    }
  };
  Element held[kEach];
  ptx::check_shared_memory();
  await_inputs();
  each(p.transposes, p.source_strides, [&](u32 i, i64 offset, Element*) {
    held[i] = ptx::load(reinterpret_cast<const Element*>(source + offset));
  });
  each(p.transposes, p.source_strides, [&](u32 i, i64, Element* place) { *place = held[i]; });
  ptx::sync_block();
  each(false, p.target_strides, [&](u32, i64 offset, Element* place) {
    ptx::store(reinterpret_cast<Element*>(target + offset), *place);
  });
}

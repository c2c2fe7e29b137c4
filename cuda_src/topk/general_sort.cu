// Orders the winners that general_rows.cu left in scratch memory. The first launch sorts runs of
// them, a block to each, and every further one merges pairs of runs. The last writes the output.
#include "topk/general.cuh"

using Entry = Scratch::Entry;

constexpr u32 kMerged = 4;  // entries to a thread, whose searches hide each other's latency

// Moves each of this thread's entries to its place in the merge of its run with the neighbouring
// one.
template <class Put>
DEVICE void merge(const Elements& elements, const Entry* entries, u32 winners, u32 first,
                  u32 length, Put put) {
  const u32 start = first & (0 - length), other = lesser(start ^ length, winners);
  const u32 others = lesser(length, winners - other);
  const auto place = [&](u32 i) { return first + i * ptx::threads() + ptx::thread(); };
  Entry moving[kMerged];
  u32 ranks[kMerged] = {};  // among the others
#pragma unroll
  for (u32 i = 0; i < kMerged; ++i) moving[i] = entries[lesser(place(i), winners - 1)];
#pragma unroll 1
  for (u32 step = others ? 1 << ptx::highest_bit(others) : 0; step; step /= 2) {
    Entry theirs[kMerged];
#pragma unroll
    for (u32 i = 0; i < kMerged; ++i)
      theirs[i] = entries[other + lesser(ranks[i] + step, others) - 1];
#pragma unroll
    for (u32 i = 0; i < kMerged; ++i) {
      bool before =
          theirs[i].key < moving[i].key || (theirs[i].key == moving[i].key && other < start);
      if (kListed && theirs[i].key == moving[i].key) {
        const i64 their_id = elements.id(theirs[i].position), id = elements.id(moving[i].position);
        before = their_id == id ? before : their_id < id;
      }
      if (before) ranks[i] = lesser(ranks[i] + step, others);
    }
  }
#pragma unroll
  for (u32 i = 0; i < kMerged; ++i) {
    if (place(i) < winners) put(place(i) - (start & length) + ranks[i], moving[i]);
  }
}

KERNEL(general_sort, GeneralParams) {
  ptx::check_shared_memory();
  await_inputs();
  const u32 stage = p.stage, each = stage ? kMerged * ptx::threads() : kMaxK;
  const u32 blocks = divide_up(p.most, each), row = ptx::block() / blocks;
  if (is_passed_over(p, row)) return;
  Scratch& scratch = Scratch::of(p, row);
  const u32 winners = ptx::load(&scratch.winners), first = ptx::block() % blocks * each;
  if (first >= winners) return;
  const Elements elements(p, row);
  prepare_slots(p, row);
  const auto put = [&](u32 slot, Entry entry) {
    if (u64(kMaxK) << stage >= p.most) return elements.output(slot, entry.position);
    scratch.entries(p, stage)[slot] = entry;
  };

  if (stage == 0) {
    const u32 count = lesser(each, winners - first);
    u32* positions = shared_at<u32>(p.plan.winners_at);
    for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
      positions[i] = ptx::load(scratch.positions(p) + first + i);
    }
    ptx::sync_block();
    Block block;
    elements.sort(positions, count, block);
    for (u32 i = ptx::thread(); i < count; i += ptx::threads()) {
      put(first + i, {elements.order_key(positions[i]), positions[i]});
    }
    return;
  }
  ptx::sync_block();
  merge(elements, scratch.entries(p, stage - 1), winners, first, kMaxK << (stage - 1), put);
}

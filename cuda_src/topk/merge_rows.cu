// The top k of candidates with their own indices, in a row that fits in a block's registers.
#define LISTED 1
#define ELEMENT_BYTES sizeof(Bits)

#include "topk/general.cuh"
#include "topk/registers.cuh"

using Candidates = Registers<kVectors>;

// Settles which of the candidates that equal the cut's key win, by a radix select on their ids. The
// keys then tell only that: a winner's is 0, and one that still ties has 1.
DEVICE Cut part_ties(const GeneralParams& p, const Elements& elements, Candidates& held, Cut cut) {
  u64 known = 0;
#pragma unroll 1
  for (u32 digits = 0;; ++digits) {
    const bool last = digits && (cut.state == Cut::found || digits == p.ids.item_size);
    const u32 tied = digits ? 1 : cut.key;
    held.rewrite([&](u32 key, u32 handle) {
      if (key != tied) return key < tied ? 0 : kAbsent;
      const u64 id = elements.id_key(elements.id(held.column(handle)));
      const u64 start = first_digits(id, digits);
      if (start != known) return start < known ? 0 : kAbsent;
      if (!last) ptx::shared_add(header().bins + (id >> (56 - 8 * digits)) % kBins, 1);
      return 1u;
    });
    if (last) return {1, cut.ties};
    cut = end_digit(p, cut.ties);
    known |= u64(cut.key >> 8) << (56 - 8 * digits);
  }
}

KERNEL(merge_rows, GeneralParams) {
  start_block();
  const Row row = own_row(p);
  const Elements elements(p, row.team.row, false);
  Candidates held(p, row);
  Block block;
  u32 present = 0;
  held.rewrite([&](u32 key, u32 handle) {
    const i64 id = elements.id(lesser(held.column(handle), p.columns - 1));
    key = id == p.absent_id ? kAbsent : key;
    present += key != kAbsent;
    return key;
  });
  const u32 need = lesser(p.k, block.total(present));
  if (need == 0) return elements.slots().fill_from(0);

  Cluster cluster(p, row.team);
  Cut cut = radix_select(held, {need, kAbsent, 0, 0, finds_nan(p), false}, cluster);
  if (finds_nan(p) && cut.key == kNanKey) return elements.slots().report_nan();
  u32 reaching = 0;
  held.rewrite([&](u32 key, u32) { return reaching += key <= cut.key, key; });
  if (block.total(reaching) > need) cut = part_ties(p, elements, held, cut);

  u16* positions = shared_at<u16>(p.plan.winners_at);
  compact(held, cut, positions, block);
  for (u32 i = ptx::thread(); i < need; i += ptx::threads())
    positions[i] = held.column(positions[i]);
  ptx::sync_block();
  elements.sort(positions, need, block);
  elements.output_all(positions, need);
  elements.slots().fill_from(need);
}

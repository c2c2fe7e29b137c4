// The top k of candidates with their own indices, in a row that fits in a block's registers.
#define LISTED 1
#define ELEMENT_BYTES sizeof(Bits)

#include "topk/general.cuh"
#include "topk/registers.cuh"

KERNEL(merge_rows, GeneralParams) {
  start_block();
  const Row row = cluster_row(p);
  const Elements elements(p, row.group.row, false);
  Registers<kVectors> held(p, row);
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

  Cluster cluster(p, row.group);
  Cut cut = radix_select(held, {need, kAbsent, 0, 0, finds_nan(p), false}, cluster);
  if (finds_nan(p) && cut.key == kNanKey) return elements.slots().report_nan();
  const auto id_key = [&](u32 handle) { return elements.id_key(elements.id(held.column(handle))); };
  cut = settle_ties(p, held, cut, need, p.ids.item_size, id_key, block);

  u16* positions = shared_at<u16>(p.plan.winners_at);
  compact(held, cut, positions, block);
  for (u32 i = ptx::thread(); i < need; i += ptx::threads())
    positions[i] = held.column(positions[i]);
  ptx::sync_block();
  elements.sort(positions, need, block);
  elements.output_all(positions, need);
  elements.slots().fill_from(need);
}

// Rows that fit in the registers of a block, or of a cluster: load once, select, write.
#include "topk/compact.cuh"
#include "topk/output.cuh"
#include "topk/registers.cuh"

KERNEL(short_rows) {
  Row row = open_row(p, [](const Row&) {});
  if (settle_at_once(p, row)) return;
  const Registers held(p, row, Codec(p.largest));
  const Output output(p, row);

  Block block;
  Cluster cluster(p);
  const Cut cut = radix_select(
      held, {output.need(), kAbsent, held.guess(), 0, output.finds_nan(), true}, cluster, block);
  if (output.found_nan(cut)) return output.report_nan();
  const u32 count = compact(held, cut, shared_at<u16>(p.winners_at), block);
  output.write(held, cut, count, block, cluster);
}
